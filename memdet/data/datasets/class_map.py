"""Keeping, renaming and merging a dataset's classes, and joining datasets by their classes' names."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from memdet.data.annotations.records import SPLITS, Dataset, SourceIds, join_records
from memdet.data.formats.shared.collector import class_name
from memdet.data.formats.shared.split_names import split_in
from memdet.data.options import DEFAULTS, PREFIX, DatasetOptions
from memdet.data.problems import LabelError, Problem
from memdet.errors import ConfigError, DataError

Choice = Sequence[str] | Mapping[str, str | None] | None
NAMES_SHOWN = 20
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


def _new_names(classes: Sequence[str], choice: Choice) -> dict[str, str]:
    """Return the new name of each class that is kept, in the new order. Classes that a map leaves out stay."""
    if choice is None:
        return {name: name for name in classes}
    if isinstance(choice, Mapping):
        changes = {class_name(old): new and class_name(new) for old, new in choice.items()}
        return {name: new for name in classes if (new := changes.get(name, name))}
    known = set(classes)
    return {name: name for name in map(class_name, choice) if name in known}


def choose_classes(dataset: Dataset, choice: Choice) -> Dataset:
    """An image stays even if it loses all its objects: it then shows what the model is not to find."""
    if choice is None or any(problem.kind == "unreadable-labels" for problem in dataset.problems):
        return dataset  # the classes of a file that cannot be read are unknown
    try:
        names, stated = _new_names(dataset.classes, choice), [class_name(name) for name in choice]
    except LabelError as error:
        raise ConfigError(f"{PREFIX}classes: {error}") from None
    known = set(dataset.classes)
    if unknown := next((name for name in stated if name not in known), None):
        spellings = {name.casefold(): name for name in dataset.classes}
        near = get_close_matches(unknown.casefold(), spellings, n=1)
        hint = f"Did you mean '{spellings[near[0]]}'?" if near else f"It has {_listed(dataset.classes)}."
        raise ConfigError(f"{PREFIX}classes names '{unknown}', which is no class of {dataset.source}. {hint}")
    if not names:
        raise ConfigError(f"{PREFIX}classes drops every class of {dataset.source}.")
    return with_new_names(dataset, choice)


def with_new_names(dataset: Dataset, choice: Choice) -> Dataset:
    """Apply a choice as far as the dataset has its classes. One that would leave none is not applied."""
    names = _new_names(dataset.classes, choice)
    return _renamed(dataset, names, list(dict.fromkeys(names.values()))) if choice and names else dataset


def join(datasets: Sequence[Dataset], options: DatasetOptions) -> Dataset:
    """Join datasets split by split. Classes of one name are one class."""
    if len(datasets) == 1:
        return datasets[0]
    classes = list(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    parts = [_renamed(dataset, _new_names(dataset.classes, None), classes) for dataset in datasets]
    splits = {name: [part.splits[name] for part in parts if name in part.splits] for name in SPLITS}
    return Dataset(
        classes,
        {name: join_records(records) for name, records in splits.items() if records},
        " + ".join(dict.fromkeys(dataset.format for dataset in datasets)),
        " + ".join(dataset.source for dataset in datasets),
        [problem for dataset in datasets for problem in dataset.problems],
        options,
        tuple(dataset.source for dataset in datasets),
    )


def only_split(dataset: Dataset, split: str) -> Dataset:
    """Return what a dataset that was named for one split gives to it: its split of that name, or its only one."""
    if split in dataset.splits or not dataset.splits:
        return replace(dataset, splits={name: records for name, records in dataset.splits.items() if name == split})
    if len(dataset.splits) > 1:
        raise DataError(
            f"{dataset.source} is given as the {split} split, but has the splits {' and '.join(dataset.splits)}. "
            "Name the folder or label file of one of them."
        )
    [records] = dataset.splits.values()
    return replace(dataset, splits={split: records})


def with_splits_of(dataset: Dataset, other: Dataset) -> Dataset:
    """Add the splits of `other`, in place of any of their names. Classes of one name are one class."""
    problems = [*dataset.problems, *other.problems]
    if dataset.classes and other.classes and set(dataset.classes).isdisjoint(other.classes):
        message = (
            f"it has the classes {_listed(other.classes)}, and {dataset.source} has {_listed(dataset.classes)}. "
            "Classes are matched by name, so give both the same names."
        )
        problems.append(Problem("no-common-class", other.source, message))
    for name in dataset.splits.keys() & other.splits.keys():
        if unused := len(set(dataset.splits[name].file_names) - set(other.splits[name].file_names)):
            message = f"its own {unused:,} {name} images are not used, since {other.source} gives that split."
            problems.append(Problem("replaced-split", dataset.source, message))
    classes = list(dict.fromkeys([*dataset.classes, *other.classes]))
    ours, theirs = (_renamed(each, _new_names(each.classes, None), classes) for each in (dataset, other))
    # One may lie in the other's folder. An image that was named for a split belongs to that alone.
    named = {path for records in theirs.splits.values() for path in records.file_names}
    splits = {name: records.without_files(named) or records for name, records in ours.splits.items()} | theirs.splits
    return replace(ours, splits={name: splits[name] for name in SPLITS if name in splits}, problems=problems)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + (", ..." if len(names) > NAMES_SHOWN else "")


def _renamed(dataset: Dataset, names: Mapping[str, str], classes: list[str]) -> Dataset:
    positions = {name: at for at, name in enumerate(classes)}
    new_ids = np.array([positions[names[name]] if name in names else -1 for name in dataset.classes], np.int64)
    categories: dict[int, dict[str, object]] = {}  # the images of one file share theirs

    def under_new_names(ids: SourceIds) -> SourceIds:
        if id(old := ids.categories) not in categories:
            # Of merged classes, the one that keeps its name gives the id, or else the first.
            kept = sorted((name for name in reversed(list(old)) if name in names), key=lambda name: names[name] == name)
            categories[id(old)] = {names[name]: old[name] for name in kept}
        return ids._replace(categories=categories[id(old)])

    splits = {
        name: records.with_classes(new_ids).with_source_ids(
            [ids and under_new_names(ids) for ids in records.source_ids]
        )
        for name, records in dataset.splits.items()
    }
    return replace(dataset, classes=classes, splits=splits)


def joining_problems(datasets: Sequence[Dataset], options: DatasetOptions) -> Iterator[Problem]:
    if len(datasets) == 1:
        return
    owners: dict[tuple[str, str], str] = {}
    for dataset in datasets:
        for split, records in dataset.splits.items():
            for path in records.file_names:
                if (owner := owners.setdefault((split, path), dataset.source)) != dataset.source:
                    yield Problem("labelled-twice", dataset.source, f"{path} also has labels in {owner}.")
        others_validate = any("val" in other.splits for other in datasets) and not options.val_data
        if "val" not in dataset.splits and others_validate:
            yield Problem("not-validated", dataset.source, "it has no validation split, and the others' is used.")
    yield from _named_like_splits(datasets)
    yield from _classes_not_labelled(datasets, options.classes)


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
    return split_in(name) or (split_in(os.path.basename(folder)) if os.path.isfile(source) else None)


def _classes_not_labelled(datasets: Sequence[Dataset], choice: Choice) -> Iterator[Problem]:
    try:
        kept = [list(_new_names(dataset.classes, choice).values()) for dataset in datasets]
    except LabelError:
        return  # choosing the classes will say what is wrong
    everything = list(dict.fromkeys(name for names in kept for name in names))
    for dataset, own in zip(datasets, map(set, kept), strict=True):
        lacking = [repr(name) for name in everything if name not in own]
        if lacking and "train" in dataset.splits:
            message = (
                f"it has no class {_listed(lacking)}, so any such object in its images is learned as background. "
                f"Label those, or keep only the shared classes with {PREFIX}classes."
            )
            yield Problem("class-not-labelled", dataset.source, message)


def with_shared_keys(options: DatasetOptions, registered: Mapping[str, DatasetOptions]) -> DatasetOptions:
    """Add those keys of registered names that can only hold for all joined datasets together."""
    for key in SHARED_KEYS:
        default = getattr(DEFAULTS, key)
        stated = {name: value for name, each in registered.items() if (value := getattr(each, key)) != default}
        if stated and getattr(options, key) == default:
            first, *others = stated.values()
            if any(other != first for other in others):
                raise ConfigError(f"{' and '.join(stated)} are registered with different {key}. Set {PREFIX}{key}.")
            options = replace(options, **{key: first})
    return options
