"""`memdet train`"""

import argparse

from memdet.cli.selection import add_selection, selection_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--resume", action="store_true", help="go on from the run's last checkpoint")
    parser.add_argument("--eval-only", action="store_true", help="score the weights on the validation images")


def run(arguments: argparse.Namespace) -> int:
    from memdet.engine.training import train

    train(**selection_of(arguments), resume=arguments.resume, eval_only=arguments.eval_only)
    return 0
