"""The base class of the models that answer with a fixed number of queries."""

import math
from abc import abstractmethod
from collections.abc import MutableMapping, Sequence, Set
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.inputs import box_limits, in_batches, normalised_batch, upload_as
from memdet.models.protocol import DETECTION_MARGIN, DataProfile, DetectionModel
from memdet.models.set_prediction.losses import loss_normalisers, softmax_losses
from memdet.models.set_prediction.targets import Targets, to_corners
from memdet.models.set_prediction.weights import Renaming, store_under_hub_names
from memdet.models.spec import Spec
from memdet.structures import ImageMasks, Instances, Sample


class Ranking(NamedTuple):
    """Each image's best detections, best first. All three are (B, D), for D detections."""

    scores: Tensor
    queries: Tensor  # the index of the query that each comes from
    classes: Tensor


class BatchDetections(NamedTuple):
    """The D best detections of each image in a batch, best first."""

    corners: Tensor  # (B, D, 4), as shares of the image
    scores: Tensor  # (B, D)
    classes: Tensor  # (B, D)
    masks: Tensor | None = None  # (B, D, h, w) logits that span the image


class SetDetector(DetectionModel):
    """Wraps one of transformers' networks. A subclass says how to run it, in `outputs`.

    Images are never padded, since padding changes these networks' answers. So only images of one shape share a pass.

    The class scores are a softmax with "no object" last. A model with other scores overrides `criterion` and `rank`.
    """

    title: ClassVar[str]  # the family's name in messages
    queries_argument: ClassVar[str] = "queries"  # the constructor's name for the number of queries

    def __init__(self, spec: Spec, network: nn.Module, hub_names: Renaming) -> None:
        super().__init__()
        self.spec = spec
        self.network: Any = network
        store_under_hub_names(self, "network", hub_names)

    @property
    def arguments(self) -> dict[str, Any]:
        return self.spec.plain()

    @property
    def queries(self) -> int:
        return getattr(self.spec, self.queries_argument)

    @classmethod
    def adapt_to(cls, data: DataProfile, arguments: MutableMapping[str, Any], chosen: Set[str]) -> list[str]:
        """Also add queries for crowded data. A query finds one object, so with too few the rest are never found."""
        notes = super().adapt_to(data, arguments, chosen)
        name = cls.queries_argument
        if name in chosen or data.most_objects <= arguments.get(name, math.inf):
            return notes
        count = math.ceil(DETECTION_MARGIN * data.most_objects)
        arguments[name] = count
        return [*notes, f"To find {data.most_objects} objects at once, {cls.title} gets model.{name}={count}."]

    def warnings_for(self, most_objects: int) -> list[str]:
        if most_objects <= self.queries:
            return []
        name = self.queries_argument
        return [
            f"The densest image or tile has {most_objects} objects, but {self.title} has only {self.queries} "
            f"{name.replace('_', ' ')}, and each finds one object. So it can find at most "
            f"{self.queries / most_objects:.0%} of them. Add more with model.{name}={most_objects}."
        ]

    def pixels(self, images: Sequence[Tensor]) -> Tensor:
        """Normalise (3, H, W) uint8 images of one shape into a batch on the model's device, (B, 3, H, W)."""
        _, height, width = images[0].shape
        return normalised_batch(images, (height, width), next(self.parameters()), self.spec.statistics)

    @abstractmethod
    def outputs(self, pixels: Tensor, execution: Execution, *constants: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits, (S, B, Q, classes), and boxes, (S, B, Q, 4), in at least fp32.

        Training teaches each of the S sets on its own. The last set is the model's answer.
        """

    def constants(self, pixels: Tensor) -> Sequence[Tensor]:
        """Return the tables that `outputs` needs from the host. A CUDA graph could not upload them itself."""
        return ()

    def static_module(self) -> nn.Module:
        return self.network

    def batch_key(self, sample: Sample) -> tuple[int, ...]:
        return sample.size

    def normalisers(self, samples: Sequence[Sample]) -> list[float]:
        return loss_normalisers([len(sample.instances) for sample in samples], self.queries)

    def losses(
        self, samples: Sequence[Sample], normalisers: Sequence[float], execution: Execution
    ) -> dict[str, Tensor]:
        pixels = self.pixels([sample.image for sample in samples])
        logits, boxes = execution.static(self._static_outputs, pixels, *self.constants(pixels))
        return self.criterion(logits, boxes, Targets.of(samples, boxes), normalisers)

    def criterion(
        self, logits: Tensor, boxes: Tensor, targets: Targets, normalisers: Sequence[float]
    ) -> dict[str, Tensor]:
        """Match what `outputs` returned with the targets, and return the weighted losses."""
        return softmax_losses(logits, boxes, targets, normalisers)

    @torch.no_grad()
    def detect(self, images: Sequence[Tensor], execution: Execution) -> list[Instances]:
        return in_batches(lambda batch: self._detect_batch(batch, execution), images, lambda image: image.shape)

    def best_detections(self, pixels: Tensor, execution: Execution) -> BatchDetections:
        """Run the network and keep the best detections. This is the part of `detect` that an ONNX file holds."""
        logits, boxes = self.outputs(pixels, execution)
        ranking = self.rank(logits[-1])
        return BatchDetections(ranked_corners(boxes[-1], ranking), ranking.scores, ranking.classes)

    def rank(self, logits: Tensor) -> Ranking:
        """Choose the best detections from (B, Q, K + 1) logits. A query gives one, of its likeliest class."""
        scores, classes = logits.softmax(dim=-1)[..., :-1].max(dim=-1)
        scores, queries = scores.topk(min(self.spec.max_detections, scores.shape[1]))
        return Ranking(scores, queries, classes.gather(1, queries))

    def _static_outputs(self, execution: Execution, pixels: Tensor, *constants: Tensor) -> tuple[Tensor, Tensor]:
        """`outputs`, with its arguments in the order in which `Execution.static` passes them."""
        return self.outputs(pixels, execution, *constants)

    def _detect_batch(self, images: Sequence[Tensor], execution: Execution) -> list[Instances]:
        found = self.best_detections(self.pixels(images), execution)
        boxes = found.corners * upload_as(box_limits(images), found.corners)
        results = []
        for index in range(len(images)):
            masks = None if found.masks is None else ImageMasks(found.masks[index])
            results.append(Instances(boxes[index], found.classes[index], scores=found.scores[index], masks=masks))
        return results


def ranked_corners(boxes: Tensor, ranking: Ranking) -> Tensor:
    """Pick the detections' boxes from (B, Q, 4), and return their corners, clipped to the image, (B, D, 4)."""
    chosen = boxes.gather(1, ranking.queries[..., None].expand(-1, -1, 4))
    return to_corners(chosen).clamp(0, 1)
