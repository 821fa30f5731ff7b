"""`memdet audit`: rank the labels that are likely to be wrong."""

import argparse
import json
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from memdet.cli.run_options import add_labelled_data, add_prediction_options, add_run
from memdet.errors import InputError

if TYPE_CHECKING:
    from memdet.api.audit import Audit
    from memdet.evaluation.audit import Finding

DEFAULT_FOLDER = "audit"  # in the run's
FINDINGS_SHOWN = 5
LIKELY_SCORE = 0.5
LINE_WIDTH = 110


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_labelled_data(parser)
    parser.add_argument(
        "--output",
        metavar="DIR",
        type=Path,
        help=f"write a table and a page of the mistakes here (default: RUN/{DEFAULT_FOLDER}, except with --json)",
    )
    parser.add_argument("--json", action="store_true", help="print every likely mistake as JSON, the likeliest first")
    add_prediction_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from memdet.api.audit import audit
    from memdet.runs.layout import CONFIG_FILE

    run_folder = Path(arguments.run).expanduser()
    if arguments.output is None and not arguments.json and (run_folder / CONFIG_FILE).is_file():
        arguments.output = run_folder / DEFAULT_FOLDER
    result = audit(**{name: value for name, value in vars(arguments).items() if name != "json"})

    if arguments.json:
        print(json.dumps([finding.to_json() for finding in result], indent=2))
        print(*_trust(result), sep="\n", file=sys.stderr)
    else:
        print(*_likeliest(result), "", *_trust(result), "", sep="\n", flush=True)
    if result.page:
        print(f"Open {result.page} to see them. {result.table} lists them all. No label was changed.", file=sys.stderr)
    elif not arguments.json:
        print("--output DIR writes a page that shows them, and a table of them all.", file=sys.stderr)
    if result.skipped:
        print(f"memdet: the audit leaves out the {len(result.skipped)} skipped images.", file=sys.stderr)
        return InputError.exit_status
    return 0


def _likeliest(result: "Audit") -> Iterator[str]:
    if not result:
        yield "The model suggests no mistake in the labels."
        return
    counts = ", ".join(f"{count:,} {kind}" for kind, count in Counter(each.kind for each in result).most_common())
    yield f"The model disagrees with the labels in {len(result):,} places: {counts}."
    likely_count = sum(finding.score >= LIKELY_SCORE for finding in result)
    yield f"Of these, {likely_count:,} score at least {LIKELY_SCORE}. The likeliest mistakes are:"
    for finding in result[:FINDINGS_SHOWN]:
        yield f"  {finding.score:.2f}  {Path(finding.file).name} ({finding.split}): {_in_words(finding)}"


def _in_words(finding: "Finding") -> str:
    if finding.kind == "wrong-class":
        return f"a label says {finding.label}, and the model says {finding.suggested}"
    if finding.kind == "missing":
        return f"the model finds an unlabelled {finding.suggested}"
    if finding.kind == "spurious":
        return f"the model finds nothing under a label of {finding.label}"
    return f"a box of {finding.label} does not fit its object"


def _trust(result: "Audit") -> Iterator[str]:
    for split in result.splits:
        text = f"{split.split} ({split.images:,} images, {split.findings:,} listed): {split.advice}"
        yield textwrap.fill(text, LINE_WIDTH, subsequent_indent="  ")
