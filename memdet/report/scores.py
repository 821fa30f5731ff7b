"""The report of `memdet eval`: one evaluation, with no run around it."""

from collections.abc import Sequence
from pathlib import Path

from memdet.errors import MemdetError
from memdet.evaluation.evaluate import Predicted
from memdet.files import cause_of
from memdet.inference.thresholds import Thresholds
from memdet.manifest import Manifest
from memdet.report.files import PICTURE_FILE
from memdet.report.history import History
from memdet.report.page import fill_page, headlines_of, write_curves
from memdet.report.pictures import write_comparisons
from memdet.report.sections import evaluation_section
from memdet.runs.layout import REPORT_FILE
from memdet.runs.summary import Summary


def write_scores_report(
    folder: Path,
    classes: Sequence[str],
    summary: Summary,
    predicted: Predicted,
    thresholds: Thresholds,
    facts: Sequence[str],
) -> Path:
    """Write the page, its curves and its pictures, and return the page's path."""
    manifest = Manifest(folder, "eval")
    no_run = History()
    split = predicted.labelled.split

    def picture_path(kind: str, number: int) -> Path:
        return manifest.free_path(PICTURE_FILE.format(kind, number))

    try:
        write_comparisons(
            picture_path, classes, summary, predicted.labelled, predicted.predictions, thresholds, manifest
        )
        evaluation = evaluation_section(picture_path, classes, summary, given=thresholds)
        write_curves(manifest, no_run, evaluation)
        content = {"evaluation": evaluation, "headlines": headlines_of(no_run, evaluation), "facts": facts}
        page = fill_page(name=f"Scores on the {split} images", split=split, **content)
        path = manifest.free_path(REPORT_FILE)
        manifest.write_text(path, page)
    except OSError as error:
        raise MemdetError(f"The report in {folder} could not be written: {cause_of(error)}.") from error
    return path
