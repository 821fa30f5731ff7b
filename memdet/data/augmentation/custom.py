"""Running the user's own transforms on a rendered sample: seeded, with the labels following, and checked."""

import os
import random
import sysconfig
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from memdet.data.annotations.masks import clipped, trimmed
from memdet.data.augmentation.adapters import Adapted, Target, UnsuitableError, adapt, pipelines_in
from memdet.data.augmentation.geometry import has_area, visible_regions
from memdet.data.augmentation.mask_map import MaskMap
from memdet.errors import ConfigError
from memdet.structures import CropMasks, Instances, MaskCrop, Sample

EXTRA_KEY = "dataloader.train.augmentation.extra"
IGNORED = -1  # the label of a region that is neither object nor background
NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)),
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
)  # folders


class Extra:
    def __init__(self, given: Any) -> None:
        self._given = given
        self._steps: list[tuple[str, Adapted]] = []
        for name, transform in _listed(given, EXTRA_KEY):
            with _explaining(name):
                self._steps.append((name, adapt(transform)))
        self._pipelines = [found for _, step in self._steps for found in pipelines_in(step)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Extra, (self._given,)  # a worker imports a module's pipelines anew, and has to find those

    def __call__(self, sample: Sample, rng: Generator, class_count: int | None = None) -> Sample:
        with _seeded(rng, self._pipelines):
            for name, step in self._steps:
                _, height, width = sample.image.shape
                place = f"This was on {sample.file_name}, at {width}x{height} with {len(sample.instances)} objects."
                with _explaining(name, place):
                    sample = _apply(step, sample, rng, class_count)
        return sample


def _listed(given: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(given, list | tuple) or type(given).__module__ == "torch.nn.modules.container":
        for index, member in enumerate(given):
            yield from _listed(member, f"{key}[{index}]")
    elif given is not None:
        name = repr(given) if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
        yield f"{key} ({name})", given


@contextmanager
def _explaining(name: str, place: str = "") -> Iterator[None]:
    try:
        yield
    except UnsuitableError as error:
        raise ConfigError(f"{name} {error}. {place}".strip()) from None
    except MemoryError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(NOT_THE_USERS)]
        line = "".join(f" in {frame.filename}, line {frame.lineno}" for frame in theirs[-1:])
        cause = f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
        raise ConfigError(f"{name} failed{line} with {cause}. {place}".strip()) from error


@contextmanager
def _seeded(rng: Generator, pipelines: Sequence[Any]) -> Iterator[None]:
    import torch

    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    kept = [(pipeline.random_generator, pipeline.py_random) for pipeline in pipelines]
    seeds = rng.integers(2**32, size=5).tolist()
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    torch.default_generator.manual_seed(seeds[2])
    # Shared: Albumentations' own `seed` gives every transform the same draws, so that they would fire together.
    shared = np.random.default_rng(seeds[3]), random.Random(seeds[4])
    for pipeline in pipelines:
        pipeline.random_generator, pipeline.py_random = shared
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        for pipeline, generators in zip(pipelines, kept, strict=True):
            pipeline.random_generator, pipeline.py_random = generators


def _apply(step: Adapted, sample: Sample, rng: Generator, class_count: int | None) -> Sample:
    before = sample.instances
    ignored = before.boxes[:0] if sample.ignored is None else visible_regions(sample.ignored, sample.size)
    boxes, labels = np.vstack([before.boxes, ignored]), np.r_[before.classes, np.full(len(ignored), IGNORED)]
    mask_map = MaskMap(before.masks or (), *sample.size)
    given = {"boxes": boxes.copy(), "labels": labels, "ids": np.arange(len(boxes)), "mask": mask_map.values.copy()}
    image, target = step(sample.image.transpose(1, 2, 0).copy(), given, rng)

    image = _checked_image(image)
    height, width = image.shape[:2]
    moved, labels = _checked_objects(target, class_count)
    moved = moved.reshape(-1, 2, 2).clip(0, (width, height)).reshape(-1, 4).astype(np.float32)
    shown = has_area(moved)
    keep = shown & (labels != IGNORED)
    masks: tuple[MaskCrop | None, ...] = (None,) * int(keep.sum())
    if any(before.masks or ()) and keep.any():
        ids = _column(target, "ids", len(moved))[keep]
        masks = _masks_of(mask_map, target.get("mask"), (height, width), ids, moved[keep], before.boxes)
    regions = moved[shown & ~keep] if sample.ignored is not None or (shown & ~keep).any() else None
    instances = Instances(moved[keep], labels[keep], masks=None if before.masks is None else CropMasks(masks))
    return Sample(image.transpose(2, 0, 1).copy(), instances, file_name=sample.file_name, ignored=regions)


def _checked_image(image: Any) -> NDArray[np.uint8]:
    if isinstance(image, Image.Image):
        image = np.asarray(image.convert("RGB"))
    elif hasattr(image, "permute"):  # a tensor has its channels first
        image = np.moveaxis(image.numpy(), 0, -1) if image.ndim == 3 else image.numpy()
    if not isinstance(image, np.ndarray):
        raise UnsuitableError(f"returned a {type(image).__name__} as the image, and not an array")
    if image.dtype != np.uint8:
        raise UnsuitableError(
            f"returned {image.dtype} pixels, and they must stay uint8. Leave out Normalize, ToDtype, ToFloat and "
            "ToTensor: the model normalises its input itself"
        )
    image = np.atleast_3d(image)
    if image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
        raise UnsuitableError(f"returned an image of shape {image.shape}, and not (height, width, 3)")
    return np.broadcast_to(image, (*image.shape[:2], 3))


def _checked_objects(target: Target, class_count: int | None) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    if "boxes" not in target:
        raise UnsuitableError("returned a target without 'boxes'")
    boxes = np.asarray(target["boxes"], np.float64)
    if boxes.size and (boxes.shape[1:] != (4,) or not np.isfinite(boxes).all() or (boxes[:, 2:] < boxes[:, :2]).any()):
        raise UnsuitableError("returned boxes that are not (N, 4) finite x0, y0, x1, y1, with x0 <= x1 and y0 <= y1")
    labels = _column(target, "labels", len(boxes))
    if len(stray := labels[(labels < IGNORED) | (labels >= (class_count or np.inf))]):
        raise UnsuitableError(f"returned the label {stray[0]}, and the data has no such class")
    return boxes, labels


def _column(target: Target, name: str, count: int) -> NDArray[np.int64]:
    column = np.asarray(target.get(name, ()))
    if column.shape != (count,):
        raise UnsuitableError(f"returned {count} boxes and {column.size} {name}. Drop or add both alike")
    return column.astype(np.int64)


def _masks_of(
    mask_map: MaskMap, mask: Any, size: tuple[int, int], ids: NDArray[np.int64], boxes: NDArray, before: NDArray
) -> tuple[MaskCrop | None, ...]:
    mask, known = np.asarray(mask), (ids >= 0) & (ids < len(before))
    centres, old = (boxes[known, :2] + boxes[known, 2:]) / 2, before[ids[known]]
    has_moved = ((centres < old[:, :2]) | (centres > old[:, 2:])).any()
    if mask.shape != size or (has_moved and np.array_equal(mask, mask_map.values)):
        raise UnsuitableError("left target['mask'] behind. Move it as the image is moved, by the nearest pixel")
    crops, times = dict(enumerate(mask_map.masks_in(mask))), Counter(ids.tolist())
    # A mirrored border or a shuffled grid shows one object several times, each with a box.
    pairs = zip(ids.tolist(), boxes, strict=True)
    return tuple(crops.get(index) if times[index] == 1 else _within(crops.get(index), box) for index, box in pairs)


def _within(crop: MaskCrop | None, box: NDArray[np.float32]) -> MaskCrop | None:
    if crop is None:
        return None
    x0, y0, x1, y1 = np.round(box).astype(int).tolist()
    part = clipped(MaskCrop(crop.left - x0, crop.top - y0, crop.pixels), y1 - y0, x1 - x0)
    return trimmed(x0 + part.left, y0 + part.top, part.pixels)
