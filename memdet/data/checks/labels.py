"""The checks that `memdet check` and training share, beyond what reading the labels finds."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from memdet.data.annotations.records import Dataset, Records
from memdet.data.checks.scan import Survey, survey_images
from memdet.data.problems import LABEL_ERRORS, Problem

STRAY_MARKS = ".,;:!?'\"`‘’“”。、/\\"  # that slip in at either end of a typed name
LATIN_TWINS = str.maketrans("аеорсухіοα", "aeopcyxioa")  # Cyrillic and Greek letters, as another keyboard types them


def check_dataset(dataset: Dataset, survey: Survey | None = None) -> list[Problem]:
    """Return every problem of a dataset. Every image is decoded, unless they have been surveyed already."""
    problems = [*dataset.problems, *_check_crowd(dataset, dataset.options.crowd), *_check_classes(dataset)]
    for records in dataset.splits.values():
        problems += _repeated_objects(records, dataset.classes)
    problems += (survey or survey_images(dataset)).problems
    if not any(problem.kind in LABEL_ERRORS or problem.kind == "mostly-crowd" for problem in problems):
        problems += check_trainable(dataset.source, dataset.splits)
    return list(dict.fromkeys(problems))


def check_trainable(source: str, splits: dict[str, Records]) -> list[Problem]:
    if not splits.get("train"):
        others = [name for name, records in splits.items() if records]
        hint = f", only {' and '.join(others)}. To train on one of these, name its own folder or file" if others else ""
        return [Problem("nothing-to-learn", source, f"there are no training images{hint}.")]
    if not splits["train"].trainable.any():
        return [Problem("nothing-to-learn", source, "the training images have no objects.")]
    return []


def _check_crowd(dataset: Dataset, crowd: str) -> Iterator[Problem]:
    for split, records in dataset.splits.items():
        marked, total = int((records.crowd & ~records.ignored).sum()), len(records.crowd)
        if ignored := int(records.ignored.sum()):
            yield Problem("crowd", dataset.source, f"{ignored:,} of {total:,} objects in {split} are marked to ignore.")
        if not marked:
            continue
        message = (
            f"{marked:,} of {total:,} objects in {split} have iscrowd=1. If they are ordinary objects, as CVAT "
            "exports its masks, set dataloader.dataset.crowd=objects (memdet check: --crowd objects)."
        )
        if crowd == "auto" and marked > total / 2:
            yield Problem("mostly-crowd", dataset.source, f"{message} If they are crowds, set it to ignore.")
        else:
            yield Problem("crowd", dataset.source, message)


def _check_classes(dataset: Dataset) -> Iterator[Problem]:
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[_bare(name)].append(name)
    for names in spellings.values():
        if len(names) > 1:
            first, *others = sorted(names, key=lambda name: (name != _bare(name), len(name)))
            merged = ", ".join(
                f"{json.dumps(name, ensure_ascii=False)}: {json.dumps(first, ensure_ascii=False)}" for name in others
            )
            advice = f"To merge them, set dataloader.dataset.classes='{{{merged}}}'."
            finding = f"{' and '.join(map(repr, names))} are separate classes."
            yield Problem("similar-classes", dataset.source, f"{finding} {advice}")
    train = dataset.splits.get("train")
    if train and train.trainable.any():
        counts = np.bincount(train.class_ids[train.trainable], minlength=len(dataset.classes))
        for class_id in np.flatnonzero(counts == 0):
            yield Problem("untrained-class", dataset.source, f"{dataset.classes[class_id]!r} cannot be learned.")


def _bare(name: str) -> str:
    """Return a name without what tells `Car`, `car.` and `ｃａｒ` apart. Signs as in `C++` or `<5mm` have a meaning."""
    letters = unicodedata.normalize("NFKD", name).casefold().translate(LATIN_TWINS)
    visible = "".join(letter for letter in letters if unicodedata.category(letter) != "Cf")
    return re.sub(r"[\s_\u0300-\u036f\u2010-\u2015-]", "", visible).strip(STRAY_MARKS) or name


def _repeated_objects(records: Records, classes: list[str]) -> Iterator[Problem]:
    rows = np.column_stack([records.owners, records.class_ids, records.boxes])[records.has_area]
    _, firsts, counts = np.unique(rows.view(f"V{6 * rows.itemsize}"), return_index=True, return_counts=True)
    for (image, class_id, *box), count in zip(rows[firsts[counts > 1]], counts[counts > 1], strict=True):
        corners = ", ".join(f"{value:.6g}" for value in box)
        message = f"{classes[int(class_id)]!r} at {corners} is there {count} times."
        yield Problem("repeated-object", records.file_name(int(image)), message)
