"""ViTDet-B with Cascade Mask R-CNN heads, for fine-tuning."""

from .vitdet_b import dataloader, lr_multiplier, model, optimizer, train

model.cascade = True
model.coco_weights = "detectron2://ViTDet/COCO/cascade_mask_rcnn_vitdet_b/f325358525/model_final_435fa9.pkl"
