"""ViTDet's constructor arguments, which are the `model.*` keys of its configs."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from memdet.errors import ConfigError
from memdet.models.spec import Spec
from memdet.validation import Fraction

SIZE_DIVISOR = 32  # images are padded to a multiple of the stride of the coarsest level that RoIs are pooled from
NEGATIVE_IOU = 0.3  # an anchor that overlaps every object less than this is background, as in detectron2

AtLeastFour = Annotated[int, Field(ge=4)]
AnchorSize = Annotated[float, Field(gt=0, description="auto or a positive number")]
PositiveIoU = Annotated[float, Field(ge=NEGATIVE_IOU, lt=1)]
TopK = Annotated[
    tuple[PositiveInt, PositiveInt],
    Field(description="two whole numbers of at least 1, for training and for testing, such as [2000,1000]"),
]


@dataclass(frozen=True)
class ViTDetSpec(Spec):
    """The defaults are the published ViTDet-B. A field marked "ours" is not in the paper, and is off by default."""

    takes_auto = ("anchor_size",)
    can_be_oriented = True

    image_size: Annotated[int, Field(ge=SIZE_DIVISOR)] = 1024  # an image's longer side is resized to this
    square_pad: bool = True  # pad every image to image_size², as in the training of the COCO weights
    masks: bool = True
    cascade: bool = False  # refine each box in three stages, as Cascade R-CNN does

    # Ours: another network in place of the ViT below, as timm/NAME or by a registered name.
    backbone: str = ""

    # The ViT.
    width: AtLeastFour = 768
    window_size: NonNegativeInt = 14  # the side of an attention window, in patches
    global_blocks: tuple[NonNegativeInt, ...] = (2, 5, 8, 11)  # these blocks attend to the whole image
    global_up_to: NonNegativeInt = 0  # ours: up to this image_size, every block attends to the whole image
    position_grid: PositiveInt = 14  # the side of the table of absolute positions
    class_token: bool = False  # ours: keep the class token, without which DINOv2's features fall apart
    register_tokens: NonNegativeInt = 0  # ours: further tokens beside the class token, as some of DINOv2's have
    swiglu: bool = False  # ours: gated MLPs, as the largest DINOv2 has
    # Ours: sum the outputs of so many blocks, since DINOv2's last one has lost small objects' detail.
    taps: NonNegativeInt = 0
    drop_path: Fraction = 0.1  # the rate of stochastic depth in the last block

    # The feature pyramid and the region proposal network (RPN).
    channels: PositiveInt = 256
    # Ours: the width of convolutions on the pixels, for the detail that patches of 16 lose.
    stem_channels: NonNegativeInt = 0
    anchor_size: AnchorSize = 32  # in pixels on the finest level; it doubles with each level
    rpn_convs: PositiveInt = 2
    anchor_samples: AtLeastFour = 256  # the anchors of an image that the RPN's loss is taken on
    pre_nms_topk: TopK = (2000, 1000)  # proposals of each level before NMS, in training and in testing
    post_nms_topk: TopK = (1000, 1000)  # proposals of an image after NMS, in training and in testing

    # The heads that look at each region of interest (RoI).
    roi_samples: AtLeastFour = 512  # the RoIs of an image that the heads train on
    box_convs: NonNegativeInt = 4
    box_fcs: tuple[PositiveInt, ...] = (1024,)  # the widths of the box head's fully connected layers
    class_pool: NonNegativeInt = 0  # ours: also read the class from the ViT's own feature map, pooled to this side
    mask_convs: NonNegativeInt = 4
    mask_channels: PositiveInt = 256
    score_threshold: Fraction = 0.05
    nms_threshold: Fraction = 0.5

    # What the heads train on. In a short run, other values than these published ones learn more.
    anchor_iou: PositiveIoU = 0.7  # an anchor that overlaps an object at least this much is positive
    rpn_box_weight: NonNegativeFloat = 1.0  # the weight of the RPN's box loss
    foreground_share: Fraction = 0.25  # at most this share of roi_samples lies on objects
    # Ours: add so many noisy copies of the labelled boxes to the proposals, not exact ones.
    jittered_rois: NonNegativeInt = 0
    balanced_sampling: bool = False  # ours: draw positives evenly from the objects, and more from rarer classes
    soft_labels: bool = False  # ours: an RoI's score learns the IoU of its refined box
    giou_weight: NonNegativeFloat = 0.0  # ours: if above 0, this times the GIoU loss replaces the RoIs' L1 loss

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.register_tokens and not self.class_token:
            raise ConfigError("model.register_tokens needs model.class_token=True.")
        if not self.foreground_rois:
            raise ConfigError(
                f"model.foreground_share is {self.foreground_share}, which leaves none of the {self.roi_samples} "
                "model.roi_samples for the objects. Raise one of the two."
            )

    @property
    def foreground_rois(self) -> int:
        """The most RoIs of an image that are sampled from the foreground."""
        return int(self.roi_samples * self.foreground_share)

    @property
    def leading_tokens(self) -> int:
        """How many tokens come before the patches: the class token, if there is one, and the registers."""
        return int(self.class_token) + self.register_tokens

    @property
    def tapped_blocks(self) -> list[int]:
        """The evenly spaced blocks whose outputs are normalised and summed. Without taps, the list is empty."""
        return sorted({math.ceil(tap * self.depth / self.taps) - 1 for tap in range(1, self.taps + 1)})

    def window_of(self, block: int) -> int:
        """Return the side of a block's attention window, or 0 if it attends to the whole image."""
        if block in self.global_blocks or self.image_size <= self.global_up_to:
            return 0
        return self.window_size

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width to which an image of this size is padded."""
        if self.square_pad:
            height = width = max(height, width, self.image_size)
        return math.ceil(height / SIZE_DIVISOR) * SIZE_DIVISOR, math.ceil(width / SIZE_DIVISOR) * SIZE_DIVISOR
