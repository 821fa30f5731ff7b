"""Tracing whole training steps on weightless models, of this memdet, of a peer, or of another release of memdet.

Run as a program, this traces the release in a checkout with today's tracer, and writes the calls to a file. The
functions that it then uses import memdet when they are called, and keep to names that release 0.2.0 has too.
"""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import nn
from torchvision.ops import boxes as box_ops

from memdet.execution import DeviceProfile
from memdet.memory.operations import Call
from memdet.memory.trace.skipping import build_weightless
from memdet.memory.trace.tracing import Tracer

OBJECTS = 7  # in each image, as in COCO
ONE_NMS_CALL_BOXES = 25_000  # on a card, in torchvision's batched_nms. On a CPU it goes class by class far sooner.


@dataclass(frozen=True)
class Case:
    """A preset's step on a card, over images of the largest size that it trains on."""

    preset: str
    card: str
    overrides: tuple[str, ...] = ()

    def job(self) -> Any:
        from memdet.planner.tiers import preset_job

        return preset_job(self.preset, OBJECTS, list(self.overrides))  # type: ignore[arg-type]

    def target(self) -> Any:
        """On Linux, where ViTDet takes its Triton kernel."""
        from memdet.memory.cards import find_card

        card = find_card(self.card)
        assert card is not None
        attention = self.job().settings.attention
        return replace(card.target(system="linux"), attention="triton" if attention == "auto" else attention)


def calls_of(step: Callable[[], object], target: DeviceProfile, warm_up: bool = False) -> list[Call]:
    """Return what `step` launches on the target. With `warm_up` it runs twice, for an optimizer to make its state."""
    by_class = box_ops._batched_nms_vanilla

    def nms_as_on_a_card(boxes: Any, *rest: Any) -> Any:
        if len(boxes) > ONE_NMS_CALL_BOXES:
            return by_class(boxes, *rest)
        return box_ops._batched_nms_coordinate_trick(boxes, *rest)

    tracer = Tracer(target)
    with patch.object(box_ops, "_batched_nms_vanilla", nms_as_on_a_card), tracer.marking_parts():
        for _ in range(1 + warm_up):
            with tracer.recording(nn.Module()) as recording:
                step()
    return recording.calls


def memdet_calls(case: Case, memory: Any) -> list[Call]:
    """Trace a whole step of the memdet that is imported, without the averaged weights, which no peer's step has."""
    from memdet.engine.optimizer import build_optimizer
    from memdet.engine.step import TrainStep

    job = case.job()
    target = case.target()
    model = build_weightless(job.build_model)
    samples = job.worst_samples(job.settings.total_batch_size)
    with Tracer(target).recording(nn.Module()):  # so that the gradients and the state take no memory either
        optimizer = build_optimizer(job.config.optimizer, model)
    train_step = TrainStep.of(model, optimizer, target, job.settings.clip_grad_norm)
    if getattr(memory, "cuda_graphs", False):
        from memdet.planner.graph_costs import watching_static_part

        train_step = watching_static_part(train_step)

    def step() -> None:
        train_step.accumulate(samples, model.normalisers(samples), memory)
        train_step.update()

    return calls_of(step, target)


def release_calls(checkout: Path, case: Case) -> list[Call]:
    """Trace the release in a checkout, with the settings that its own tier table has for the card."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "calls.pickle")
        subprocess.run([sys.executable, __file__, checkout, path, case.preset, case.card, *case.overrides], check=True)
        return pickle.loads(path.read_bytes())


def _swap_memdet_for(checkout: str) -> dict[str, Any]:
    """Make `import memdet` give the checkout's, and return today's modules. What was imported from those stays."""
    todays = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "memdet"}
    for name in todays:
        del sys.modules[name]
    sys.path.insert(0, checkout)
    return todays


def _main(checkout: str, path: str, preset: str, card: str, *overrides: str) -> None:
    todays_modules = _swap_memdet_for(checkout)
    from memdet.config.tiers import load_tier, tier_within
    from memdet.execution import MemorySettings
    from memdet.memory.cards import find_card

    tuned = load_tier(tier_within(find_card(card).budget_bytes)).presets[preset]  # type: ignore[arg-type,union-attr]
    if tuned.checkpointing != "none" or tuned.optimizer_state != "fp32":
        raise SystemExit(f"That release recomputes or offloads for {preset} on the {card}, which is not traced here.")
    calls = memdet_calls(Case(preset, card, overrides), MemorySettings(tuned.micro_batch_size))
    sys.modules.update(todays_modules)  # where pickle looks the classes up
    Path(path).write_bytes(pickle.dumps(calls))


if __name__ == "__main__":
    _main(*sys.argv[1:])
