"""The checks that `memdet check` and training share, beyond what reading the labels finds."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from memdet.data.images import ImageError, Size, describe_misfit, fit_of, opened, orientation_of, reduce_for
from memdet.data.problems import LABEL_ERRORS, Problem
from memdet.data.progress import tracked
from memdet.data.records import Dataset, Records

MAX_THREADS = 8
FILES_AT_ONCE = 256  # bounds the pending work, so that Ctrl-C is heard
READ_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class _ImageFacts:
    stored: Size
    orientation: int
    digest: bytes


def check_dataset(
    dataset: Dataset, *, crowd: str = "auto", verify_images: bool = True, progress: bool = False
) -> list[Problem]:
    """Return every problem of a dataset. Without `verify_images`, no image is opened."""
    problems = [*dataset.problems, *_check_crowd(dataset, crowd), *_check_classes(dataset)]
    for records in dataset.splits.values():
        problems += _repeated_objects(records, dataset.classes)
    if verify_images:
        problems += _check_images(dataset, progress)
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
        marked, total = int(records.crowd.sum()), len(records.crowd)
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
        spellings[re.sub(r"[\s_-]", "", name.casefold())].append(name)
    for names in spellings.values():
        if len(names) > 1:
            yield Problem("similar-classes", dataset.source, f"{' and '.join(map(repr, names))} are separate classes.")
    train = dataset.splits.get("train")
    if train and train.trainable.any():
        counts = np.bincount(train.class_ids[train.trainable], minlength=len(dataset.classes))
        for class_id in np.flatnonzero(counts == 0):
            yield Problem("untrained-class", dataset.source, f"{dataset.classes[class_id]!r} cannot be learned.")


def _repeated_objects(records: Records, classes: list[str]) -> Iterator[Problem]:
    rows = np.column_stack([records.owners, records.class_ids, records.boxes])[records.has_area]
    _, firsts, counts = np.unique(rows.view(f"V{6 * rows.itemsize}"), return_index=True, return_counts=True)
    for (image, class_id, *box), count in zip(rows[firsts[counts > 1]], counts[counts > 1], strict=True):
        corners = ", ".join(f"{value:.6g}" for value in box)
        message = f"{classes[int(class_id)]!r} at {corners} is there {count} times."
        yield Problem("repeated-object", records.file_name(int(image)), message)


def _check_images(dataset: Dataset, progress: bool) -> Iterator[Problem]:
    paths = list(dict.fromkeys(path for records in dataset.splits.values() for path in records.file_names))
    facts = dict(zip(paths, tracked(_inspect_all(paths), len(paths), "Checking images", progress), strict=True))
    first_seen: dict[bytes, tuple[str, str]] = {}
    for split, records in dataset.splits.items():
        for path, (height, width) in zip(records.file_names, records.sizes.tolist(), strict=True):
            found = facts[path]
            if isinstance(found, Problem):
                yield found
                continue
            yield from _check_size(path, (width, height), found)
            other_split, other = first_seen.setdefault(found.digest, (split, path))
            if other_split != split:
                twin = "also" if other == path else f"identical to {other}"
                yield Problem("in-two-splits", path, f"it is in {split}, and {twin} in {other_split}.")


def _check_size(path: str, labelled: Size, facts: _ImageFacts) -> Iterator[Problem]:
    fit = fit_of(labelled, facts.stored, facts.orientation)
    if fit == "none":
        yield Problem("wrong-size", path, describe_misfit(labelled, facts.stored, facts.orientation))
    elif fit == "resized":
        sizes = f"{facts.stored[0]}x{facts.stored[1]}, and its labels were made for {labelled[0]}x{labelled[1]}"
        yield Problem("resized-image", path, f"the file is {sizes}.")
    elif fit == "stored":
        yield Problem("stored-orientation", path, "the size in its labels is that of the pixels as stored.")


def _inspect_all(paths: list[str]) -> Iterator[_ImageFacts | Problem]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:  # decoding and hashing release the GIL
        for first in range(0, len(paths), FILES_AT_ONCE):
            yield from pool.map(_inspect, paths[first : first + FILES_AT_ONCE])


def _inspect(path: str) -> _ImageFacts | Problem:
    if not os.path.isfile(path):
        return Problem("missing-image", path, "it is not there, nor elsewhere in the dataset.")
    try:
        with opened(path) as image, open(path, "rb") as file:
            stored, _ = reduce_for(image, 1)
            image.load()  # only decoding shows that a file is whole
            digest = hashlib.sha256()
            while block := file.read(READ_BYTES):
                digest.update(block)
            return _ImageFacts(stored, orientation_of(image), digest.digest())
    except ImageError as error:
        return Problem("bad-image", path, error.cause)
