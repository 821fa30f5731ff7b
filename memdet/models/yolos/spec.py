"""YOLOS's constructor arguments. The defaults are the published YOLOS-base."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt

from memdet.models.inputs import PATCH
from memdet.models.spec import ShareOfImage, Spec

Side = Annotated[int, Field(ge=PATCH)]  # in pixels
HeightAndWidth = Annotated[tuple[Side, Side], Field(description="a height and a width in pixels, such as [800,1344]")]


@dataclass(frozen=True)
class YolosSpec(Spec):
    image_size: Side = 1333  # the most pixels of the input's long side
    short_side: ShareOfImage = 800 / 1333  # the most of its short side in prediction, as a share of image_size
    position_size: HeightAndWidth = (800, 1344)  # the image, in pixels, that the position tables span
    mid_positions: bool = True  # whether another position table is added after every block
    detection_tokens: PositiveInt = 100  # YOLOS's queries
