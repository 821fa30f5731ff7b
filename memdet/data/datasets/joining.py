"""Joining several datasets into one. Classes are matched by their names."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from memdet.data.annotations.records import SPLITS, Dataset, join_records
from memdet.data.datasets.class_map import Choice, listed, new_names, with_class_order
from memdet.data.formats.shared.split_names import split_in
from memdet.data.options import DEFAULTS, PREFIX, DatasetOptions
from memdet.data.problems import LabelError, Problem
from memdet.errors import ConfigError, DataError

# These keys cannot differ between datasets that are joined.
SHARED_KEYS = (
    "val_data",
    "val_fraction",
    "group_copies",
    "skip_bad_images",
    "orientation",
    "levels",
    "bands",
    "colours",
)


def join(datasets: Sequence[Dataset], options: DatasetOptions) -> Dataset:
    """Join datasets split by split, and add the problems that joining them makes."""
    if len(datasets) == 1:
        return datasets[0]
    classes = _union(dataset.classes for dataset in datasets)
    parts = [with_class_order(dataset, classes) for dataset in datasets]
    splits = {}
    for name in SPLITS:
        records = [part.splits[name] for part in parts if name in part.splits]
        if records:
            splits[name] = join_records(records)

    problems = [problem for dataset in datasets for problem in dataset.problems]
    problems += _labelled_twice(datasets)
    problems += _not_validated(datasets, options)
    problems += _named_like_splits(datasets)
    problems += _classes_not_labelled(datasets, options.classes)
    return Dataset(
        classes=classes,
        splits=splits,
        format=" + ".join(dict.fromkeys(dataset.format for dataset in datasets)),
        source=" + ".join(dataset.source for dataset in datasets),
        problems=problems,
        options=options,
        joined=tuple(dataset.source for dataset in datasets),
    )


def only_split(dataset: Dataset, split: str) -> Dataset:
    """Take from a dataset that was given for one split its split of that name, or else its only one."""
    if not dataset.splits:
        return dataset
    if split in dataset.splits:
        return replace(dataset, splits={split: dataset.splits[split]})
    if len(dataset.splits) > 1:
        raise DataError(
            f"{dataset.source} is given as the {split} split, but has the splits {' and '.join(dataset.splits)}. "
            "Name the folder or label file of one of them."
        )
    [records] = dataset.splits.values()
    return replace(dataset, splits={split: records})


def with_splits_of(dataset: Dataset, other: Dataset) -> Dataset:
    """Add the splits of `other` to a dataset, in place of any that have the same names."""
    problems = [*dataset.problems, *other.problems]
    if dataset.classes and other.classes and set(dataset.classes).isdisjoint(other.classes):
        message = (
            f"it has the classes {listed(other.classes)}, and {dataset.source} has {listed(dataset.classes)}. "
            "Classes are matched by name, so give both the same names."
        )
        problems.append(Problem("no-common-class", other.source, message))
    for name in dataset.splits.keys() & other.splits.keys():
        unused = set(dataset.splits[name].file_names) - set(other.splits[name].file_names)
        if unused:
            message = f"its own {len(unused):,} {name} images are not used, since {other.source} gives that split."
            problems.append(Problem("replaced-split", dataset.source, message))

    classes = _union([dataset.classes, other.classes])
    dataset = with_class_order(dataset, classes)
    other = with_class_order(other, classes)
    # One dataset may lie in the other's folder. An image that was given for a split belongs to that split alone.
    taken = {path for records in other.splits.values() for path in records.file_names}
    splits = {}
    for name in SPLITS:
        if name in other.splits:
            splits[name] = other.splits[name]
        elif name in dataset.splits:
            records = dataset.splits[name]
            splits[name] = records.without_files(taken) or records  # unless that would leave it none
    return replace(dataset, splits=splits, problems=problems)


def with_shared_keys(options: DatasetOptions, registered: Mapping[str, DatasetOptions]) -> DatasetOptions:
    """Add those options of registered names that can only hold for all joined datasets together."""
    for key in SHARED_KEYS:
        default = getattr(DEFAULTS, key)
        if getattr(options, key) != default:  # the caller's value wins
            continue
        stated = {name: getattr(each, key) for name, each in registered.items() if getattr(each, key) != default}
        if not stated:
            continue
        first, *others = stated.values()
        if any(other != first for other in others):
            raise ConfigError(f"{' and '.join(stated)} are registered with different {key}. Set {PREFIX}{key}.")
        options = replace(options, **{key: first})
    return options


def _union(name_lists: Iterable[Iterable[str]]) -> list[str]:
    """Return each name once, in the order in which they first appear."""
    return list(dict.fromkeys(chain.from_iterable(name_lists)))


def _labelled_twice(datasets: Sequence[Dataset]) -> Iterator[Problem]:
    first_sources: dict[tuple[str, str], str] = {}  # by split and image
    for dataset in datasets:
        for split, records in dataset.splits.items():
            for path in records.file_names:
                first_source = first_sources.setdefault((split, path), dataset.source)
                if first_source != dataset.source:
                    yield Problem("labelled-twice", dataset.source, f"{path} also has labels in {first_source}.")


def _not_validated(datasets: Sequence[Dataset], options: DatasetOptions) -> Iterator[Problem]:
    if options.val_data or not any("val" in dataset.splits for dataset in datasets):
        return
    for dataset in datasets:
        if "val" not in dataset.splits:
            yield Problem("not-validated", dataset.source, "it has no validation split, and the others' is used.")


def _named_like_splits(datasets: Sequence[Dataset]) -> Iterator[Problem]:
    named = [_split_in_name(dataset.source) for dataset in datasets]
    for dataset, split in zip(datasets, named, strict=True):
        if list(dataset.splits) != ["train"]:
            continue
        if split == "val":
            message = 'its name says "val", but it is joined to the training images. To validate on it: --val-data'
            yield Problem("named-like-a-split", dataset.source, f"{message} {dataset.source}")
        elif split == "test" and "train" in named:  # alone, it may be `test_tubes`
            message = (
                'its name says "test", but it is joined to the training images. To keep it out, give it as '
                '--val-data, or as "test" in memdet.register_dataset(name, {"train": ..., "test": ...}).'
            )
            yield Problem("named-like-a-split", dataset.source, message)


def _split_in_name(source: str) -> str | None:
    """A label file may have the split in its folder's name, as `valid/_annotations.coco.json` does."""
    folder, name = os.path.split(source)
    split = split_in(name)
    if not split and os.path.isfile(source):
        return split_in(os.path.basename(folder))
    return split


def _classes_not_labelled(datasets: Sequence[Dataset], choice: Choice) -> Iterator[Problem]:
    try:
        kept_by_dataset = [list(new_names(dataset.classes, choice).values()) for dataset in datasets]
    except LabelError:
        return  # choosing the classes will say what is wrong
    all_kept = _union(kept_by_dataset)
    for dataset, kept in zip(datasets, map(set, kept_by_dataset), strict=True):
        lacking = [repr(name) for name in all_kept if name not in kept]
        if lacking and "train" in dataset.splits:
            message = (
                f"it has no class {listed(lacking)}, so any such object in its images is learned as background. "
                f"Label those, or keep only the shared classes with {PREFIX}classes."
            )
            yield Problem("class-not-labelled", dataset.source, message)
