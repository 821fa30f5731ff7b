"""ViTDet-L with Mask R-CNN heads, for fine-tuning."""

from .vitdet_b import dataloader, lr_multiplier, model, optimizer, train

model.update(width=1024, depth=24, heads=16, global_blocks=[5, 11, 17, 23], drop_path=0.4)
model.coco_weights = "detectron2://ViTDet/COCO/mask_rcnn_vitdet_l/f325599698/model_final_6146ed.pkl"
model.backbone_weights = "facebook/vit-mae-large"
optimizer.params.layer_decay = 0.8
