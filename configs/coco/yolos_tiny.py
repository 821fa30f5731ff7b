from ..common.published import yolos_recipe
from ..yolos.yolos_tiny import dataloader, model, optimizer, train

lr_multiplier = yolos_recipe(dataloader, optimizer, train, epochs=300, batch=16, lr=5e-5)
