"""From an image to a model's input, and from its detections back to the image's own pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from memdet.data.annotations.masks import crop_to_rle
from memdet.data.images.reading import STRIP_PIXELS
from memdet.structures import Detections, MaskCrop

Rle = dict[str, Any]  # COCO's compressed form: `size` (height, width) and `counts` (text)

MASK_THRESHOLD = 0.5


@dataclass(frozen=True)
class Prediction:
    """One image's detections, best first, in the original image's pixels and small enough to keep for a dataset."""

    boxes: NDArray[np.float32]  # (N, 4) x0, y0, x1, y1
    scores: NDArray[np.float32]  # (N,)
    classes: NDArray[np.int64]  # (N,)
    masks: tuple[Rle, ...] | None = None

    def above(self, threshold: float) -> "Prediction":
        count = int((self.scores.astype(np.float64) >= threshold).sum())
        masks = None if self.masks is None else self.masks[:count]
        return Prediction(self.boxes[:count], self.scores[:count], self.classes[:count], masks)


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


def to_original_pixels(
    detections: Detections, input_size: tuple[int, int], size: tuple[int, int], threshold: float = 0.0
) -> Prediction:
    """Scale and clip the boxes, drop those that are empty or score under `threshold`, and paste the masks."""
    height, width = size
    limits = np.array([width, height] * 2, dtype=np.float32)
    scales = np.array([width / input_size[1], height / input_size[0]] * 2, dtype=np.float32)
    boxes = (_to_numpy(detections.boxes) * scales).clip(0, limits)
    scores = _to_numpy(detections.scores)
    keep = (boxes[:, 2:] > boxes[:, :2]).all(axis=1) & (scores.astype(np.float64) >= threshold)  # NaN fails both

    masks = None
    if detections.masks is not None:
        pairs = zip(_to_numpy(detections.masks)[keep], boxes[keep], strict=True)
        masks = tuple(crop_to_rle(paste_mask(mask, box), height, width) for mask, box in pairs)
    return Prediction(boxes[keep], scores[keep], detections.classes.cpu().numpy()[keep], masks)


def paste_mask(probabilities: NDArray[np.float32], box: NDArray[np.float32]) -> MaskCrop:
    """Stretch a (side, side) mask over its box, and return the pixels that the box touches."""
    top, rows = _stretch(box[1], box[3], probabilities.shape[0])
    left, columns = _stretch(box[0], box[2], probabilities.shape[1])
    # Bilinear sampling is separable, so no grid of coordinates the size of the box is needed.
    # Transposed, because run lengths are counted down the columns.
    return MaskCrop(left, top, (columns @ (rows @ probabilities).T >= MASK_THRESHOLD).T)


def _stretch(start: float, end: float, side: int) -> tuple[int, NDArray[np.float32]]:
    """Return the first pixel between `start` and `end`, and each pixel's weights for the mask's cells, (n, side)."""
    first = int(np.floor(start))
    centres = np.arange(first, np.ceil(end), dtype=np.float64) + 0.5
    positions = (centres - start) / (end - start) * side - 0.5
    return first, (1 - np.abs(positions[:, None] - np.arange(side))).clip(min=0).astype(np.float32)


def _to_numpy(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().cpu().numpy()
