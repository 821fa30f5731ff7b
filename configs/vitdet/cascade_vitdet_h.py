"""ViTDet-H with Cascade Mask R-CNN heads, for fine-tuning."""

from .vitdet_h import dataloader, lr_multiplier, model, optimizer, train

model.cascade = True
model.coco_weights = "detectron2://ViTDet/COCO/cascade_mask_rcnn_vitdet_h/f328730692/model_final_f05665.pkl"
