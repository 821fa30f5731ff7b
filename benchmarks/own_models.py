"""The figures of docs/own-models.md.

    python benchmarks/own_models.py accuracy [--backbone timm/NAME] [--image-size N] [--steps N]
    python benchmarks/own_models.py plans [--models NAME ...] [--resnet NAME] [--image-size N]
    python benchmarks/own_models.py sam

`accuracy` trains vitdet_s on bccd, from MEMDET_TEST_DATA, and then its heads on a timm backbone for as many steps as
take the same CPU time. `plans` prints the plans of torchvision's detectors beside the peaks of PyTorch's allocator on a
simulated card, which needs Linux and g++. Their sizes depend on values, so that card computes the boxes and scores.
`sam` compares the features of facebook/sam-vit-base in vitdet_b with transformers' own.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

TRIAL_STEPS = 12
TORCHVISION_MODELS = ("faster_rcnn", "mask_rcnn", "retinanet", "fcos")
FEATURE_CHANNELS = 64  # a map with so many holds features, and one with fewer holds predictions
SAM = "facebook/sam-vit-base"


class TrialOverError(Exception):
    """Ends a run without the validation that `RunInfo.stop` would bring."""


class StepClock:
    """A callback that notes the process's CPU time after each step."""

    def __init__(self, most_steps: int | None = None) -> None:
        self.most_steps = most_steps
        self.times: list[float] = []

    def on_start(self, run: Any) -> None:
        self.times.append(time.process_time())

    def on_log(self, run: Any, metrics: Any) -> None:
        self.times.append(time.process_time())
        if run.step == self.most_steps:
            raise TrialOverError

    @property
    def seconds(self) -> float:
        return self.times[-1] - self.times[0]

    @property
    def usual_step_seconds(self) -> float:
        return statistics.median(after - before for before, after in pairwise(self.times))


def accuracy(options: argparse.Namespace) -> int:
    import memdet

    def train(steps: int, clock: StepClock, backbone: str = "") -> None:
        overrides: dict[str, Any] = {"train.max_iter": steps, "train.eval_period": 0, "train.log_period": 1}
        overrides |= {"model.anchor_size": options.anchor_size or "auto"}
        overrides |= {"dataloader.train.num_workers": 0}  # so that one process's clock has all the work
        chosen = {"model.backbone": backbone} if backbone else {}
        with tempfile.TemporaryDirectory() as folder:
            result = memdet.train(
                "vitdet_s",
                data=Path(os.environ["MEMDET_TEST_DATA"], "bccd"),
                image_size=options.image_size,
                device="cpu",
                output=folder,
                overrides=overrides | chosen,
                callbacks=[clock],
            )
        scores = result.scores | {f"test {name}": score for name, score in result.test_scores.items()}
        shown = "  ".join(f"{name} {score:.1f}" for name, score in scores.items() if name.endswith(("/AP", "/AP50")))
        print(f"= {backbone or 'vitdet_s'}: {steps} steps in {clock.seconds:.0f} s of CPU  {shown}", flush=True)

    reference = StepClock()
    train(options.steps, reference)
    trial = StepClock(TRIAL_STEPS)
    with suppress(TrialOverError):
        train(options.steps, trial, options.backbone)
    train(round(reference.seconds / trial.usual_step_seconds), StepClock(), options.backbone)
    return 0


def skip_feature_maps() -> None:
    """Let the card compute only what decides a size: boxes, scores and indices. All else would take hours.

    Every kernel is still launched and every tensor allocated. The layers that predict give noise, under which all
    candidates pass the score threshold, as in the worst case.
    """
    import torch
    from simulated_card.values import Values

    compute = Values._compute

    def compute_if_needed(mode: Any, operator: Any, traits: Any, args: Any, kwargs: Any, results: Any) -> None:
        outputs = [tensor for tensor in results if tensor is not None] or args[:1]
        first = outputs[0] if outputs and isinstance(outputs[0], torch.Tensor) else None
        is_wide = first is not None and first.dim() > 1 and first.shape[1] >= FEATURE_CHANNELS
        in_backward = torch._C._current_graph_task_id() != -1
        if in_backward or traits.name.startswith(("_foreach", "_fused")):
            return
        if traits.name in ("convolution", "addmm"):
            if first is not None and not is_wide:
                first.normal_(std=0.1)
        elif first is None or not (is_wide and first.dim() == 4):
            compute(mode, operator, traits, args, kwargs, results)

    Values._compute = compute_if_needed


def plans(options: argparse.Namespace) -> int:
    import allocator
    import simulated_card

    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        os.environ.pop(name, None)  # plans are for the default allocator
    card = simulated_card.install("3060")
    import own_detectors  # noqa: F401  (it registers them, and imports torch, which the card has to precede)

    skip_feature_maps()
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    print(f"Simulated {card.model.name}. Peaks in MiB, planned and by the allocator.")
    print(
        allocator.ROW.format("model", "recomputed", "planned", "allocated", "", "planned", "reserved", "", "").rstrip()
    )
    for name in options.models:
        for checkpointing in options.checkpointing:
            overrides = {"model.resnet": options.resnet, "model.num_classes": 3, "train.image_size": options.image_size}
            overrides |= {"dataloader.train.total_batch_size": options.images, "train.checkpointing": checkpointing}
            allocator.report(name, checkpointing, allocator.peaks(name, overrides, with_values=True))
    for fault in card.faults():
        print(fault)
    return 1 if card.faults() else 0


def sam(options: argparse.Namespace) -> int:
    import torch
    from transformers import SamModel

    from memdet.config import instantiate
    from memdet.config.selection import Selection
    from memdet.execution import Execution
    from memdet.jobs.resolve import resolve

    model = instantiate(resolve(Selection("vitdet_b", weights=SAM)).config.model).eval()
    print(*model.load_pretrained(SAM, classes=[]), sep="\n")
    encoder = SamModel.from_pretrained(SAM).vision_encoder.eval()
    pixels = torch.randn(1, 3, 1024, 1024, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        theirs = encoder(pixels, output_hidden_states=True).hidden_states[-1].permute(0, 3, 1, 2)
        difference = (model.backbone.net(pixels, Execution()) - theirs).abs().max()
    print(f"= The largest difference is {difference:.1e}, in features of up to {theirs.abs().max():.1f}.")
    return 0 if difference <= 1e-4 else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("accuracy")
    command.set_defaults(run=accuracy)
    command.add_argument("--backbone", default="timm/resnet18.a1_in1k")
    command.add_argument("--image-size", type=int, default=192)
    command.add_argument("--anchor-size", type=int, help="by default it follows the data")
    command.add_argument("--steps", type=int, default=150, help="of vitdet_s")

    command = commands.add_parser("plans")
    command.set_defaults(run=plans)
    command.add_argument("--models", nargs="+", choices=TORCHVISION_MODELS, default=TORCHVISION_MODELS)
    command.add_argument("--checkpointing", nargs="+", choices=("none", "full"), default=("none", "full"))
    command.add_argument("--resnet", default="resnet50")
    command.add_argument("--image-size", type=int, default=384)
    command.add_argument("--images", type=int, default=2, help="in a pass")

    commands.add_parser("sam").set_defaults(run=sam)
    options = parser.parse_args()
    return int(options.run(options))


if __name__ == "__main__":
    sys.exit(main())
