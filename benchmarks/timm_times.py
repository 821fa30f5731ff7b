"""timm's published step times, each with a trace of the network as it was run.

The files are `results/benchmark-*.csv` of github.com/huggingface/pytorch-image-models. They were measured by its
`benchmark.py`, under fp16 autocast, on a random batch that stays on the card.
"""

import csv
import pickle
import re
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from memdet.execution import DeviceProfile
from memdet.memory.estimate import Training
from memdet.memory.operations import Operation
from memdet.memory.trace.blanks import blank
from memdet.memory.trace.skipping import build_weightless

FILE_NAME = re.compile(r"benchmark-(?P<mode>infer|train)-amp-(?P<layout>nchw|nhwc)-pt\d+-cu\d+-(?:rtx)?(?P<card>\d{4})")
# Networks that are built alike count as one family, so that leaving a family out leaves no twin behind.
SAME_FAMILY = {"deit": "vit", "beit": "vit"}
FAMILY_NAME = re.compile(r"convnext|resnet|samvit|swin|deit|beit|eva|vit|[a-z]+")
TARGET = DeviceProfile("cuda", (8, 6), "linux", "fp16")


@dataclass(frozen=True)
class Run:
    """How a network was run, apart from the card."""

    image_size: int
    batch_size: int
    channels_last: bool


@dataclass(frozen=True)
class Row:
    """One published measurement."""

    network: str
    training: bool
    run: Run
    card: str
    seconds: float
    million_parameters: float
    file: str

    @property
    def family(self) -> str:
        match = FAMILY_NAME.match(self.network)
        assert match is not None
        return SAME_FAMILY.get(match[0], match[0])


@dataclass(frozen=True)
class Traces:
    """A network's operations in each of its runs, with how often each occurs."""

    million_parameters: float
    operations: dict[Run, Counter[Operation]]


def read_rows(folder: Path) -> list[Row]:
    """Read the rows of eager runs. Those of torch.compile are in files whose names end in `-dynamo`."""
    rows = []
    for path in sorted(folder.glob("*.csv")):
        name = FILE_NAME.fullmatch(path.stem)
        if name is None:
            continue
        mode = name["mode"]
        with path.open(encoding="utf-8", newline="") as file:
            for line in csv.DictReader(file):
                run = Run(int(line[f"{mode}_img_size"]), int(line[f"{mode}_batch_size"]), name["layout"] == "nhwc")
                seconds = float(line[f"{mode}_step_time"]) / 1000
                millions = float(line["param_count"])
                rows.append(
                    Row(line["model"], mode == "train", run, f"RTX {name['card']}", seconds, millions, path.stem)
                )
    return rows


def traced_rows(rows: list[Row], cache: Path) -> dict[Row, Counter[Operation]]:
    """Return each row's operations, leaving out networks that timm has dropped or changed, and second names of one."""
    by_network = defaultdict(list)
    for row in rows:
        by_network[row.network, row.training].append(row)
    traced = {}
    seen = set()
    for (network, training), own_rows in by_network.items():
        traces = _cached_traces(network, training, {row.run for row in own_rows}, cache)
        for row in own_rows:
            if traces is None or abs(traces.million_parameters / row.million_parameters - 1) > 0.01:
                continue
            operations = traces.operations[row.run]
            identity = row.file, frozenset(operations.items())
            if identity not in seen:
                seen.add(identity)
                traced[row] = operations
    return traced


def _cached_traces(network: str, training: bool, runs: set[Run], cache: Path) -> Traces | None:
    path = cache / f"{'train' if training else 'infer'}-{network}.pickle"
    if path.exists():
        traces = pickle.loads(path.read_bytes())
        if traces is None or runs <= traces.operations.keys():
            return traces
    traces = _trace(network, training, runs)
    cache.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(traces))
    return traces


def _trace(network: str, training: bool, runs: set[Run]) -> Traces | None:
    """Trace as `estimate_time` does. Return None if timm no longer has the network."""
    import timm

    timm.layers.set_fused_attn(not training)  # the training rows are from before PyTorch had fused attention
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about old names
            model = build_weightless(partial(timm.create_model, network))
    except RuntimeError:
        return None
    sgd = partial(torch.optim.SGD, lr=1e-4, momentum=0.9, nesterov=True)
    operations = {}
    for run in runs:
        layout = torch.channels_last if run.channels_last else torch.contiguous_format
        for parameter in model.parameters():
            if parameter.dim() == 4:
                stride = torch.empty(parameter.shape, device="meta", memory_format=layout).stride()
                parameter.data = blank(parameter.shape, parameter.dtype, stride)
        shape = run.batch_size, 3, run.image_size, run.image_size
        images = torch.empty(shape, device="meta", memory_format=layout)
        loop = Training(model, images, TARGET, optimizer=sgd, holds_gradients=False)
        if training:
            pass_calls, update_calls = loop.step_calls()
            calls = pass_calls + update_calls
        else:
            calls = loop.forward_calls()
        operations[run] = Counter(call.operation for call in calls)
    return Traces(sum(parameter.numel() for parameter in model.parameters()) / 1e6, operations)
