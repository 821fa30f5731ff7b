"""`memdet convert`: write a dataset in another format."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from memdet.cli.dataset_options import add_dataset_options, dataset_keys, dataset_sources
from memdet.cli.selection import know_registered_names
from memdet.data.options import WRITTEN_FORMATS

READING_FLAGS = ("format", "classes", "class_list", "splits", "crowd", "corners", "encoding", "orientation")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", required=True, choices=WRITTEN_FORMATS, help="the format to write")
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="the folder for the new dataset")
    parser.add_argument("--overwrite", action="store_true", help="replace the labels and images that are there already")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    add_dataset_options(parser, READING_FLAGS)


def run(arguments: argparse.Namespace) -> int:
    from memdet.api.convert import convert

    sources = dataset_sources(arguments, "convert")
    know_registered_names(arguments)
    keys = dataset_keys(arguments, "convert")
    conversion = convert(sources, arguments.to, arguments.output, overwrite=arguments.overwrite, **keys)
    if arguments.json:
        print(json.dumps(asdict(conversion), indent=2, default=str))
        return 0

    for note in conversion.notes:
        print(note)
    splits = ", ".join(f"{count:,} {split}" for split, count in conversion.images.items())
    image_count = sum(conversion.images.values())
    print(f"Converted {image_count:,} images ({splits}) with {conversion.objects:,} objects to {conversion.output}.")
    for loss in conversion.losses:
        print(f"  {loss.message}")
    if not conversion.losses:
        print("The format holds everything that was read.")
    return 0
