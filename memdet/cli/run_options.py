"""The arguments that name a trained model, shared by eval, audit, predict and export."""

import argparse
import os
import re

from memdet.cli.selection import add_registration, add_val_data

# One CLASS=T of a list. A name ends only at `=T,`, so it may hold a comma itself.
CLASS_THRESHOLD = re.compile(r"(.+?)=([^=,]+)(?:,|$)")


def add_run(parser: argparse.ArgumentParser, *, device: bool = True) -> None:
    onnx = "an .onnx file, " if device else ""
    parser.add_argument(
        "run", metavar="RUN", help=f"a run folder, a weights file in one, {onnx}or a preset for COCO weights"
    )
    parser.add_argument(
        "--weights",
        metavar="W",
        help="best (the default), final, or last for the last checkpoint. For a preset, a local copy of its weights",
    )
    add_registration(parser)
    if device:
        parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")


def add_prediction_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch-size", metavar="N", type=_count, help="images in a pass (default: 1 on a CPU, 2 to 16 on a GPU)"
    )
    parser.add_argument(
        "--tile-size", metavar="N", type=int, help="show windows of N pixels (default: the run's; 0 for whole images)"
    )
    parser.add_argument("--overwrite", action="store_true", help="also replace files that memdet did not write")


def add_labelled_data(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that say which labelled images to use, and how to read them."""
    parser.add_argument(
        "--data",
        metavar="DATA",
        action="append",
        help="a dataset's path or name. Repeat it to join several (default: the data that the run was trained on)",
    )
    add_val_data(parser)
    parser.add_argument(
        "overrides",
        metavar="KEY=VALUE",
        nargs="*",
        help="change how the model predicts or how labels are read, as in model.nms_threshold=0.3",
    )


def add_threshold_options(parser: argparse.ArgumentParser) -> None:
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument(
        "--threshold",
        metavar="T",
        type=_thresholds,
        help="the least score to keep, from 0 to 1, or one for each class as cat=0.3,dog=0.6 "
        "(default: the one with the best F1 in validation)",
    )
    ways.add_argument(
        "--recall",
        metavar="R",
        type=_share,
        help="take the threshold that finds this share of the objects in validation",
    )
    ways.add_argument(
        "--precision",
        metavar="P",
        type=_share,
        help="take the threshold at which this share of the detections is right in validation",
    )


def is_override(word: str) -> bool:
    """A file may be called `x=1.jpg`, and a folder `split=val`."""
    return bool(re.match(r"[A-Za-z_][\w.\[\]]*=[^/\\*]*$", word)) and not os.path.exists(word)


def _thresholds(text: str) -> float | dict[str | None, float]:
    """Read `0.4`, or `cat=0.3,dog=0.6`, or `0.4,cat=0.3`, in which the first is for all other classes."""
    if "=" not in text:
        return _share(text)
    thresholds: dict[str | None, float] = {}
    rest = text.strip()
    first, _, after_first = rest.partition(",")
    if re.fullmatch(r"[\d.]+", first):
        thresholds[None] = _share(first)
        rest = after_first
    while rest:
        match = CLASS_THRESHOLD.match(rest)
        if match is None:
            raise argparse.ArgumentTypeError(f"'{rest}' is not of the form CLASS=T, as in cat=0.3,dog=0.6")
        name = match[1].strip()
        if name in thresholds:
            raise argparse.ArgumentTypeError(f"the class '{name}' is given twice")
        thresholds[name] = _share(match[2])
        rest = rest[match.end() :]
    return thresholds


def _share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number between 0 and 1, such as 0.9")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of at least 1")
    return int(text)
