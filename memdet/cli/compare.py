"""`memdet compare`"""

import argparse
import json
from dataclasses import asdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="the folders of two runs or more")
    parser.add_argument(
        "--output", metavar="PATH", help="also write a page with the runs' curves: an .html file, or a folder for it"
    )
    parser.add_argument("--overwrite", action="store_true", help="also replace a file that memdet did not write")
    parser.add_argument(
        "--register", metavar="FILE", help="taken as by the other commands, but not run: a comparison builds no model"
    )
    parser.add_argument("--json", action="store_true", help="print only JSON: a list with an object for each run")


def run(arguments: argparse.Namespace) -> int:
    from memdet.api.compare import compare

    comparison = compare(arguments.runs, output=arguments.output, overwrite=arguments.overwrite)
    if arguments.json:
        print(json.dumps([asdict(run) for run in comparison.runs], indent=2))
    else:
        print(comparison)
    return 0
