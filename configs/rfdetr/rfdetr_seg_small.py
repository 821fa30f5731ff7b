"""RF-DETR-Seg Small, which predicts masks, for fine-tuning."""

from .rfdetr_seg_nano import dataloader, lr_multiplier, model, optimizer, train

model.update(windows=2, position_size=384, coco_weights="Roboflow/rf-detr-seg-small")
dataloader.train.augmentation.size_step = 24  # one patch in each window
train.image_size = 384
