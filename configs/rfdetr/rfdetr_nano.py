"""RF-DETR Nano, for fine-tuning, with the recipe of the rfdetr package."""

from memdet.config import LazyCall as L
from memdet.config import auto
from memdet.data.transforms import SquareJitter
from memdet.models.rfdetr import RfDetr, RfDetrSpec

from ..common.data import dataloader
from ..common.optim import lr_multiplier, optimizer
from ..common.train import train

model = L(RfDetr)(**RfDetrSpec().plain())
model.image_size = "${train.image_size}"
model.coco_weights = "Roboflow/rf-detr-nano"
model.backbone_weights = "facebook/dinov2-small"

# The package's manual prescribes 16 images a step for these rates. Its release 1.11 takes only 4 unless it is told to
# accumulate gradients, which memdet does by itself.
dataloader.train.total_batch_size = 16
dataloader.train.augmentation = L(SquareJitter)(
    image_size="${train.image_size}",
    keep_aspect="${model.keep_aspect}",
    size_steps=5,
    crop_probability=0.5,
    horizontal_flip="auto",
    vertical_flip=False,
    color_jitter=0.0,
)

optimizer.update(lr=auto(1e-4, batch=16), weight_decay=1e-4)
# The package's ViT has 1.5 times the rate, two components' decay, and one layer's decay more than memdet counts.
optimizer.params.update(layer_decay=0.8, backbone_factor=round(1.5 * 0.7**2 * 0.8, 6), decoder_factor=0.7)
lr_multiplier.update(warmup_share=0.0, final=1.0)
train.update(image_size=384, epochs=100, clip_grad_norm=0.1)
train.ema.update(enabled=True, decay=0.993)
