"""The flags that choose a model, its data and its recipe, which `train` and `plan` share."""

import argparse
from typing import Any

# The arguments of `memdet.train` and `memdet.plan` that these flags give.
NAMES = (
    *("preset", "config_file", "recipe", "gpu", "data", "val_data", "register", "weights"),
    *("batch_size", "micro_batch", "epochs", "hours", "lr", "image_size", "device", "overrides"),
)


def add_selection(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--preset", metavar="NAME", help="the model, such as rfdetr_small; `memdet presets` lists them")
    source.add_argument(
        "--config-file",
        metavar="FILE",
        help="a config of your own or of detectron2's, or a run's config.yaml to repeat",
    )
    parser.add_argument(
        "--recipe", choices=("finetune", "coco"), help="fine-tune (the default), or follow the published COCO recipe"
    )
    parser.add_argument(
        "--gpu", metavar="G", help="the card to fit: its name, its size in GB, or auto for this machine's (the default)"
    )
    add_data(parser)
    add_val_data(parser)
    add_registration(parser)
    parser.add_argument(
        "--weights", metavar="W", help="the weights to start from: coco, backbone, none, a Hub id, a path or a run"
    )
    parser.add_argument("--epochs", metavar="N", type=_number_or_word, help="how often to go over the training images")
    parser.add_argument(
        "--hours", metavar="H", type=float, help="choose the steps so that the run takes about this long"
    )
    parser.add_argument("--lr", metavar="LR", type=float, help="the learning rate at its peak")
    parser.add_argument("--image-size", metavar="N", type=int, help="the long side of the model's input, in pixels")
    parser.add_argument("--device", metavar="D", help="where to train: auto (the default), cpu, cuda or cuda:N")
    parser.add_argument(
        "--batch-size", metavar="N", type=int, help="the images in one optimizer step; this changes what is learned"
    )
    parser.add_argument(
        "--micro-batch",
        metavar="N",
        type=_number_or_word,
        help="the images that go through the model together; this changes only memory and speed",
    )
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="set any key of the config")


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        metavar="DATA",
        action="append",
        help="a dataset's folder, label file, zip or name; repeat it to join several",
    )


def add_val_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--val-data",
        metavar="DATA",
        action="append",
        help="the validation images, if they lie apart from the rest; repeat it to join several",
    )


def add_registration(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--register", metavar="FILE", help="a .py file that registers datasets or models; it is run first"
    )


def know_registered_names(arguments: argparse.Namespace) -> None:
    """For the commands that take a dataset's name but no config."""
    from memdet.config.files import run_registration
    from memdet.jobs.detectron2.catalog import know_catalog_names

    know_catalog_names()
    if arguments.register is not None:
        run_registration(arguments.register)


def selection_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags as keyword arguments of `memdet.train` and `memdet.plan`."""
    return {name: getattr(arguments, name) for name in NAMES}


def _number_or_word(text: str) -> float | str:
    """A word is passed on, for the config's own check to accept, as it does `auto`, or to refuse."""
    if text.isdecimal():
        return int(text)
    try:
        return float(text)
    except ValueError:
        return text
