"""A detectron2 model, as the training step and the planner want it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, ROIHeads
from detectron2.utils.events import EventStorage
from torch import Tensor, nn

from memdet.execution import DeviceProfile, Execution
from memdet.jobs.detectron2.checkpointing import route_parts
from memdet.jobs.detectron2.lean_ops import apply_savings
from memdet.models.protocol import Trainable
from memdet.models.recomputing import CurrentPass, batch_norms, statistics_untouched
from memdet.models.vitdet.self_check import checked_attention

RUNNING_NORMALISER = "loss_normalizer"  # RetinaNet's and FCOS's moving average of the positive anchors


@dataclass(frozen=True)
class Mapped:
    """One image as the config's mapper returns it."""

    inputs: dict[str, Any]
    seed: int = 0  # of the pass that this image comes first in
    step: int = 0
    position: int = 0  # among this rank's images of the step


class Adapter(Trainable):
    """Wraps a detectron2 model, `theirs`.

    It shares that model's tables of modules and tensors, and does not hold it as a submodule. So every parameter keeps
    the name that it has in detectron2, which checkpoints and the config's parameter groups go by.
    """

    theirs: Any
    training_levers = "lower the sizes in dataloader.train.mapper.augmentations, or take a smaller model"
    evaluation_levers = "Lower the sizes in dataloader.test.mapper.augmentations, or the detections per image"

    def __init__(self, theirs: nn.Module) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        for table in shared:
            vars(self)[table] = vars(theirs)[table]
        vars(self)["theirs"] = theirs  # past nn.Module's __setattr__, which would make it a submodule
        self._current = CurrentPass()
        self.savings = apply_savings(theirs, self._current)
        self._parts = route_parts(theirs, self._current)
        self._before_step: _RunningValues | None = None
        heads: Any
        for heads in theirs.modules():
            if isinstance(heads, ROIHeads):
                heads._sample_proposals = partial(_sample_proposals, heads, self._current)

    def train(self, mode: bool = True) -> "Adapter":
        self.training = mode
        self.theirs.train(mode)
        return self

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.theirs.state_dict(*arguments, **keywords)

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.theirs.load_state_dict(*arguments, **keywords)

    def recomputable(self) -> list[str]:
        return self._parts

    def batch_key(self, sample: Mapped) -> None:
        return None  # detectron2 pads a batch to its largest image

    def normalisers(self, samples: Sequence[Mapped]) -> list[float]:
        return [len(samples)]

    def losses(
        self, samples: Sequence[Mapped], normalisers: Sequence[float], execution: Execution
    ) -> dict[str, Tensor]:
        """Weigh each pass by its images, as detectron2 averages over its GPUs."""
        first = samples[0]
        self._current.execution = execution
        if first.position == 0 and not execution.worst_case:
            self._begin(first.step)
        torch.manual_seed(first.seed)
        trial = self._trial() if execution.worst_case else nullcontext()
        try:
            with EventStorage(first.step), trial:
                losses = self.theirs([sample.inputs for sample in samples])
        except FloatingPointError:
            # The RPN raises this for values that are not finite. A gradient of NaN makes the loop skip the step.
            trained = next(parameter for parameter in self.parameters() if parameter.requires_grad)
            losses = math.nan * trained.sum()
        if isinstance(losses, Tensor):
            losses = {"total_loss": losses}
        share_of_step = len(samples) / normalisers[0]
        return {name: loss.float().sum() * share_of_step for name, loss in losses.items()}

    @torch.no_grad()
    def predict(self, inputs: list[dict[str, Any]], execution: Execution) -> Any:
        """Return what the model returns in eval mode. It runs in fp32, as detectron2's own evaluation does."""
        self._current.execution = replace(execution, target=replace(execution.target, precision="fp32"))
        model = self.theirs
        kind = type(model)
        is_plain_rcnn = kind.forward is GeneralizedRCNN.forward and kind.inference is GeneralizedRCNN.inference
        if not is_plain_rcnn:
            return model(inputs)
        found = model.inference(inputs, do_postprocess=False)
        if execution.worst_case:
            return found
        # Masks are pasted on the host: a hundred at a photograph's size can be larger than the whole training step.
        on_host = [instances.to("cpu") for instances in found]
        return model._postprocess(on_host, inputs, [instances.image_size for instances in found])

    def checked_target(self, target: DeviceProfile) -> DeviceProfile:
        return checked_attention(target, self.device, self.savings.attention_shapes)

    def _begin(self, step: int) -> None:
        """A step that is redone starts from the running values that its first attempt found."""
        if self._before_step and self._before_step.step == step:
            self._before_step.restore(self.theirs)
        else:
            self._before_step = _RunningValues.of(self.theirs, step)

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """Keep the made-up images of a plan or a probe from changing the model's running values."""
        normaliser = getattr(self.theirs, RUNNING_NORMALISER, None)
        try:
            # TorchScript's fused kernels would hide their work from the planner.
            with statistics_untouched(self.theirs), torch.jit.optimized_execution(False):
                yield
        finally:
            _set_normaliser(self.theirs, normaliser)


@dataclass(frozen=True)
class _RunningValues:
    """What a forward pass changes in a detectron2 model."""

    step: int
    statistics: list[Tensor]
    normaliser: float | None

    @classmethod
    def of(cls, model: nn.Module, step: int) -> "_RunningValues":
        statistics = [buffer.clone() for buffer in _statistics(model)]
        return cls(step, statistics, getattr(model, RUNNING_NORMALISER, None))

    def restore(self, model: nn.Module) -> None:
        for buffer, kept in zip(_statistics(model), self.statistics, strict=True):
            buffer.copy_(kept)
        _set_normaliser(model, self.normaliser)


def _statistics(model: nn.Module) -> list[Tensor]:
    return [buffer for norm in batch_norms(model) for buffer in norm.buffers()]


def _set_normaliser(model: nn.Module, value: float | None) -> None:
    if value is None:
        vars(model).pop(RUNNING_NORMALISER, None)
    else:
        setattr(model, RUNNING_NORMALISER, value)


def _sample_proposals(heads: Any, current: CurrentPass, matched: Tensor, labels: Tensor, *rest: Any) -> Any:
    """In the worst case the share of foreground RoIs is full, as a trained model fills it from a few objects.

    `matched`, (R,), is each proposal's object, and `labels`, (R,), is 1 for the foreground.
    """
    if current.execution.worst_case:
        most_foreground = int(heads.batch_size_per_image * heads.positive_fraction)
        # The last ones, where the objects' own boxes are: a keypoint head drops the RoIs that hold no keypoint.
        is_foreground = torch.arange(len(labels), device=labels.device) >= len(labels) - most_foreground
        labels = is_foreground.to(labels.dtype)
    return type(heads)._sample_proposals(heads, matched, labels, *rest)
