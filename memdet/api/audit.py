"""`memdet.audit`: the labels that a trained model suggests are wrong."""

import logging
from collections.abc import Sequence
from pathlib import Path

from memdet.api.trained import open_detector, watching
from memdet.config.selection import PathOrName
from memdet.errors import DataError
from memdet.evaluation.audit import Finding, SplitTrust, audit_splits
from memdet.evaluation.evaluate import Predicted, predict_labelled
from memdet.evaluation.labelled import all_images
from memdet.evaluation.scoring import Record
from memdet.inference.detector import Detector
from memdet.inference.opening import Overrides
from memdet.report.audit import MOST_CROPS, AuditFolder

logger = logging.getLogger(__name__)


class Audit(list[Finding]):
    """The likely mistakes, the likeliest first, with more about the audit as attributes."""

    splits: list[SplitTrust]  # how far to trust the findings in each
    skipped: list[str]  # why each image that was left out could not be predicted
    table: Path | None = None  # the CSV file
    page: Path | None = None


def audit(
    run: PathOrName | Detector,
    data: PathOrName | Sequence[PathOrName] | None = None,
    *,
    val_data: PathOrName | Sequence[PathOrName] | None = None,
    weights: str | None = None,
    device: str = "auto",
    overrides: Overrides = (),
    tile_size: int | None = None,
    batch_size: int | None = None,
    register: PathOrName | None = None,
    output: PathOrName | None = None,
    overwrite: bool = False,
) -> Audit:
    """Do what `memdet audit` does: rank the likely mistakes in every split of the run's own data, or of `data`.

    With `output`, also write a table and a page of them there. No label is changed.
    """
    detector, dataset_keys = open_detector(
        run,
        val_data=val_data,
        weights=weights,
        device=device,
        overrides=overrides,
        tile_size=tile_size,
        register=register,
    )
    parts = all_images(detector, data, **dataset_keys)
    source = parts[0].source
    folder = None
    if output:
        folder = AuditFolder(Path(output).expanduser(), overwrite)

    image_count = sum(map(len, parts))
    logger.info("Comparing %s with the labels of %d images of %s.", detector.describe(), image_count, source)
    skipped: list[str] = []
    predicted = []
    with watching("predicting", image_count, skipped) as on_image:
        for part in parts:
            predicted.append(predict_labelled(detector, part, batch_size, on_image, masks=False))
    predicted = [each for each in predicted if each.predictions]
    if not predicted:
        raise DataError(f"None of the images of {source} could be predicted.")

    findings, splits = audit_splits(predicted, detector.classes)
    result = Audit(findings)
    result.splits = splits
    result.skipped = skipped
    if folder:
        folder.write(findings, splits, _records_of(findings[:MOST_CROPS], predicted), detector.describe())
        result.table = folder.table
        result.page = folder.page
    return result


def _records_of(findings: Sequence[Finding], predicted: Sequence[Predicted]) -> dict[tuple[str, str], Record]:
    """Return the labelled images in which these findings lie, by split and file."""
    wanted = {(finding.split, finding.file) for finding in findings}
    records = {}
    for part in predicted:
        for index, file in enumerate(part.labelled.records.file_names):
            if (part.labelled.split, file) in wanted:
                records[part.labelled.split, file] = part.labelled[index]
    return records
