"""The base of each family's constructor arguments."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field, PositiveFloat, PositiveInt

from memdet.errors import ConfigError, WeightsError
from memdet.models.inputs import PIXEL_MEAN, PIXEL_STD, Statistics
from memdet.validation import check_fields

AnySpec = TypeVar("AnySpec", bound="Spec")
ChannelMeans = Annotated[tuple[float, float, float], Field(description="three numbers, for red, green and blue")]
ChannelDeviations = Annotated[
    tuple[PositiveFloat, PositiveFloat, PositiveFloat],
    Field(description="three positive numbers, for red, green and blue"),
]
ShareOfImage = Annotated[float, Field(gt=0, le=1, description="a share of train.image_size, above 0 and at most 1")]
UPRIGHT_ADVICE = "Take a ViTDet preset, or set model.oriented=False to train on the upright hull of each object."


@dataclass(frozen=True)
class Spec:
    """A family's constructor arguments. Each field's annotation says what it takes; see `memdet.validation`.

    Runs store these fields, so a new one needs a default that keeps older runs as they were.
    """

    # The fields that a config may set to "auto", for the model's `adapt_to` to replace with what the data needs.
    takes_auto: ClassVar[tuple[str, ...]] = ()
    can_be_oriented: ClassVar[bool] = False

    num_classes: PositiveInt = 80
    max_detections: PositiveInt = 100
    oriented: bool = False  # predict boxes that can be turned
    width: PositiveInt = 768
    depth: PositiveInt = 12
    heads: PositiveInt = 12
    coco_weights: str = ""  # what `--weights coco` loads
    backbone_weights: str = ""  # what `--weights backbone` loads
    # These normalise red, green and blue, on the scale of 0 to 255.
    pixel_mean: ChannelMeans = PIXEL_MEAN
    pixel_std: ChannelDeviations = PIXEL_STD

    def __post_init__(self) -> None:
        """Check every field's type and range. A subclass adds the rules that tie several fields together."""
        check_fields(self, "model.")
        if self.width % self.heads:
            raise ConfigError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads}).")
        if self.oriented and not self.can_be_oriented:
            raise ConfigError(f"model.oriented is True, but this model predicts only upright boxes. {UPRIGHT_ADVICE}")

    @property
    def statistics(self) -> Statistics:
        return self.pixel_mean, self.pixel_std

    @classmethod
    def of(cls: type[AnySpec], arguments: Mapping[str, Any]) -> AnySpec:
        """Make the spec from a model's keyword arguments. With no data to go by, "auto" stands for the default."""
        unknown = set(arguments) - {field.name for field in fields(cls)}
        if unknown:
            raise ConfigError(f"Unknown model arguments: {', '.join(sorted(unknown))}.")
        left_open = [name for name in cls.takes_auto if arguments.get(name) == "auto"]
        return cls(**{name: value for name, value in arguments.items() if name not in left_open})

    def plain(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}


def require_settings(config: Mapping[str, Any], source: str, **allowed: Any) -> None:
    """Refuse a config.json with another value, or none of a tuple of values, for what no argument can change."""
    for name, values in allowed.items():
        if not isinstance(values, tuple):
            values = (values,)
        if config.get(name, values[0]) not in values:
            ours = " or ".join(map(str, values))
            raise WeightsError(f"{source} has {name}={config[name]}, and memdet builds this model only with {ours}.")
