"""A folder for `from_pretrained`, checked through the calls that its users will make."""

from collections.abc import Sequence
from dataclasses import replace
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
from memdet.models.set_prediction.export import SetExporter
from memdet.structures import ImageMasks, Instances

PIXEL_TOLERANCE = 2  # of 255: each axis is resized in turn, and rounded
FAILED = "The export failed its check, and was not kept"


def files_of(folder: Path) -> list[Path]:
    return [folder / name for name in ("model.safetensors", "config.json", "preprocessor_config.json")]


def write(exporter: Exporter, folder: Path, classes: Sequence[str], image: NDArray[np.uint8]) -> list[str]:
    """Write the folder, check it on the image, and return notes for the user."""
    from transformers import AutoImageProcessor
    from transformers.utils import logging as library_logging

    assert isinstance(exporter, SetExporter)
    weights, *_ = files_of(folder)
    exporter.write_library_config(folder, classes)
    tensors = exporter.library_tensors()
    weights.write_bytes(save(tensors, metadata={"format": "pt"}))

    library_logging.disable_progress_bar()
    model = exporter.model
    processor = AutoImageProcessor.from_pretrained(folder)
    resizing_notes = _check_resizing(exporter, processor, image)
    if exporter.resizing_may_differ:
        runtime = "transformers"
        exported = _detect_step_by_step(folder, processor, image, model.predicts_masks)
    else:
        runtime = "transformers' pipeline"
        exported = _detect(folder, image, classes)
    exported = exported[: model.arguments["max_detections"]]
    exported = replace(exported, boxes=clip_boxes_to_image(exported.boxes, image.shape[:2]))

    # The last bit of a pixel can reorder a network's queries, so the network is held to the library's own pixels.
    given_theirs = _in_photo(exporter, _library_pixels(processor, image), image)
    agreement = require_agreement(given_theirs, exported, runtime, box_rounding=1.0)
    own_pixels = resize_for_model(image, model.input_size(*image.shape[:2]), model.antialias)
    return [agreement, describe_likeness(_in_photo(exporter, own_pixels, image), exported), *resizing_notes]


def _library_pixels(processor: Any, image: NDArray[np.uint8]) -> Tensor:
    """Return the photo as the library's processor resizes it, (3, height, width) uint8."""
    resized = processor(Image.fromarray(image), do_rescale=False, do_normalize=False, return_tensors="pt")
    return resized["pixel_values"][0].round().to(torch.uint8)


def _check_resizing(exporter: SetExporter, processor: Any, image: NDArray[np.uint8]) -> list[str]:
    """Raise unless the processor resizes as `predict` does. Where no processor could, return advice instead."""
    # Also on noise that has to shrink: a small or smooth photo would not show a lack of antialiasing.
    side = 3 * min(exporter.model.largest_input())
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    gap = max(_resizing_gap(exporter, processor, photo) for photo in (image, noise))
    if gap <= PIXEL_TOLERANCE:
        return []
    if not exporter.resizing_may_differ:
        raise MemdetError(
            f"{FAILED}: transformers resizes otherwise than training did, and pixels differ by up to {gap} of 255."
        )

    height, width = exporter.model.largest_input()
    if exporter.model.antialias:
        call = f"image.resize(({width}, {height}), Image.Resampling.BILINEAR)"
    else:
        call = f"image.transform(({width}, {height}), Image.Transform.EXTENT, (0, 0, *image.size), Image.BILINEAR)"
    return [f"transformers shrinks photos otherwise than `predict` does. For the same results, give it {call}."]


def _resizing_gap(exporter: Exporter, processor: Any, image: NDArray[np.uint8]) -> int:
    """Return the largest difference between a pixel of the processor's and of memdet's. Raise if the sizes differ."""
    theirs = _library_pixels(processor, image)
    size = theirs.shape[1], theirs.shape[2]
    own_size = exporter.model.input_size(*image.shape[:2])
    # YOLOS's processor rounds each side down to whole patches, and memdet to the nearest.
    if np.abs(np.subtract(size, own_size)).max() > 2 * exporter.side_rounding:
        raise MemdetError(
            f"{FAILED}: transformers resizes the image to {size[1]}x{size[0]}, "
            f"and memdet to {own_size[1]}x{own_size[0]}."
        )
    ours = resize_for_model(image, size, exporter.model.antialias)
    return int((theirs.int() - ours.int()).abs().max())


def _detect(folder: Path, image: NDArray[np.uint8], classes: Sequence[str]) -> Instances:
    """Return all that the object-detection pipeline finds, best first."""
    from transformers import pipeline

    detector = pipeline("object-detection", model=str(folder), device="cpu")
    found = sorted(detector(Image.fromarray(image), threshold=0.0), key=lambda item: -item["score"])
    return Instances(
        boxes=torch.tensor([list(item["box"].values()) for item in found], dtype=torch.float32).reshape(-1, 4),
        scores=torch.tensor([item["score"] for item in found]),
        classes=torch.tensor([classes.index(item["label"]) for item in found]),
    )


@torch.no_grad()
def _detect_step_by_step(folder: Path, processor: Any, image: NDArray[np.uint8], has_masks: bool) -> Instances:
    """Return all that is found with RF-DETR's own processor, best first.

    A pipeline would not do: it leaves that processor's pixels unrounded, and the one for masks gives no boxes.
    """
    from transformers import AutoModelForInstanceSegmentation, AutoModelForObjectDetection

    loader = AutoModelForInstanceSegmentation if has_masks else AutoModelForObjectDetection
    network = loader.from_pretrained(folder)
    pixels = _library_pixels(processor, image)
    outputs = network(**processor(pixels, do_resize=False, input_data_format="channels_first", return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, 0.0, [image.shape[:2]])
    detections = Instances(found["boxes"], found["labels"], scores=found["scores"])
    if not has_masks:
        return detections

    logits = outputs.logits[0]  # (queries, classes)
    queries = logits.sigmoid().flatten().topk(len(found["scores"])).indices // logits.shape[1]
    return replace(detections, masks=ImageMasks(outputs.pred_masks[0, queries]))


def _in_photo(exporter: Exporter, resized: Tensor, image: NDArray[np.uint8]) -> Instances:
    """Return the source model's detections in `resized`, with their boxes in the photo's pixels."""
    found = exporter.detect_all(resized)
    scales = torch.tensor([image.shape[1] / resized.shape[2], image.shape[0] / resized.shape[1]] * 2)
    return replace(found, boxes=found.boxes * scales)
