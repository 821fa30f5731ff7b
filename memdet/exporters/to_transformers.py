"""A folder for `from_pretrained`, checked through the pipeline that its users will call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import save
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from memdet.errors import MemdetError
from memdet.exporters.comparison import describe_likeness, require_agreement
from memdet.inference.prediction import resize_for_model
from memdet.models.exporting import Exporter
from memdet.structures import Instances

PIXEL_TOLERANCE = 2  # of 255: each axis is resized in turn, and rounded


def files_of(folder: Path) -> list[Path]:
    return [folder / name for name in ("model.safetensors", "config.json", "preprocessor_config.json")]


def write(exporter: Exporter, folder: Path, classes: Sequence[str], image: NDArray[np.uint8]) -> list[str]:
    """Write the folder, check it on the image, and return notes for the user."""
    from transformers import pipeline
    from transformers.utils import logging as library_logging

    weights, *_ = files_of(folder)
    exporter.write_library_config(folder, classes)
    tensors = exporter.library_tensors()
    weights.write_bytes(save(tensors, metadata={"format": "pt"}))

    library_logging.disable_progress_bar()
    detector = pipeline("object-detection", model=str(folder), device="cpu")
    # Also on noise that has to shrink: a small or smooth photo would not show a lack of antialiasing.
    side = 3 * min(exporter.model.largest_input())
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    for photo in (image, noise):
        _require_same_resizing(exporter, _library_pixels(detector, photo), photo)
    exported = _detect_all(detector, image, classes, exporter.model.arguments["max_detections"])

    # The last bit of a pixel can reorder a network's queries, so the network is held to the library's own pixels.
    given_theirs = _in_photo(exporter, _library_pixels(detector, image), image)
    agreement = require_agreement(given_theirs, exported, "transformers' pipeline", box_rounding=1.0)
    own_pixels = resize_for_model(image, exporter.model.input_size(*image.shape[:2]))
    return [agreement, describe_likeness(_in_photo(exporter, own_pixels, image), exported)]


def _library_pixels(detector: Any, image: NDArray[np.uint8]) -> Tensor:
    """Return the photo as the library's processor resizes it, (3, height, width) uint8."""
    resized = detector.image_processor(
        Image.fromarray(image), do_rescale=False, do_normalize=False, return_tensors="pt"
    )
    return resized["pixel_values"][0].round().to(torch.uint8)


def _require_same_resizing(exporter: Exporter, theirs: Tensor, image: NDArray[np.uint8]) -> None:
    size = theirs.shape[1], theirs.shape[2]
    own_size = exporter.model.input_size(*image.shape[:2])
    failed = "The export failed its check, and was not kept: transformers"
    # YOLOS's processor rounds each side down to whole patches, and memdet to the nearest.
    if np.abs(np.subtract(size, own_size)).max() > 2 * exporter.side_rounding:
        raise MemdetError(
            f"{failed} resizes the image to {size[1]}x{size[0]}, and memdet to {own_size[1]}x{own_size[0]}."
        )
    gap = int((theirs.int() - resize_for_model(image, size).int()).abs().max())
    if gap > PIXEL_TOLERANCE:
        raise MemdetError(f"{failed} resizes otherwise than training did, and pixels differ by up to {gap} of 255.")


def _detect_all(detector: Any, image: NDArray[np.uint8], classes: Sequence[str], most: int) -> Instances:
    found = detector(Image.fromarray(image), threshold=0.0)
    found = sorted(found, key=lambda item: -item["score"])[:most]
    boxes = torch.tensor([list(item["box"].values()) for item in found], dtype=torch.float32).reshape(-1, 4)
    return Instances(
        boxes=clip_boxes_to_image(boxes, image.shape[:2]),
        scores=torch.tensor([item["score"] for item in found]),
        classes=torch.tensor([classes.index(item["label"]) for item in found]),
    )


def _in_photo(exporter: Exporter, resized: Tensor, image: NDArray[np.uint8]) -> Instances:
    """Return the source model's detections in `resized`, in the photo's pixels."""
    found = exporter.detect_all(resized)
    scales = torch.tensor([image.shape[1] / resized.shape[2], image.shape[0] / resized.shape[1]] * 2)
    return Instances(found.boxes * scales, found.classes, found.scores)
