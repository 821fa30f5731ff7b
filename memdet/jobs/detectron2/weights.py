"""Weights in and out of a detectron2 model, through its own checkpointer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from torch import nn

from memdet.errors import MemdetError, WeightsError
from memdet.files import cause_of, replacing
from memdet.models.pretrained.checkpoint_files import read_checkpoint, read_tensors
from memdet.models.pretrained.classes import match_classes, take_rows
from memdet.models.pretrained.sources import Pretrained, UnreachableError, is_url, locate
from memdet.models.vitdet.weights import class_layers
from memdet.runs.weights import run_of, weights_file

MATCH_NAMES = "?matching_heuristics=True"
DOWNLOAD_ADVICE = "Download it and give the file with --weights, or start from --weights none."


class _Checkpointer(DetectionCheckpointer):
    """detectron2's checkpointer, but it reads files without running code in them, and keeps what did not fit."""

    incompatible: Any = None
    matches_names = False
    known: list[str] | None = None  # the classes of the weights
    classes: Sequence[str] = ()  # those of the data, to which the class layers are fitted
    notes: Sequence[str] = ()

    def _load_file(self, filename: str) -> Any:
        path = Path(filename)
        if path.suffix == ".safetensors":
            return {"model": read_tensors(path)}
        content = read_checkpoint(path)
        if path.suffix == ".pyth":  # pycls
            state = {name: value for name, value in content["model_state"].items() if "num_batches" not in name}
            return {"model": state, "__author__": "pycls", "matching_heuristics": True}
        if path.suffix == ".pkl" and not {"model", "__author__"} <= set(content):  # Caffe2
            state = {name: blob for name, blob in content.get("blobs", content).items() if "_momentum" not in name}
            return {"model": state, "__author__": "Caffe2", "matching_heuristics": True}
        if "model" not in content:
            content = {"model": content}
        if self.matches_names:
            return {**content, "matching_heuristics": True}
        return content

    def _load_model(self, checkpoint: Any) -> Any:
        self.notes = _keep_known_classes(checkpoint["model"], self.model, self.known, self.classes)
        return super()._load_model(checkpoint)

    def _log_incompatible_keys(self, incompatible: Any) -> None:
        self.incompatible = incompatible


def load_weights(model: nn.Module, source: str, fine_tuning: bool, classes: Sequence[str] = ()) -> list[str]:
    """Load what detectron2 loads, or a run, and return notes. Only fine-tuning may leave parameters as they are."""
    located = _locate(source)
    checkpointer = _Checkpointer(model)
    checkpointer.matches_names = source.endswith(MATCH_NAMES)
    if fine_tuning:
        checkpointer.classes = classes
        run = run_of(source)
        if run:
            checkpointer.known = run.classes
    try:
        checkpointer.load(located, checkpointables=[])
    except (MemdetError, MemoryError):
        raise
    except Exception as error:  # a download or a damaged pickle can raise nearly anything
        advice = f"\n{DOWNLOAD_ADVICE}" if "://" in source else ""
        raise WeightsError(f"detectron2 cannot load {source}: {_first_line(error)}{advice}") from error

    gaps = _describe_gaps(model, checkpointer.incompatible, source)
    if gaps and not fine_tuning:
        raise WeightsError(f"{source} was not made for this model: {gaps}.")
    notes = []
    if gaps:
        notes.append(f"{source}: {gaps}. These start from random values.")
    notes += checkpointer.notes
    unused = checkpointer.incompatible.unexpected_keys
    if unused:
        notes.append(f"{len(unused)} tensors of {source} are not used, such as '{unused[0]}'.")
    return notes


def _describe_gaps(model: nn.Module, incompatible: Any, source: str) -> str:
    """Say which parameters the file did not fill; nothing if it filled all. Refuse a file that filled none."""
    parameters = [name for name, _ in model.named_parameters()]
    reshaped = [name for name, *_ in incompatible.incorrect_shapes]
    absent = [name for name in incompatible.missing_keys if name in parameters and name not in reshaped]
    if set(parameters) <= {*absent, *reshaped}:
        raise WeightsError(f"{source} holds none of this model's tensors, such as '{parameters[0]}'.")
    gaps = []
    if absent:
        gaps.append(f"{len(absent)} tensors are not in it, such as '{absent[0]}'")
    if reshaped:
        gaps.append(f"{len(reshaped)} tensors have another shape there, such as '{reshaped[0]}'")
    return "; ".join(gaps)


def _keep_known_classes(
    state: dict[str, Any], model: nn.Module, known: list[str] | None, classes: Sequence[str]
) -> list[str]:
    """Fit an R-CNN's class layers in `state` to `classes`, where detectron2 would reset or misplace them."""
    own = model.state_dict()
    heads = [name for name in state if name.startswith("roi_heads.") and name in own]
    biases = [name for name in heads if name.endswith("cls_score.bias")]
    if not biases or len(own[biases[0]]) != len(classes) + 1:
        return []
    match = match_classes(Pretrained("", {}, known), len(state[biases[0]]) - 1, classes, may_reset=True)
    if not match.keeps_any or match.rows == list(range(match.known_count)):
        return []
    for layer, (rows, their_count) in class_layers(match).items():
        for name in heads:
            if layer in name and len(state[name]) == their_count:
                state[name] = take_rows(torch.as_tensor(state[name]), own[name], rows)
    return [match.note]


def save_checkpoint(model: nn.Module, path: Path) -> None:
    """Write the weights in the form that `DetectionCheckpointer` loads."""
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            torch.save({"model": {name: tensor.cpu() for name, tensor in model.state_dict().items()}}, file)
    except (OSError, RuntimeError) as error:
        raise MemdetError(f"{path} could not be written: {cause_of(error)}.") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _locate(source: str) -> str:
    """Return what to give the checkpointer: a local file with any `?query`, or an address that detectron2 knows."""
    if is_url(source):  # detectron2's own download keeps whatever the server sends
        url = source.removesuffix(MATCH_NAMES)
        try:
            return str(locate(url))
        except UnreachableError as error:
            raise WeightsError(f"{error}\n{DOWNLOAD_ADVICE}") from error
    if "://" in source:
        return source
    name, mark, query = source.partition("?")
    path = Path(weights_file(name)).expanduser()
    for file in (path, path / "model_final.pth"):
        if file.is_file():
            return f"{file}{mark}{query}"
    raise WeightsError(
        f"There are no weights at {source}. A detectron2 config takes a file, a run's folder, a URL, "
        "a detectron2:// address or none; `coco`, `backbone` and Hub ids are for memdet's presets."
    )
