"""From an image to a model's input, and from its detections back to the image's own pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from memdet.data.annotations.masks import crop_to_rle
from memdet.data.annotations.oriented import smallest_rectangles
from memdet.data.images.reading import STRIP_PIXELS
from memdet.errors import InputError
from memdet.structures import Affine, Array, BoxMasks, EncodedMasks, ImageMasks, Instances, MaskCrop, Size
from memdet.structures.affine import hull

Rle = dict[str, Any]  # COCO's compressed form: `size` (height, width) and `counts` (text)


def resize_for_model(image: NDArray[np.uint8], size: Size, antialias: bool = True) -> Tensor:
    """Return a (height, width, 3) image as (3, *size) uint8.

    memdet trains with `antialias`, and the rfdetr package without.
    """
    if not antialias:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return F.interpolate(pixels[None], size, mode="bilinear")[0].contiguous()
    height, width = size
    strip_count = min(image.shape[0] * image.shape[1] // STRIP_PIXELS, len(image))
    if strip_count > 1 and width < image.shape[1]:
        # Pillow narrows the rows first too, so the result is the same, and a huge image is never copied whole.
        image = np.vstack([_resized(strip, len(strip), width) for strip in np.array_split(image, strip_count)])
    return torch.from_numpy(_resized(image, height, width)).permute(2, 0, 1).contiguous()


def to_host(batch: Sequence[Instances]) -> list[Instances]:
    """Return what a model's `detect` gave for a batch as NumPy arrays, best first.

    The whole batch is fetched in one copy, since each copy waits for the card.
    """
    tensors = []
    for found in batch:
        _require_detections(found)
        tensors += [array for array in found.arrays() if isinstance(array, Tensor)]
    pieces: Iterator[Tensor] = iter(())
    if tensors:
        joined = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu()  # exact for classes under 2²⁴
        pieces = iter(joined.split([tensor.numel() for tensor in tensors]))

    def fetch(array: Array) -> Array:
        if isinstance(array, Tensor):
            return next(pieces).view(array.shape).numpy()
        return np.asarray(array, np.float32)

    on_host = []
    for found in batch:
        fetched = found.map_arrays(fetch)
        fetched = replace(fetched, classes=fetched.classes.astype(np.int64))
        on_host.append(fetched[np.argsort(-fetched.scores, kind="stable")])
    return on_host


def to_original_pixels(detections: Instances, input_size: Size, size: Size, threshold: float = 0.0) -> Instances:
    """Move a model's detections from its input to the original image, and drop those that are empty or too faint.

    The result holds NumPy arrays, and its masks are encoded, so it is small enough to keep for a whole dataset.
    """
    found = to_window(detections, input_size, (0, 0, size[1], size[0])).above(threshold).in_float32()
    if found.masks is None:
        return found
    # One mask at a time, since a hundred bitmaps from a large photograph take gigabytes together.
    crops = (paste_mask(found, index, box) for index, box in enumerate(found.boxes))
    return replace(found, masks=EncodedMasks(crop_to_rle(crop, *size) for crop in crops))


def to_window(detections: Instances, input_size: Size, window: tuple[int, int, int, int]) -> Instances:
    """Move detections from a model's input to the window of an image, x0, y0, x1, y1, that the input showed.

    Their boxes are clipped to the window, in float64. Those that are then empty, or that hold NaN, are dropped.
    """
    x0, y0, x1, y1 = window
    found = replace(detections, finite=None).in_float32()
    found = replace(found, boxes=found.boxes.astype(np.float64))
    if isinstance(found.masks, ImageMasks):
        found = replace(found, masks=found.masks.spanning(input_size))
    if found.corners is not None:
        found = replace(found, corners=found.corners.astype(np.float64))
        found = found[np.isfinite(found.corners).all((1, 2))]

    input_height, input_width = input_size
    found = found.transform(Affine.scaling((x1 - x0) / input_width, (y1 - y0) / input_height, shift=(x0, y0)))
    if found.corners is not None:
        corners = smallest_rectangles(found.corners)  # the input's sides are rounded, so it was stretched a little
        found = replace(found, boxes=hull(corners), corners=corners)
    found = replace(found, boxes=found.boxes.clip((x0, y0, x0, y0), (x1, y1, x1, y1)))
    return found[found.in_float32().has_area() & ~np.isnan(found.scores)]


def paste_mask(detections: Instances, index: int, box: NDArray[np.floating]) -> MaskCrop | None:
    """Return the pixels of one detection's mask. A mask that spans its box is stretched over `box`."""
    assert isinstance(detections.masks, BoxMasks | ImageMasks)
    return detections.masks.paste(index, box)


def _resized(image: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    return np.array(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


def _require_detections(found: Instances) -> None:
    """Refuse what a user's own `detect` may get wrong, before it becomes an obscure error further on."""
    if not isinstance(found, Instances) or found.scores is None:
        raise InputError("The model's detect must return Instances(boxes=..., classes=..., scores=...) for each image.")
    count = len(found)
    wanted_shapes = {"boxes": (count, 4), "classes": (count,), "scores": (count,), "corners": (count, 4, 2)}
    for name, wanted in wanted_shapes.items():
        column = getattr(found, name)
        if column is not None and np.shape(column) != wanted:
            raise InputError(f"The model's detect returned {name} of shape {tuple(np.shape(column))}, not {wanted}.")
    if found.masks is None:
        return
    if not isinstance(found.masks, BoxMasks | ImageMasks) or len(found.masks) != count:
        raise InputError(
            f"The model's detect must return BoxMasks or ImageMasks, with one mask for each of its {count} boxes."
        )
