from ..common.published import yolos_recipe
from ..yolos.yolos_small import dataloader, model, optimizer, train

lr_multiplier = yolos_recipe(dataloader, optimizer, train, epochs=150, batch=8, lr=2.5e-5)
