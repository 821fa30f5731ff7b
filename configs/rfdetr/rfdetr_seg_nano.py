"""RF-DETR-Seg Nano, which predicts masks, for fine-tuning. Its recipe is that of the models for boxes."""

from memdet.config import auto

from .rfdetr_nano import dataloader, lr_multiplier, model, optimizer, train

model.update(masks=auto(True), queries=auto(100), max_detections=auto(100))
model.update(patch_size=12, windows=1, decoder_layers=4, position_size=312, coco_weights="Roboflow/rf-detr-seg-nano")
dataloader.train.augmentation.size_step = 12  # one patch in each window
train.image_size = 312
