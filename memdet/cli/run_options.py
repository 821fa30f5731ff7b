"""The arguments that name a trained model, shared by eval, predict and export."""

import argparse


def add_run(parser: argparse.ArgumentParser, *, device: bool = True) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, a weights file in one, or a preset for COCO weights")
    parser.add_argument("--weights", metavar="W", help="best (the default) or final; for a preset, a local copy")
    if device:
        parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
