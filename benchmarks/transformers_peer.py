"""Feeding transformers' detectors as its documentation does, through their image processors."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision.ops import box_convert

from memdet.structures import Sample


def processed(processor: Any, samples: Sequence[Sample], device: torch.device) -> dict[str, Any]:
    """Return a model's arguments: the images as they are, normalised and padded to one size, with their labels."""
    annotations = []
    for number, sample in enumerate(samples):
        boxes, classes = box_convert(sample.boxes, "xyxy", "xywh").tolist(), sample.classes.tolist()
        objects = [
            {"bbox": box, "category_id": index, "area": box[2] * box[3], "iscrowd": 0}
            for box, index in zip(boxes, classes, strict=True)
        ]
        annotations.append({"image_id": number, "annotations": objects})
    images = [sample.image for sample in samples]
    batch = dict(processor(images=images, annotations=annotations, do_resize=False, do_pad=True, return_tensors="pt"))
    labels = [{key: value.to(device) for key, value in label.items()} for label in batch.pop("labels")]
    return {name: tensor.to(device) for name, tensor in batch.items()} | {"labels": labels}
