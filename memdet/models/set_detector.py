"""What YOLOS, DETR and RF-DETR share: a network of transformers' that answers with a fixed number of queries."""

import math
from abc import abstractmethod
from collections.abc import Callable, MutableMapping, Sequence, Set
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.inputs import box_limits, in_batches, normalised_batch, upload_as, wide
from memdet.models.protocol import DETECTION_MARGIN, DataProfile, DetectionModel
from memdet.models.set_prediction import Targets, corners, set_losses, totals
from memdet.models.set_weights import Renaming, store_under_hub_names
from memdet.models.spec import Spec
from memdet.structures import Detections, Sample

SINE_TEMPERATURE = 10_000


class SetDetector(DetectionModel):
    """Images are never padded, since padding changes the answer: only those of one shape share a pass.

    As it stands, classes are a softmax, with "no object" last.
    """

    title: ClassVar[str]  # for messages
    queries_argument: ClassVar[str] = "queries"

    def __init__(self, spec: Spec, network: nn.Module, hub_names: Renaming) -> None:
        super().__init__()
        self.spec = spec
        self.network: Any = network
        store_under_hub_names(self, "network", hub_names)

    @classmethod
    def adapt_to(cls, data: DataProfile, arguments: MutableMapping[str, Any], chosen: Set[str]) -> list[str]:
        notes = super().adapt_to(data, arguments, chosen)
        name = cls.queries_argument
        if name in chosen or data.most_objects <= arguments.get(name, math.inf):
            return notes
        # A query finds one object, so with too few, the rest could never be found.
        count = arguments[name] = math.ceil(DETECTION_MARGIN * data.most_objects)
        return [*notes, f"To find {data.most_objects} objects at once, {cls.title} gets model.{name}={count}."]

    @abstractmethod
    def outputs(self, pixels: Tensor, execution: Execution, *constants: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits, (S, B, Q, classes), and boxes, (S, B, Q, 4), in at least fp32.

        Each of the S sets of queries is taught on its own. The last is the model's answer.
        """

    def constants(self, pixels: Tensor) -> Sequence[Tensor]:
        """Return the tables from the host that `outputs` takes as further arguments, since a graph cannot upload."""
        return ()

    def static_module(self) -> nn.Module:
        return self.network

    def ranked(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the best detections' scores, queries and classes, each (B, N)."""
        scores, classes = logits.softmax(-1)[..., :-1].max(-1)
        scores, best = scores.topk(min(self.spec.max_detections, scores.shape[1]))
        return scores, best, classes.gather(1, best)

    @property
    def arguments(self) -> dict[str, Any]:
        return self.spec.plain()

    @property
    def predicts_masks(self) -> bool:
        return False

    @property
    def queries(self) -> int:
        return getattr(self.spec, self.queries_argument)

    def batch_key(self, sample: Sample) -> tuple[int, ...]:
        return tuple(sample.image.shape[1:])

    def normalisers(self, samples: Sequence[Sample]) -> list[float]:
        return totals([len(sample.boxes) for sample in samples], self.queries)

    def losses(
        self, samples: Sequence[Sample], normalisers: Sequence[float], execution: Execution
    ) -> dict[str, Tensor]:
        pixels = self.pixels([sample.image for sample in samples])
        logits, boxes = execution.static(self._static_outputs, pixels, *self.constants(pixels))
        return self.criterion(logits, boxes, Targets.of(samples, boxes), normalisers)

    def criterion(
        self, logits: Tensor, boxes: Tensor, objects: Targets, normalisers: Sequence[float]
    ) -> dict[str, Tensor]:
        return set_losses(logits, boxes, objects, normalisers)

    @torch.no_grad()
    def detect(self, images: Sequence[Tensor], execution: Execution) -> list[Detections]:
        return in_batches(lambda batch: self._detect(batch, execution), images, lambda image: image.shape)

    def warnings_for(self, most_objects: int) -> list[str]:
        if most_objects <= self.queries:
            return []
        return [
            f"The densest image or tile has {most_objects} objects and {self.title} has {self.queries} "
            f"{self.queries_argument.replace('_', ' ')}, so its recall there cannot pass "
            f"{self.queries / most_objects:.0%}. Add more with model.{self.queries_argument}={most_objects}."
        ]

    def best_boxes(self, pixels: Tensor, execution: Execution) -> tuple[Tensor, Tensor, Tensor]:
        """Return corners from 0 to 1, (B, N, 4), scores and classes, (B, N), best first."""
        logits, boxes = self.outputs(pixels, execution)
        scores, best, classes = self.ranked(logits[-1])
        return corners(boxes[-1].gather(1, best[..., None].expand(-1, -1, 4))).clamp(0, 1), scores, classes

    def pixels(self, images: Sequence[Tensor]) -> Tensor:
        size = images[0].shape[1], images[0].shape[2]
        return normalised_batch(images, size, next(self.parameters()), self.spec.statistics)

    def _static_outputs(self, execution: Execution, pixels: Tensor, *constants: Tensor) -> tuple[Tensor, Tensor]:
        return self.outputs(pixels, execution, *constants)

    def _detect(self, images: Sequence[Tensor], execution: Execution) -> list[Detections]:
        boxes, scores, classes = self.best_boxes(self.pixels(images), execution)
        boxes = boxes * upload_as(box_limits(images), boxes)
        return [Detections(*own) for own in zip(boxes, scores, classes, strict=True)]


def exactly(head: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    """Run a small head outside autocast: in bf16 a coordinate would move in steps of five pixels."""
    with torch.autocast(tokens.device.type, enabled=False):
        return head(wide(tokens))


def sine_embedding(shares: Tensor, channels: int) -> Tensor:
    """Return DETR's code, (..., channels), for positions from 0 to 1."""
    steps = torch.arange(0, channels, 2, dtype=shares.dtype, device=shares.device)
    angles = shares[..., None] * (2 * math.pi / SINE_TEMPERATURE ** (steps / channels))
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)
