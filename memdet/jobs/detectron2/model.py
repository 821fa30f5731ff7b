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
from memdet.jobs.detectron2.checkpointing import CurrentPass, batch_norms, make_recomputable, statistics_untouched
from memdet.jobs.detectron2.lean_ops import apply_savings
from memdet.models.protocol import Trainable
from memdet.models.vitdet.self_check import checked_attention

RUNNING_NORMALISER = "loss_normalizer"  # RetinaNet's and FCOS's moving average of the positive anchors


@dataclass(frozen=True)
class Mapped:
    """One image as their mapper returns it."""

    inputs: dict[str, Any]
    seed: int = 0  # of the pass that this image comes first in
    step: int = 0
    position: int = 0  # among this rank's images of the step


class Adapter(Trainable):
    """Holds their model's own tables of modules and tensors, so that everything keeps the name that it has there."""

    theirs: Any
    training_levers = "lower the sizes in dataloader.train.mapper.augmentations, or take a smaller model"
    evaluation_levers = "Lower the sizes in dataloader.test.mapper.augmentations, or the detections per image"

    def __init__(self, theirs: nn.Module) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(theirs)[name] for name in shared}, theirs=theirs)
        self._current = CurrentPass()
        self.savings = apply_savings(theirs, self._current)
        self._parts = make_recomputable(theirs, self._current)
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
        return None  # they pad a batch to its largest image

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
        try:
            with EventStorage(first.step), self._trial() if execution.worst_case else nullcontext():
                losses = self.theirs([sample.inputs for sample in samples])
        except FloatingPointError:  # their RPN's word for a step that is not finite, which the loop skips and counts
            losses = math.nan * next(parameter for parameter in self.parameters() if parameter.requires_grad).sum()
        named = {"total_loss": losses} if isinstance(losses, Tensor) else losses
        return {name: loss.float().sum() * (len(samples) / normalisers[0]) for name, loss in named.items()}

    @torch.no_grad()
    def predict(self, inputs: list[dict[str, Any]], execution: Execution) -> Any:
        """Return what their model returns in eval mode: in fp32, as their own evaluation runs."""
        self._current.execution = replace(execution, target=replace(execution.target, precision="fp32"))
        model, kind = self.theirs, type(self.theirs)
        if kind.forward is not GeneralizedRCNN.forward or kind.inference is not GeneralizedRCNN.inference:
            return model(inputs)
        found = model.inference(inputs, do_postprocess=False)
        if execution.worst_case:
            return found
        # On the host: a hundred masks at a photograph's size can be larger than the whole training step.
        return model._postprocess([each.to("cpu") for each in found], inputs, [each.image_size for each in found])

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
        """Leave no trace of made-up images. TorchScript's fused kernels would hide their work from the planner."""
        normaliser = getattr(self.theirs, RUNNING_NORMALISER, None)
        try:
            with statistics_untouched(self.theirs), torch.jit.optimized_execution(False):
                yield
        finally:
            _set_normaliser(self.theirs, normaliser)


@dataclass(frozen=True)
class _RunningValues:
    """What a forward pass changes in their model."""

    step: int
    statistics: list[Tensor]
    normaliser: float | None

    @classmethod
    def of(cls, model: nn.Module, step: int) -> "_RunningValues":
        return cls(step, [buffer.clone() for buffer in _statistics(model)], getattr(model, RUNNING_NORMALISER, None))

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


def _sample_proposals(heads: Any, current: CurrentPass, objects: Tensor, kinds: Tensor, *rest: Any) -> Any:
    """In the worst case the share of foreground RoIs is full, as a trained model fills it from a few objects."""
    if current.execution.worst_case:
        cap = int(heads.batch_size_per_image * heads.positive_fraction)
        # From the end, where the objects' own boxes are: a keypoint head drops the RoIs that hold no keypoint.
        kinds = (torch.arange(len(kinds), device=kinds.device) >= len(kinds) - cap).to(kinds.dtype)
    return type(heads)._sample_proposals(heads, objects, kinds, *rest)
