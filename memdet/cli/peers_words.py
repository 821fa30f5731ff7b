"""What to write in place of Ultralytics' words. A word's meaning depends on the command, as `conf` shows."""

import argparse
import os
import re
from collections.abc import Sequence

from memdet.errors import InputError

COMMANDS = {
    "val": "`memdet eval RUN`",
    "detect": "`memdet train`, `eval` or `predict`, with no task before it",
    "segment": "`memdet train`, `eval` or `predict`, with no task before it",
    "checks": "`memdet doctor`",
}
# Each entry is their words, then ours. `{}` stands for the value that was given.
OF_A_RUN = {
    "model": "the run's folder as the first argument",
    "weights": "--weights {}",
    "project name save_dir output": "--output DIR",
    "exist_ok": "--overwrite",
    "imgsz img img_size": "no size: a model keeps the one that it was trained at (train --image-size)",
}
OF_INFERENCE = OF_A_RUN | {
    "iou iou_thres": "model.nms_threshold={} for ViTDet; the other families need no NMS",
    "max_det": "model.max_detections={}",
    "batch batch_size": "--batch-size {}",
    "device": "--device cpu, --device cuda or --device cuda:N",
    "half": "no precision: on a card, a model runs as it was trained",
    "save save_json plots": "--output DIR",
}
OF_TRAINING = {
    "model": "--preset NAME, and --weights for the weights to start from; `memdet presets` lists the models",
    "device": "--device cpu, --device cuda or --device cuda:N",
}
WORDS = {
    "predict": OF_INFERENCE
    | {
        "conf conf_thres confidence threshold": "--threshold {}",
        "source": "the images, videos or folders as arguments after the run",
        "classes": "--classes A,B",
        "save_txt": "--labels DIR",
        "save_conf": "--output DIR, whose files have the scores",
        "show": "--output DIR, and open the drawings there",
    },
    "eval": OF_INFERENCE
    | {
        "conf conf_thres confidence": "--threshold {}, which sets precision and recall. AP takes in all scores",
        "data": "--data {}",
        "split": "--split {}",
        "classes": "dataloader.dataset.classes=A,B",
        "save_txt": "`memdet predict --labels DIR`",
    },
    "export": OF_A_RUN
    | {
        "format": "--format onnx, transformers or detectron2. TensorRT and OpenVINO read the ONNX file",
        "half": "--fp16",
        "dynamic batch": "--dynamic-batch for any number of images, or --fixed-shape for one shape of image",
        "conf conf_thres": "no threshold: an export gives all scores. `memdet predict` has --threshold",
        "nms simplify opset device": "nothing in its place: the graph is whole, simplified and of opset 18",
    },
    "train": OF_TRAINING
    | {
        "name": "--output DIR",
        "resume exist_ok": "--resume, with --output DIR for the run's folder",
        "conf conf_thres": "no threshold: training finds the best one, and `memdet predict` has --threshold",
    },
    "plan": OF_TRAINING,
    "check": {"data": "the dataset as an argument", "classes": "--classes {}"},
}
# As `conf=0.25` these are overrides, which have hints of their own. Here they are for `--imgsz 640`.
TRAINING_FLAGS = {
    "imgsz img img_size": "--image-size {}",
    "batch": "--batch-size {}",
    "lr0": "--lr {}",
    "workers": "dataloader.train.num_workers={}",
    "patience": "train.early_stopping={}",
    "project": "--output DIR",
}


def refuse_peers_command(parser: argparse.ArgumentParser, first_word: Sequence[str]) -> None:
    if first_word and first_word[0] in COMMANDS:
        message = f"memdet: There is no '{first_word[0]}'. Use {COMMANDS[first_word[0]]}.\n"
        parser.exit(InputError.exit_status, message)


def refuse_peers_words(command: str, parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """This comes before parsing, which would first complain that `export format=onnx` lacks --format."""
    own_flags = re.findall(r"--[\w-]+", parser.format_usage())
    has_own_config = any(word.startswith("--config-file") for word in words)  # which may have a key of any name
    for previous, word, following in zip(["", *words], words, [*words[1:], ""], strict=False):
        key, equals, value = word.partition("=")
        is_value_of_a_flag = previous in own_flags and _takes_a_value(parser, previous)
        if key in own_flags or is_value_of_a_flag or os.path.exists(word):
            continue
        is_flag = key.startswith("--")
        if not is_flag and (not equals or has_own_config):
            continue

        instead = _our_words(command, key, is_flag)
        if instead:
            given = value if equals else following
            raise InputError(f"`memdet {command}` has no '{key}'. Give {instead.format(given or 'VALUE')}.")


def _takes_a_value(parser: argparse.ArgumentParser, flag: str) -> bool:
    is_switch = parser.get_default(flag.removeprefix("--").replace("-", "_")) is False
    return not is_switch


def _our_words(command: str, key: str, is_flag: bool) -> str | None:
    known = WORDS.get(command, {})
    if is_flag and command in ("train", "plan"):
        known = known | TRAINING_FLAGS
    name = key.removeprefix("--").replace("-", "_").lower()
    for theirs, ours in known.items():
        if name in theirs.split():
            return ours
    return None
