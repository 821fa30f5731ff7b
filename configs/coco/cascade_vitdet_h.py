from ..common.published import vitdet_recipe
from ..vitdet.cascade_vitdet_h import dataloader, model, optimizer, train

lr_multiplier = vitdet_recipe(dataloader, optimizer, train, epochs=75)
