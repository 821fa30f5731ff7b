"""ViTDet-B with Mask R-CNN heads, for fine-tuning."""

from memdet.config import LazyCall as L
from memdet.config import auto
from memdet.data.transforms import ScaleJitter
from memdet.models.vitdet import ViTDet, ViTDetSpec

from ..common.data import dataloader
from ..common.optim import lr_multiplier, optimizer
from ..common.train import train

model = L(ViTDet)(**ViTDetSpec().plain())
model.image_size = "${train.image_size}"
model.coco_weights = "detectron2://ViTDet/COCO/mask_rcnn_vitdet_b/f325346929/model_final_61ccd1.pkl"
model.backbone_weights = "facebook/vit-mae-base"

# The paper scales images by 0.1 to 2.0. That pays only over its hundred epochs of COCO, so this range is milder.
dataloader.train.augmentation = L(ScaleJitter)(
    image_size="${train.image_size}",
    min_scale=0.5,
    max_scale=1.5,
    horizontal_flip="auto",
    vertical_flip=False,
    color_jitter=0.0,
    keep_aspect=False,
    boxes_from_masks=False,
    min_visible=0.2,
)

optimizer.lr = auto(5e-5, batch=8)
optimizer.params.layer_decay = 0.7
train.epochs = 24
train.clip_grad_norm = 10.0
