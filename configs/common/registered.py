"""The recipe of a registered model that derives from none of memdet's families. memdet adds the `model`."""

from memdet.config import LazyCall as L
from memdet.config import auto
from memdet.data.transforms import ScaleJitter

from .data import dataloader
from .optim import lr_multiplier, optimizer
from .train import train

dataloader.train.augmentation = L(ScaleJitter)(
    image_size="${train.image_size}",
    min_scale=0.7,
    max_scale=1.3,
    horizontal_flip="auto",
    vertical_flip=False,
    color_jitter=0.0,
    keep_aspect=True,
    boxes_from_masks=False,
    min_visible=0.2,
)

optimizer.lr = auto(1e-4, batch=8)
optimizer.weight_decay = 0.05
train.update(init_checkpoint="none", image_size=640, epochs=24, clip_grad_norm=10.0)
