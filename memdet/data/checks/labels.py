"""The checks that `memdet check` and training share, beyond what reading the labels finds."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from memdet.data.annotations.records import Dataset, Records
from memdet.data.checks.scan import Survey, survey_images
from memdet.data.problems import LABEL_ERRORS, Problem

STRAY_MARKS = ".,;:!?'\"`‘’“”。、/\\"  # that slip in at either end of a typed name
SPACES_ACCENTS_AND_DASHES = re.compile(r"[\s_\u0300-\u036f\u2010-\u2015-]")
LATIN_TWINS = str.maketrans("аеорсухіοα", "aeopcyxioa")  # Cyrillic and Greek letters, as another keyboard types them


def check_dataset(dataset: Dataset, survey: Survey | None = None) -> list[Problem]:
    """Return every problem of a dataset. Every image is decoded, unless they have been surveyed already."""
    problems = [*dataset.problems, *_check_crowd(dataset), *_similar_classes(dataset), *_untrained_classes(dataset)]
    for records in dataset.splits.values():
        problems += _repeated_objects(records, dataset.classes)
    if survey is None:
        survey = survey_images(dataset)
    problems += survey.problems
    # If labels could not be read, or were taken for crowds, "nothing to train on" would only hide the cause.
    has_a_cause = any(problem.kind in LABEL_ERRORS or problem.kind == "mostly-crowd" for problem in problems)
    if not has_a_cause:
        problems += check_trainable(dataset.source, dataset.splits)
    return list(dict.fromkeys(problems))


def check_trainable(source: str, splits: dict[str, Records]) -> list[Problem]:
    """Return an error if there is no object to train on."""
    if not splits.get("train"):
        message = "there are no training images."
        others = " and ".join(name for name, records in splits.items() if records)
        if others:
            message = (
                f"there are no training images, only {others}. To train on one of these, name its own folder or file."
            )
        return [Problem("nothing-to-learn", source, message)]
    if not splits["train"].trainable.any():
        return [Problem("nothing-to-learn", source, "the training images have no objects.")]
    return []


def _check_crowd(dataset: Dataset) -> Iterator[Problem]:
    for split, records in dataset.splits.items():
        total = len(records.crowd)
        ignored = int(records.ignored.sum())
        if ignored:
            yield Problem("crowd", dataset.source, f"{ignored:,} of {total:,} objects in {split} are marked to ignore.")
        marked = int((records.crowd & ~records.ignored).sum())
        if not marked:
            continue
        message = (
            f"{marked:,} of {total:,} objects in {split} have iscrowd=1. If they are ordinary objects, as CVAT "
            "exports its masks, set dataloader.dataset.crowd=objects (memdet check: --crowd objects)."
        )
        if dataset.options.crowd == "auto" and marked > total / 2:
            yield Problem("mostly-crowd", dataset.source, f"{message} If they are crowds, set it to ignore.")
        else:
            yield Problem("crowd", dataset.source, message)


def _similar_classes(dataset: Dataset) -> Iterator[Problem]:
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[_bare(name)].append(name)
    quoted = partial(json.dumps, ensure_ascii=False)
    for names in spellings.values():
        if len(names) == 1:
            continue
        plainest, *others = sorted(names, key=lambda name: (name != _bare(name), len(name)))
        merges = ", ".join(f"{quoted(name)}: {quoted(plainest)}" for name in others)
        finding = f"{' and '.join(map(repr, names))} are separate classes."
        advice = f"To merge them, set dataloader.dataset.classes='{{{merges}}}'."
        yield Problem("similar-classes", dataset.source, f"{finding} {advice}")


def _untrained_classes(dataset: Dataset) -> Iterator[Problem]:
    train = dataset.splits.get("train")
    if not train or not train.trainable.any():
        return
    counts = np.bincount(train.class_ids[train.trainable], minlength=len(dataset.classes))
    for class_id in np.flatnonzero(counts == 0):
        yield Problem("untrained-class", dataset.source, f"{dataset.classes[class_id]!r} cannot be learned.")


def _bare(name: str) -> str:
    """Return a name without what tells `Car`, `car.` and `ｃａｒ` apart. Signs as in `C++` or `<5mm` have a meaning."""
    letters = unicodedata.normalize("NFKD", name).casefold().translate(LATIN_TWINS)
    visible = "".join(letter for letter in letters if unicodedata.category(letter) != "Cf")
    return SPACES_ACCENTS_AND_DASHES.sub("", visible).strip(STRAY_MARKS) or name


def _repeated_objects(records: Records, classes: list[str]) -> Iterator[Problem]:
    rows = np.column_stack([records.owners, records.class_ids, records.boxes])[records.has_area]  # (objects, 6)
    rows_as_bytes = rows.view(f"V{6 * rows.itemsize}")  # which sort much faster than rows of numbers
    _, firsts, counts = np.unique(rows_as_bytes, return_index=True, return_counts=True)
    is_repeated = counts > 1
    for (image, class_id, *box), count in zip(rows[firsts[is_repeated]], counts[is_repeated], strict=True):
        corners = ", ".join(f"{value:.6g}" for value in box)
        message = f"{classes[int(class_id)]!r} at {corners} is there {count} times."
        yield Problem("repeated-object", records.file_name(int(image)), message)
