"""YOLOS-small, for fine-tuning."""

from .yolos_base import dataloader, lr_multiplier, model, optimizer, train

model.update(width=384, heads=6, position_size=[512, 864])
model.update(coco_weights="hustvl/yolos-small", backbone_weights="facebook/deit-small-patch16-224")
