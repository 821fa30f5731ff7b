"""memdet's own small ViTDet: DINOv2-small under light heads. It trains even on a CPU."""

from memdet.config import auto

from .vitdet_b import dataloader, lr_multiplier, model, optimizer, train

# The ViT has the shape of DINOv2-small. memdet/models/vitdet/spec.py explains each key.
model.update(width=384, depth=auto(12), heads=6, position_grid=37, class_token=True)
model.update(taps=4, global_up_to=640, drop_path=0.0)
model.update(coco_weights="", backbone_weights="facebook/dinov2-small", square_pad=False)

# The pyramid and the heads are narrower than the published ones, and look at fewer boxes.
model.update(channels=128, stem_channels=64, anchor_size="auto", rpn_convs=1)
model.update(pre_nms_topk=auto([1000, 1000]), post_nms_topk=auto([500, 500]), score_threshold=0.01)
model.update(roi_samples=64, box_convs=0, box_fcs=[512, 512], class_pool=3, mask_convs=2, mask_channels=64)

# The heads are new and the run is short, so each image has to teach more than in the published recipe.
model.update(anchor_iou=0.5, rpn_box_weight=4.0, foreground_share=0.5, jittered_rois=32)
model.update(balanced_sampling=True, soft_labels=True, giou_weight=4.0)

dataloader.train.total_batch_size = 2
dataloader.train.augmentation.update(min_scale=0.7, max_scale=1.3, keep_aspect=True)

# New heads need a high rate, and DINOv2's features survive only a low one.
optimizer.lr = auto(6e-4, batch=2)
optimizer.params.update(layer_decay=0.8, backbone_factor=0.15)
optimizer.weight_decay = 0.05
train.update(init_checkpoint="backbone", image_size=640, freeze_blocks=auto(6))
