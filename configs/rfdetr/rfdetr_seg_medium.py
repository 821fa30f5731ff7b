"""RF-DETR-Seg Medium, which predicts masks, for fine-tuning."""

from memdet.config import auto

from .rfdetr_seg_small import dataloader, lr_multiplier, model, optimizer, train

model.update(queries=auto(200), max_detections=auto(200))
model.update(decoder_layers=5, position_size=432, coco_weights="Roboflow/rf-detr-seg-medium")
train.image_size = 432
