"""Any detector that follows torchvision's convention, as one of memdet's models."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from memdet.errors import ConfigError
from memdet.execution import Execution
from memdet.models.inputs import upload
from memdet.models.overlap import ignored_regions
from memdet.models.pretrained.by_name import load_by_name, read_source
from memdet.models.pretrained.sources import Pretrained
from memdet.models.protocol import DetectionModel
from memdet.models.recomputing import CurrentPass, find_blocks, is_trained
from memdet.models.torchvision_ignoring import IgnoredRegions
from memdet.structures import BoxMasks, ImageMasks, Instances, Sample

# The submodules of torchvision's detectors that hold layers and no loss, besides the backbone's blocks.
HEADS = ("backbone.fpn", "rpn.head", "roi_heads.box_head", "roi_heads.mask_head", "head")
MASK_THRESHOLD = 0.5


class TorchvisionDetector(DetectionModel):
    """Wraps a network that returns its losses for `model(images, targets)`, and its detections for `model(images)`.

    As in torchvision, the network counts the background as class 0, so build it with `num_classes + 1`. memdet resizes
    the images itself, so the network's own `min_size` and `max_size` have no effect.
    """

    def __init__(self, model: nn.Module, *, num_classes: int, image_size: int, **arguments: Any) -> None:
        super().__init__(num_classes=num_classes, image_size=image_size, **arguments)
        if self._arguments.get("model") is model:  # this class was built directly, and not through a subclass
            del self._arguments["model"]
        self.network: Any = model
        self._first_label = _first_label(model, num_classes)
        self._ignored = IgnoredRegions(model)

        transform: Any = getattr(model, "transform", None)
        self._fixed_size = getattr(transform, "fixed_size", None)  # the (width, height) that SSD resizes all images to
        self._keeps_sizes = isinstance(transform, GeneralizedRCNNTransform) and self._fixed_size is None
        if self._keeps_sizes:
            transform.resize = _not_resized
            transform.postprocess = _not_pasted
        heads: Any = getattr(model, "roi_heads", model)
        if hasattr(heads, "detections_per_img"):
            heads.detections_per_img = self._arguments["max_detections"]
        if isinstance(heads, RoIHeads):
            if heads.has_keypoint():
                raise ConfigError("This network has a keypoint head, and memdet's datasets have no keypoints.")
            heads.subsample = partial(_subsample, heads, self._current_pass)

    @property
    def predicts_masks(self) -> bool:
        heads = getattr(self.network, "roi_heads", None)
        if isinstance(heads, RoIHeads):
            return bool(heads.has_mask())
        return super().predicts_masks

    def losses(
        self, samples: Sequence[Sample], normalisers: Sequence[float], execution: Execution
    ) -> dict[str, Tensor]:
        images = [self._as_floats(sample.image) for sample in samples]
        targets = [self._target(sample) for sample in samples]
        losses = self._ignored.losses(self.network, images, targets, self._ignored_boxes(samples))
        # The network averages over its pass, so each pass counts by its share of the step's images.
        share_of_step = len(samples) / normalisers[0]
        return {name: loss * share_of_step for name, loss in losses.items()}

    @torch.no_grad()
    def detect(self, images: Sequence[Tensor], execution: Execution) -> list[Instances]:
        outputs = self.network([self._as_floats(image) for image in images])
        return [self._instances(output) for output in outputs]

    def recomputable(self) -> list[str]:
        modules = dict(self.network.named_modules())
        blocks = [name for name in find_blocks(self.network) if name.startswith("backbone.")]
        parts = [*blocks, *(name for name in HEADS if name in modules)]
        return [f"network.{name}" for name in parts if is_trained(modules[name])]

    def load_pretrained(self, source: str | Pretrained, classes: Sequence[str], may_reset: bool = True) -> list[str]:
        """Take a run's weights, or a file that holds the `state_dict` of the bare network."""
        pretrained = read_source(self, source)
        if not any(name.startswith("network.") for name in pretrained.tensors):
            tensors = {f"network.{name}": tensor for name, tensor in pretrained.tensors.items()}
            pretrained = replace(pretrained, tensors=tensors)
        return load_by_name(self, pretrained, classes, may_reset)

    def _as_floats(self, image: Tensor) -> Tensor:
        """Return a uint8 image on the device, from 0 to 1."""
        return upload(image, self.device).to(next(self.parameters()).dtype) / 255

    def _ignored_boxes(self, samples: Sequence[Sample]) -> Tensor | None:
        regions = ignored_regions(samples)
        if regions is None:
            return None
        if self._fixed_size is not None:  # the network scales only the objects' boxes with the image
            height, width = samples[0].size
            scale_x, scale_y = self._fixed_size[0] / width, self._fixed_size[1] / height
            regions = regions * np.array([scale_x, scale_y, scale_x, scale_y], np.float32)
        elif not self._keeps_sizes:  # a transform of the user's own, which may move the image in any way
            return None
        return upload(regions, self.device)

    def _target(self, sample: Sample) -> dict[str, Tensor]:
        instances = sample.instances
        target = {
            "boxes": upload(instances.boxes, self.device).to(next(self.parameters()).dtype),
            "labels": upload(instances.classes, self.device) + self._first_label,
        }
        if self.predicts_masks:
            target["masks"] = upload(_whole_masks(sample), self.device)
        return target

    def _instances(self, output: dict[str, Tensor]) -> Instances:
        masks: BoxMasks | ImageMasks | None = None
        if "masks" in output and self._keeps_sizes:
            masks = BoxMasks(output["masks"][:, 0])
        elif "masks" in output:
            masks = ImageMasks(output["masks"][:, 0], MASK_THRESHOLD)
        classes = output["labels"] - self._first_label
        found = Instances(boxes=output["boxes"], classes=classes, scores=output["scores"], masks=masks)
        # RetinaNet and FCOS also score the background's label, and a network may have more labels than the data.
        return found[(classes >= 0) & (classes < self._arguments["num_classes"])]


