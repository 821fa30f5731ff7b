"""RF-DETR-Seg Large, which predicts masks, for fine-tuning."""

from .rfdetr_seg_medium import dataloader, lr_multiplier, model, optimizer, train

model.update(position_size=504, coco_weights="Roboflow/rf-detr-seg-large")
train.image_size = 504
