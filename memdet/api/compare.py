"""`memdet.compare`: runs side by side."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from memdet.config.selection import PathOrName
from memdet.errors import InputError
from memdet.manifest import Manifest
from memdet.report.comparison import Comparison, RunFiles, compare_runs
from memdet.report.comparison_page import render_comparison

PAGE_FILE = "comparison.html"

logger = logging.getLogger(__name__)


def compare(runs: Iterable[PathOrName], *, output: PathOrName | None = None, overwrite: bool = False) -> Comparison:
    """Do what `memdet compare` does. `runs` are run folders, or what `train` returns. Print the result for the table.

    `output` is an .html file, or a folder to put comparison.html in.
    """
    if isinstance(runs, str | os.PathLike):
        runs = [runs]
    folders = [Path(run).expanduser() for run in runs]
    if len(folders) < 2:
        raise InputError("A comparison needs two runs or more. Give their folders, such as output/a and output/b.")
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder}: there is no such run folder.")

    files = [RunFiles.read(folder) for folder in folders]
    comparison = compare_runs(files)
    for warning in comparison.warnings:
        logger.warning("Warning: %s", warning)
    if output is not None:
        page = _page_path(Path(output).expanduser())
        manifest = Manifest(page.parent, "compare", overwrite)
        manifest.require_free([page])
        page.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(page, render_comparison(comparison, files))
        logger.info("The runs' curves are in %s.", page)
    return comparison


def _page_path(output: Path) -> Path:
    if output.suffix.lower() in (".html", ".htm") and not output.is_dir():
        return output
    if output.is_file():
        raise InputError(f"--output takes a folder or an .html file, and {output} is another kind of file.")
    return output / PAGE_FILE