def _first_label(network: nn.Module, num_classes: int) -> int:
    """Return the network's label for the data's first class. Refuse a network with too few labels."""
    modules: dict[str, Any] = dict(network.named_modules())
    if "roi_heads.box_predictor.cls_score" in modules:
        labels = modules["roi_heads.box_predictor.cls_score"].out_features
    elif hasattr(modules.get("head.classification_head"), "num_classes"):
        labels = modules["head.classification_head"].num_classes
        if labels == num_classes:  # RetinaNet and FCOS score each class apart, and can do without a background
            return 0
    else:
        return 1
    if labels <= num_classes:
        raise ConfigError(
            f"The network has {labels} labels, and {num_classes} classes need {num_classes + 1}, since torchvision "
            "counts the background. Build it with num_classes + 1."
        )
    return 1


def _whole_masks(sample: Sample) -> Tensor:
    """Return a (N, height, width) uint8 mask for each object. One that has none gets its box."""
    instances = sample.instances
    masks = np.zeros((len(instances), *sample.size), np.uint8)
    crops: Any = instances.masks or [None] * len(instances)
    for mask, crop, box in zip(masks, crops, instances.boxes.tolist(), strict=True):
        if crop is None:
            x0, y0, x1, y1 = (max(round(value), 0) for value in box)
            mask[y0:y1, x0:x1] = 1
            continue
        crop = crop.clipped(*sample.size)
        height, width = crop.pixels.shape
        mask[crop.top : crop.top + height, crop.left : crop.left + width] = crop.pixels
    return torch.from_numpy(masks)


def _not_resized(image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
    return image, target


def _not_pasted(detections: Any, *sizes: Any) -> Any:
    """Leave each mask as a small square. A hundred at the image's size can cost more than the training step."""
    return detections


def _subsample(heads: Any, current: CurrentPass, labels: list[Tensor]) -> list[Tensor]:
    """In the worst case the share of foreground RoIs is full, as a trained network fills it from a few objects."""
    if current.execution.worst_case:
        sampler = heads.fg_bg_sampler
        most_foreground = int(sampler.batch_size_per_image * sampler.positive_fraction)
        for image_labels in labels:  # (proposals,), with 0 for the background
            image_labels.zero_()
            image_labels[-most_foreground:] = 1
    return type(heads).subsample(heads, labels)
