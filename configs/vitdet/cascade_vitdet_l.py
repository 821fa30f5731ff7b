"""ViTDet-L with Cascade Mask R-CNN heads, for fine-tuning."""

from .vitdet_l import dataloader, lr_multiplier, model, optimizer, train

model.cascade = True
model.coco_weights = "detectron2://ViTDet/COCO/cascade_mask_rcnn_vitdet_l/f328021305/model_final_1a9f28.pkl"
