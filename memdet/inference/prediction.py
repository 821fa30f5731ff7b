"""From an image to a model's input, and from its detections back to the image's own pixels."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from memdet.data.annotations.masks import crop_to_rle
from memdet.data.images.reading import STRIP_PIXELS
from memdet.structures import Affine, BoxMasks, EncodedMasks, ImageMasks, Instances, MaskCrop, Size

Rle = dict[str, Any]  # COCO's compressed form: `size` (height, width) and `counts` (text)


def resize_for_model(image: NDArray[np.uint8], size: tuple[int, int], antialias: bool = True) -> Tensor:
    """Return a (height, width, 3) image as (3, *size) uint8. memdet trains with `antialias`; the rfdetr package not."""
    if not antialias:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return F.interpolate(pixels[None], size, mode="bilinear")[0].contiguous()
    if (count := image.shape[0] * image.shape[1] // STRIP_PIXELS) > 1 and size[1] < image.shape[1]:
        # Pillow narrows the rows first too, so the result is the same, and a huge image is never copied whole.
        strips = map(Image.fromarray, np.array_split(image, min(count, len(image))))
        image = np.vstack(
            [np.asarray(each.resize((size[1], each.height), Image.Resampling.BILINEAR)) for each in strips]
        )
    resized = Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1).contiguous()


def to_original_pixels(detections: Instances, input_size: Size, size: Size, threshold: float = 0.0) -> Instances:
    """Move a model's detections from its input to the original image, and drop those that are empty or too faint.

    The result holds NumPy arrays, and its masks are encoded, so it is small enough to keep for a whole dataset.
    """
    moved = in_model_input(detections, input_size).transform(Affine.resizing(input_size, size), size)
    found = moved[moved.has_area()].above(threshold)  # NaN fails both tests
    if found.masks is None:
        return found
    # One mask at a time, since a hundred bitmaps from a large photograph take gigabytes together.
    crops = (paste_mask(found, index, box) for index, box in enumerate(found.boxes))
    return replace(found, masks=EncodedMasks(crop_to_rle(crop, *size) for crop in crops))


def in_model_input(detections: Instances, input_size: Size) -> Instances:
    """Return what `detect` gave for an image of this size as float32 arrays that can be moved to other pixels."""
    found = replace(detections, finite=None).numpy().map_arrays(_in_float32)
    if isinstance(found.masks, ImageMasks):
        return replace(found, masks=found.masks.spanning(input_size))
    return found


def paste_mask(detections: Instances, index: int, box: NDArray[np.floating]) -> MaskCrop | None:
    """Return the pixels of one detection's mask. A mask that spans its box is stretched over `box`."""
    assert isinstance(detections.masks, BoxMasks | ImageMasks)
    return detections.masks.paste(index, box)


def _in_float32(array: NDArray[Any]) -> NDArray[Any]:
    if np.issubdtype(array.dtype, np.floating):
        return array.astype(np.float32, copy=False)
    return array


Prediction = Instances  # a bridge for benchmarks/detr_peer.py
