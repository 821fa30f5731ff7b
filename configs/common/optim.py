"""AdamW with layer-wise decay of the learning rate, and a cosine schedule."""

from torch.optim import AdamW

from memdet.config import LazyCall as L
from memdet.engine.optimizer import parameter_groups
from memdet.engine.schedule import warmup_cosine

optimizer = L(AdamW)(
    params=L(parameter_groups)(base_lr="${..lr}", layer_decay=1.0, backbone_factor=1.0),
    lr=1e-4,
    betas=[0.9, 0.999],
    weight_decay=0.1,
)
lr_multiplier = L(warmup_cosine)(max_iter="${train.max_iter}", warmup_share=0.05, final=0.01)
