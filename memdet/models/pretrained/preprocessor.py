"""How the images were prepared that the weights learned from: their size, and the statistics that normalised them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, ValidationError
from torch import Tensor

from memdet.errors import WeightsError

PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # the second holds the first as one part

Positive = Annotated[FiniteFloat, Field(gt=0)]


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes the network's input. None stands for what the weights' files do not say."""

    mean: tuple[float, ...] | None = None  # of red, green and blue, on the scale of 0 to 255
    std: tuple[float, ...] | None = None
    short_side: int | None = None  # the most pixels that an image's shorter side is resized to
    long_side: int | None = None
    antialias: bool = True  # whether an image is blurred before it is shrunk

    def statistics(self) -> dict[str, list[float]]:
        """Return the mean and the deviation as a model's arguments, as far as they are known."""
        stated = {"pixel_mean": self.mean, "pixel_std": self.std}
        return {name: list(values) for name, values in stated.items() if values}


class _ImageProcessor(BaseModel):
    """The settings of transformers' image processors that decide what a detector sees."""

    model_config = ConfigDict(strict=True)

    do_resize: bool | None = None
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | dict[str, PositiveInt | None] | None = None
    max_size: PositiveInt | None = None  # the long side, in files from before transformers 4.25
    do_rescale: bool | None = None
    rescale_factor: Positive | None = None
    do_normalize: bool | None = None
    image_mean: FiniteFloat | tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    image_std: Positive | tuple[Positive, Positive, Positive] | None = None
    antialias: bool | None = None  # only memdet's exports state it


class _Processor(BaseModel):
    image_processor: _ImageProcessor | None = None


def read_preprocessing(weights: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Preprocessing:
    """Look beside the weights, then in their `config`, then among their `tensors`."""
    stated = config.get("preprocessing")
    if isinstance(stated, Preprocessing):
        return stated
    processor = _read_processor(weights, config)
    if processor is not None:
        mean, std = _statistics(processor)
        short_side, long_side = _sides(processor)
        return Preprocessing(mean, std, short_side, long_side, antialias=processor.antialias is not False)
    # Earlier releases of detectron2 stored the statistics with the weights.
    if all(name in tensors and tensors[name].numel() == 3 for name in ("pixel_mean", "pixel_std")):
        mean = _rounded(tensors["pixel_mean"].flatten().tolist())
        std = _rounded(tensors["pixel_std"].flatten().tolist())
        return Preprocessing(mean, std)
    return Preprocessing()


def _read_processor(weights: Path, config: Mapping[str, Any]) -> _ImageProcessor | None:
    """Read the first of these that there is: an image processor's file, a processor's, or timm's config.json."""
    image_processor_file, processor_file = (weights.with_name(name) for name in PREPROCESSOR_FILES)
    if image_processor_file.is_file():
        with _blaming(image_processor_file):
            return _ImageProcessor.model_validate_json(image_processor_file.read_text(encoding="utf-8-sig"))
    if processor_file.is_file():
        with _blaming(processor_file):
            return _Processor.model_validate_json(processor_file.read_text(encoding="utf-8-sig")).image_processor
    timm = config.get("pretrained_cfg")
    if isinstance(timm, dict) and "mean" in timm and "std" in timm:
        with _blaming(weights.with_name("config.json")):
            return _ImageProcessor.model_validate({"image_mean": timm["mean"], "image_std": timm["std"]}, strict=False)
    return None


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        field = next((part for part in first["loc"] if part in _ImageProcessor.model_fields), "its content")
        raise WeightsError(f"{file}: {field} cannot be used. {first['msg']}.") from None
    except (OSError, UnicodeError) as error:
        raise WeightsError(f"{file} cannot be read: {error}") from error


def _statistics(processor: _ImageProcessor) -> tuple[tuple[float, ...] | None, tuple[float, ...] | None]:
    """Return the mean and deviation that do to pixels of 0 to 255 what the processor's rescaling and normalising do."""
    factor = processor.rescale_factor or 1 / 255
    if processor.do_rescale is False:
        factor = 1.0
    if processor.do_normalize is False:
        return _in_pixels(0.0, factor), _in_pixels(1.0, factor)
    return _in_pixels(processor.image_mean, factor), _in_pixels(processor.image_std, factor)


def _in_pixels(values: float | tuple[float, ...] | None, factor: float) -> tuple[float, ...] | None:
    if values is None:
        return None
    if not isinstance(values, tuple):  # one value for all channels
        values = (values,) * 3
    return _rounded([value / factor for value in values])


def _sides(processor: _ImageProcessor) -> tuple[int | None, int | None]:
    """Return the shorter and the longer side."""
    size = processor.size
    if size is None or processor.do_resize is False:
        return None, None
    if isinstance(size, int):
        return size, processor.max_size
    if isinstance(size, tuple):
        return min(size), max(size)
    stated = [size.get(name) for name in ("height", "width", "max_height", "max_width")]
    sides = [side for side in stated if side]
    if sides:
        return min(sides), max(sides)
    return size.get("shortest_edge"), size.get("longest_edge") or processor.max_size


def _rounded(values: list[float]) -> tuple[float, ...]:
    """Round, so that ImageNet's 0.485 becomes exactly the presets' 123.675. Small values keep all their digits."""
    return tuple(round(value, 4) if abs(value) >= 1 else value for value in values)
