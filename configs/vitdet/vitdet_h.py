"""ViTDet-H with Mask R-CNN heads, for fine-tuning."""

from .vitdet_b import dataloader, lr_multiplier, model, optimizer, train

model.update(width=1280, depth=32, heads=16, global_blocks=[7, 15, 23, 31], drop_path=0.5)
model.coco_weights = "detectron2://ViTDet/COCO/mask_rcnn_vitdet_h/f329145471/model_final_7224f1.pkl"
model.backbone_weights = "facebook/vit-mae-huge"
optimizer.params.layer_decay = 0.9
