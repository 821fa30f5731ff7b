"""Files that a user may receive, the commands that read them, and a way to plant a value in each of their fields."""

import ast
import json
import lzma
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tiny
import torch
import yaml
from safetensors.torch import save_file
from saved_runs import CLASSES, photo

from memdet.models.exporting import exporter_for

RELEASED = Path(__file__).with_name("released")
NEW_RUN = "--data scenes --batch-size 1 --output out train.max_iter=1 train.device=cpu"
TRAIN, SCORE = f"train --weights given {NEW_RUN}", f"train --eval-only --weights given {NEW_RUN}"
PLAN = "plan --weights given --device cpu"
PREDICT, EVAL = "predict given photo.png", "eval given --data scenes"
RESUME = "train --resume --output given train.max_iter=3"
EXPORT = "export given --format transformers --output out"
READ_A_RUN = (RESUME, f"{RESUME} --eval-only", PREDICT, EVAL, EXPORT)
READ_WEIGHTS = (TRAIN, SCORE, PLAN, PREDICT)


@dataclass(frozen=True)
class Received:
    make: Callable  # fills the folder `given`
    file: str  # within it
    commands: tuple[str, ...]


def a_run(name, folder):
    shutil.copytree(RELEASED / name, folder)


def an_export(kind, folder):
    model = tiny.model(kind, **({"masks": False} if kind == "small" else {}))
    folder.mkdir()
    exporter_for(model).write_library_config(folder, CLASSES)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    if kind == "small":
        torch.save({"model": tensors}, folder / "model.pth")
    else:
        save_file(tensors, folder / "model.safetensors")


def a_package_checkpoint(folder):
    tensors = tiny.model("rfdetr", width=64, heads=1, num_classes=4).state_dict()
    shape = dict(resolution=96, num_windows=2, out_feature_indexes=[1, 3], sa_nheads=2, ca_nheads=2, num_select=9)
    folder.mkdir()
    content = {"model": tensors, "args": {"class_names": CLASSES, "lr": 1e-4}, "model_config": shape}
    torch.save(content, folder / "checkpoint_best_total.pth")


def an_onnx_file(folder):
    import onnx

    graph = onnx.load_from_string(lzma.decompress((RELEASED / "exports" / "yolos.onnx.xz").read_bytes()))
    later = {
        "pixels": {"levels": "auto", "bands": "auto"},
        "tiles": {"size": 64, "image_side": 128, "longest_object": 30},
        "scoring": {"arguments": {"max_detections": 9}, "dataset": {"splits": "auto"}, "fingerprint": "0"},
    }
    for key, value in later.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    folder.mkdir()
    onnx.save(graph, folder / "model.onnx")


def a_dataset(folder):
    for split in ("train", "val"):
        photo(folder / "images" / split / "a.png", 64, 64, seed=len(split))
        (folder / "labels" / split).mkdir(parents=True)
        (folder / "labels" / split / "a.txt").write_text("0 0.5 0.5 0.4 0.4\n", encoding="utf-8")
    described = {"train": "images/train", "val": "images/val", "nc": 1, "names": ["disc"]}
    (folder / "data.yaml").write_text(yaml.safe_dump(described), encoding="utf-8")


TINY_YOLOS = " ".join(f"model.{name}={value}".replace(" ", "") for name, value in tiny.YOLOS.items())
FROM_NOTHING = f"--preset yolos_tiny --weights none --image-size 64 {TINY_YOLOS}"
WITH_PRESET = f"{RESUME} --preset yolos_tiny --data scenes --weights given --batch-size 3"
FILES = {
    "run": Received(partial(a_run, "yolos"), "config.yaml", (*READ_A_RUN, TRAIN, SCORE, PLAN, WITH_PRESET)),
    "tiled run": Received(partial(a_run, "vitdet_tiled"), "config.yaml", (RESUME, TRAIN, PREDICT)),
    "checkpoint": Received(partial(a_run, "yolos"), "checkpoint_0000002.pt", READ_A_RUN[:2]),
    "progress": Received(partial(a_run, "yolos"), "progress.json", READ_A_RUN[:2]),
    "evaluation": Received(partial(a_run, "yolos"), "evaluation.json", READ_A_RUN),
    "yolos": Received(partial(an_export, "yolos"), "config.json", READ_WEIGHTS),
    "detr": Received(partial(an_export, "detr"), "config.json", READ_WEIGHTS),
    "rfdetr": Received(partial(an_export, "rfdetr"), "config.json", READ_WEIGHTS),
    "preprocessor": Received(partial(an_export, "yolos"), "preprocessor_config.json", READ_WEIGHTS),
    "detectron2": Received(partial(an_export, "small"), "config.py", READ_WEIGHTS),
    "package": Received(a_package_checkpoint, "checkpoint_best_total.pth", READ_WEIGHTS),
    "onnx": Received(
        an_onnx_file, "model.onnx", tuple(c.replace("given", "given/model.onnx") for c in (PREDICT, EVAL))
    ),
    "dataset": Received(
        a_dataset, "data.yaml", ("check given", f"train {FROM_NOTHING} {NEW_RUN.replace('scenes', 'given')}")
    ),
}


def fields_of(path):
    """Return the way to each value in the file, groups included. Of a list, the first item stands for all."""

    def walk(node, way):
        children = list(node) if isinstance(node, dict) else [0] if isinstance(node, list) and node else []
        for child in children:
            if not _holds_tensors(node[child]):
                yield (*way, child)
                yield from walk(node[child], (*way, child))

    return list(walk(_opened(path)[0], ()))


def plant(path, field, value, as_key=False):
    """Put `value` in the field. With `as_key`, put it beside the field, as a key."""
    content, save = _opened(path)
    group = content
    for name in field[:-1]:
        group = group[name]
    if as_key and isinstance(group, dict):
        group[value] = group[field[-1]]
    else:
        group[field[-1]] = value
    save(content)


def _opened(path):
    """Return the file's values, and a function that writes them back."""
    if path.suffix in (".pt", ".pth"):
        return torch.load(path, weights_only=True), lambda content: torch.save(content, path)
    if path.suffix == ".onnx":
        return _opened_onnx(path)
    if path.suffix == ".py":
        return _opened_python(path)
    load, dump = (yaml.safe_load, yaml.safe_dump) if path.suffix == ".yaml" else (json.loads, json.dumps)
    return load(path.read_bytes()), lambda content: path.write_text(dump(content), encoding="utf-8")


def _opened_onnx(path):
    import onnx

    graph = onnx.load(path)

    def save(content):
        onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in content.items()})
        onnx.save(graph, path)

    values = {entry.key: entry.value for entry in graph.metadata_props}
    return {key: json.loads(text) for key, text in values.items() if text[:1] in '[{"0'}, save


def _opened_python(path):
    text = path.read_text(encoding="utf-8")
    call = next(line.value for line in ast.parse(text).body if isinstance(line, ast.Assign))

    def save(content):
        keywords = ", ".join(f"{name}={value!r}" for name, value in content.items() if name.isidentifier())
        path.write_text(text.replace(ast.get_source_segment(text, call), f"SimpleNamespace({keywords})"), "utf-8")

    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}, save


def _holds_tensors(node):
    return isinstance(node, torch.Tensor) or (isinstance(node, dict) and any(map(_holds_tensors, node.values())))
