"""`memdet export`"""

import argparse
from pathlib import Path

from memdet.cli.run_options import add_run

FORMATS = ("onnx", "transformers", "detectron2")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser, device=False)
    add = parser.add_argument
    add("--format", choices=FORMATS, required=True, help="onnx, or the other library that has the model")
    add("--output", metavar="PATH", type=Path, required=True, help="a file for onnx, else a folder")
    add("--image", metavar="FILE", type=Path, help="check the export on this image (default: a validation image)")
    add("--fixed-shape", action="store_true", help="onnx: take only that image's shape, for runtimes that need one")
    add("--dynamic-batch", action="store_true", help="onnx: take any number of images at once")
    add("--fp16", action="store_true", help="onnx: half the size, with matrix products in half precision")
    add("--int8", action="store_true", help="onnx: use 8-bit integers, for speed on a CPU, and print what that costs")
    add("--data", metavar="PATH", help="with --int8: the labelled images to calibrate on (default: the run's own)")
    add("--overwrite", action="store_true", help="also replace files that memdet did not write")


def run(arguments: argparse.Namespace) -> int:
    from memdet.api.export import export

    exported = export(**vars(arguments))
    for note in exported.notes:
        print(note)
    for file in exported.files:
        print(f"Wrote {file}")
    return 0
