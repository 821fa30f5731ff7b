"""The peers' plain training steps, as their own documentation has them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from recording import Case, calls_of
from torch import Tensor, nn
from transformers_peer import processed

from memdet.execution import DeviceProfile, Execution
from memdet.memory.operations import Call
from memdet.memory.trace.skipping import build_weightless
from memdet.structures import Sample

CPU = torch.device("cpu")
LossOfPass = Callable[[], Tensor]


class PlainStep:
    """A step with fused AdamW, under the precision and the clipping that memdet's has."""

    def __init__(self, model: nn.Module, target: DeviceProfile, clip_grad_norm: float | None) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.device = self.parameters[0].device
        self.target = target
        self.clip_grad_norm = clip_grad_norm
        self.optimizer = torch.optim.AdamW(self.parameters, lr=1e-4, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=target.precision == "fp16")

    def __call__(self, passes: Iterable[LossOfPass]) -> None:
        self.optimizer.zero_grad()
        for loss_of_pass in passes:
            with self.target.autocast(self.device, cache=True):
                loss = loss_of_pass()
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        if self.clip_grad_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.clip_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()


def detectron2_passes(peer: nn.Module, inputs: list[dict[str, Any]], size: int) -> Iterator[LossOfPass]:
    """Split a step into passes of `size` images. detectron2 has no accumulation of its own."""
    from detectron2.utils.events import EventStorage

    def loss(part: list[dict[str, Any]]) -> Tensor:
        with EventStorage():
            return torch.stack(list(peer(part).values())).sum() * len(part) / len(inputs)

    for start in range(0, len(inputs), size):
        yield partial(loss, inputs[start : start + size])


def detectron2_calls(case: Case, micro_batch_size: int, recomputes: bool) -> list[Call]:
    """Trace detectron2's ViTDet-B. Its mask head sees only the labelled boxes, as at the start of training."""
    from vitdet_peer import boxed_inputs, checkpointed, peer_of

    job = case.job()
    peer = build_weightless(lambda: peer_of(job.build_model()))
    inputs = boxed_inputs(job.worst_samples(job.settings.total_batch_size))
    step = PlainStep(peer, case.target(), job.settings.clip_grad_norm)
    with checkpointed(peer) if recomputes else nullcontext():
        return _traced(step, lambda: detectron2_passes(peer, inputs, micro_batch_size))


def transformers_calls(case: Case) -> list[Call]:
    """Trace the network that memdet trains, with transformers' own loss, which has no auxiliary terms."""
    import transformers

    job = case.job()
    peer = build_weightless(job.build_model).network
    processor = transformers.YolosImageProcessor() if "yolos" in case.preset else transformers.DetrImageProcessor()
    batch = processed(processor, job.worst_samples(job.settings.total_batch_size), CPU)
    step = PlainStep(peer, case.target(), job.settings.clip_grad_norm)
    return _traced(step, lambda: [lambda: peer(**batch).loss])


def rfdetr_calls(case: Case, micro_batch_size: int) -> list[Call]:
    """Trace the package on its branches for a card. Its matching, a Triton kernel, is left out, in its favour."""
    from rfdetr_peer import Package

    job = case.job()
    peer = build_weightless(lambda: Package(case.preset, job.config.model.num_classes))
    samples: Sequence[Sample] = job.worst_samples(job.settings.total_batch_size)

    def loss(start: int) -> Tensor:
        with _matching_as_on_a_card():
            losses = peer.losses(samples[start : start + micro_batch_size], [], Execution())
        return torch.stack(list(losses.values())).sum()

    passes = [partial(loss, start) for start in range(0, len(samples), micro_batch_size)]
    calls = _traced(PlainStep(peer, case.target(), job.settings.clip_grad_norm), lambda: passes)
    return [replace(call, operation=replace(call.operation, values_read=0)) for call in calls]


@contextmanager
def _matching_as_on_a_card() -> Iterator[None]:
    def solved(costs: Tensor, matches: int) -> tuple[Tensor, Tensor]:
        costs[:, 0].cpu()  # the one transfer of the real solver's result
        places = torch.arange(matches).expand(len(costs), -1)
        return places, places

    with patch("rfdetr.models._assignment._solve_to_indices", solved), patch.object(Tensor, "is_cuda", True):
        yield


def _traced(step: PlainStep, passes: Callable[[], Iterable[LossOfPass]]) -> list[Call]:
    return calls_of(lambda: step(passes()), step.target, warm_up=True)
