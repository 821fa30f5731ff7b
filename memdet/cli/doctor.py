"""`memdet doctor`: prints what this machine has, and with `--measure` writes a report of real steps."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from memdet.errors import InputError
from memdet.manifest import Manifest

if TYPE_CHECKING:
    from memdet.api.doctor import Part

DEFAULT_OUTPUT = "memdet-doctor.txt"
TITLE = "Written by memdet doctor --measure"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--measure",
        action="store_true",
        help="also run the self-checks and a few real steps, and compare their memory and time with the predictions",
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        help=f"where --measure writes its report, as JSON if the name ends in .json (default: {DEFAULT_OUTPUT})",
    )
    parser.add_argument("--overwrite", action="store_true", help="also replace a file that memdet did not write")


def run(arguments: argparse.Namespace) -> int:
    if arguments.output is not None and not arguments.measure:
        raise InputError("--output is for the report of --measure. Give both.")
    path = None
    if arguments.measure:
        path = _claim(Path(arguments.output or DEFAULT_OUTPUT).expanduser().resolve(), arguments.overwrite)
    from memdet.api.doctor import examine

    parts = []
    for part in examine(arguments.measure):
        parts.append(part)
        print(_describe(part), flush=True)
        if path:
            _write(path, parts, "Unfinished.")  # in case the next part takes the process with it
    failed = [part.name for part in parts if part.failure]
    if path:
        verdict = f"Failed: {', '.join(failed)}." if failed else "Every part passed."
        _write(path, parts, verdict)
        print(f"{verdict} The report is in {path}.")
    return 1 if failed else 0


def _claim(path: Path, overwrite: bool) -> Path:
    """Refuse now what could not be written in the end, and any file but an earlier report."""
    try:
        Manifest(path.parent, "doctor", overwrite).require_free([path])
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path, [], "Unfinished.")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Give --output another file.") from error
    return path


def _write(path: Path, parts: list["Part"], verdict: str) -> None:
    if path.suffix.lower() == ".json":
        text = json.dumps({"title": TITLE, "parts": list(map(asdict, parts)), "verdict": verdict}, indent=2)
    else:
        text = "\n".join([f"{TITLE}\n", *map(_describe, parts), verdict])
    Manifest(path.parent, "doctor").write_text(path, f"{text}\n")


def _describe(part: "Part") -> str:
    facts = dict(part.facts)
    if part.failure:
        facts["FAILED"] = part.failure
    lines = [part.name, *(f"  {label:<14}{text}" for label, text in facts.items())]
    return "\n".join(lines) + "\n"
