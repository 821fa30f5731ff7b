"""Feeding transformers' detectors as its documentation does, through their image processors."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision.ops import box_convert

from memdet.structures import Instances, Sample


def processed(processor: Any, samples: Sequence[Sample], device: torch.device) -> dict[str, Any]:
    """Return a model's arguments: the images as they are, normalised and padded to one size, with their labels."""
    images = [sample.image for sample in samples]
    annotations = [
        {"image_id": index, "annotations": _coco_objects(sample.instances)} for index, sample in enumerate(samples)
    ]
    batch = dict(processor(images=images, annotations=annotations, do_resize=False, do_pad=True, return_tensors="pt"))
    labels = [_on_device(label, device) for label in batch.pop("labels")]
    return _on_device(batch, device) | {"labels": labels}


def _coco_objects(instances: Instances) -> list[dict[str, Any]]:
    boxes = box_convert(instances.boxes, "xyxy", "xywh").tolist()
    objects = []
    for box, class_index in zip(boxes, instances.classes.tolist(), strict=True):
        _, _, width, height = box
        objects.append({"bbox": box, "category_id": class_index, "area": width * height, "iscrowd": 0})
    return objects


def _on_device(tensors: Any, device: torch.device) -> dict[str, Any]:
    return {name: tensor.to(device) for name, tensor in tensors.items()}
