"""ViTDet's constructor arguments. The defaults are the published ViTDet-B."""

from dataclasses import dataclass

from memdet.errors import ConfigError
from memdet.models.spec import Spec

SIZE_DIVISOR = 32  # the stride of the coarsest level that is pooled from


@dataclass(frozen=True)
class ViTDetSpec(Spec):
    image_size: int = 1024
    square_pad: bool = True  # pad every image to image_size², as the COCO weights saw them
    masks: bool = True
    cascade: bool = False

    window_size: int = 14
    global_blocks: tuple[int, ...] = (2, 5, 8, 11)
    global_up_to: int = 0  # up to this image_size, no block uses windows
    position_grid: int = 14  # side of the absolute position table
    class_token: bool = False  # not in the published ViTDet; without it, DINOv2's features fall apart
    taps: int = 0  # nor is this; DINOv2's last block alone has lost the detail that small objects need
    drop_path: float = 0.1

    channels: int = 256
    anchor_size: float = 32  # on the finest level, doubling with each
    rpn_convs: int = 2
    anchor_samples: int = 256
    pre_nms_topk: tuple[int, int] = (2000, 1000)  # per level, in training and testing
    post_nms_topk: tuple[int, int] = (1000, 1000)

    roi_samples: int = 512
    box_convs: int = 4
    box_fcs: tuple[int, ...] = (1024,)
    mask_convs: int = 4
    mask_channels: int = 256
    score_threshold: float = 0.05
    nms_threshold: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(SIZE_DIVISOR, "image_size")
        self.require_at_least(4, "width", "anchor_samples", "roi_samples")
        self.require_at_least(1, "position_grid", "channels", "rpn_convs", "pre_nms_topk", "post_nms_topk")
        self.require_at_least(1, "box_fcs", "mask_channels")
        self.require_at_least(0, "window_size", "global_blocks", "global_up_to", "taps", "box_convs", "mask_convs")
        self.require_fraction("drop_path", "score_threshold", "nms_threshold")
        if not isinstance(self.anchor_size, int | float) or self.anchor_size <= 0:
            raise ConfigError(f"model.anchor_size is {self.anchor_size}, but must be a positive number.")
        for name in ("pre_nms_topk", "post_nms_topk"):
            if len(getattr(self, name)) != 2:
                raise ConfigError(f"model.{name} takes two numbers, for training and testing, such as [2000,1000].")

    @property
    def tapped_blocks(self) -> list[int]:
        """The evenly spaced blocks whose outputs are normalised and summed; none if the last is taken as it is."""
        return sorted({-(-tap * self.depth // self.taps) - 1 for tap in range(1, self.taps + 1)})

    def window_of(self, block: int) -> int:
        """Return the side of a block's attention window, or 0 if it attends globally."""
        return 0 if block in self.global_blocks or self.image_size <= self.global_up_to else self.window_size

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        if self.square_pad:
            height = width = max(height, width, self.image_size)
        return height + -height % SIZE_DIVISOR, width + -width % SIZE_DIVISOR
