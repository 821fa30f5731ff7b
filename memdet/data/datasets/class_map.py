"""Keeping, renaming and merging a dataset's classes, as `dataloader.dataset.classes` asks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import numpy as np

from memdet.data.annotations.records import Dataset, Records, SourceIds
from memdet.data.formats.shared.values import class_name
from memdet.data.options import PREFIX
from memdet.data.problems import LabelError
from memdet.errors import ConfigError

# The classes to keep, or a map to new names in which None drops a class. None alone keeps all.
Choice = Sequence[str] | Mapping[str, str | None] | None
NAMES_SHOWN = 20


def choose_classes(dataset: Dataset, choice: Choice) -> Dataset:
    """Apply a choice, or raise a ConfigError if it names a class that the dataset lacks.

    An image stays even if it loses all its objects, since it then shows what the model is not to find.
    """
    if choice is None:
        return dataset
    if any(problem.kind == "unreadable-labels" for problem in dataset.problems):
        return dataset  # the classes of a file that cannot be read are unknown
    try:
        kept = new_names(dataset.classes, choice)
        stated = [class_name(name) for name in choice]
    except LabelError as error:
        raise ConfigError(f"{PREFIX}classes: {error}") from None

    known = set(dataset.classes)
    for name in stated:
        if name not in known:
            hint = _hint(name, dataset.classes)
            raise ConfigError(f"{PREFIX}classes names '{name}', which is no class of {dataset.source}. {hint}")
    if not kept:
        raise ConfigError(f"{PREFIX}classes drops every class of {dataset.source}.")
    return with_new_names(dataset, choice)


def with_new_names(dataset: Dataset, choice: Choice) -> Dataset:
    """Apply a choice as far as the dataset has its classes. A choice that would leave none is not applied."""
    names = new_names(dataset.classes, choice)
    if not choice or not names:
        return dataset
    return _renamed(dataset, names, list(dict.fromkeys(names.values())))


def with_class_order(dataset: Dataset, classes: list[str]) -> Dataset:
    """Number a dataset's objects by `classes`, which holds all of its own classes and perhaps more."""
    return _renamed(dataset, {name: name for name in dataset.classes}, classes)


def new_names(classes: Sequence[str], choice: Choice) -> dict[str, str]:
    """Return the new name of each class that is kept, in the new order. Classes that a map leaves out stay."""
    if choice is None:
        return {name: name for name in classes}
    if not isinstance(choice, Mapping):
        known = set(classes)
        return {name: name for name in map(class_name, choice) if name in known}

    changes = {class_name(old): new and class_name(new) for old, new in choice.items()}
    names = {}
    for name in classes:
        new_name = changes.get(name, name)
        if new_name:
            names[name] = new_name
    return names


def listed(names: Sequence[str]) -> str:
    """Join names for a message, and cut a long list short."""
    text = ", ".join(names[:NAMES_SHOWN])
    if len(names) > NAMES_SHOWN:
        text += ", ..."
    return text


def _hint(unknown: str, classes: Sequence[str]) -> str:
    spellings = {name.casefold(): name for name in classes}
    near = get_close_matches(unknown.casefold(), spellings, n=1)
    if near:
        return f"Did you mean '{spellings[near[0]]}'?"
    return f"It has {listed(classes)}."


def _renamed(dataset: Dataset, names: Mapping[str, str], classes: list[str]) -> Dataset:
    """Give each class its name in `names` and its number in `classes`. Drop the classes that `names` lacks."""
    numbers = {name: number for number, name in enumerate(classes)}
    new_ids = np.full(len(dataset.classes), -1, np.int64)
    for old_id, name in enumerate(dataset.classes):
        if name in names:
            new_ids[old_id] = numbers[names[name]]
    splits = {}
    for split, records in dataset.splits.items():
        splits[split] = records.with_classes(new_ids).with_source_ids(_renamed_source_ids(records, names))
    return replace(dataset, classes=classes, splits=splits)


def _renamed_source_ids(records: Records, names: Mapping[str, str]) -> list[SourceIds | None]:
    """Keep the category ids of each image's own COCO file under the classes' new names."""
    renamed: dict[int, dict[str, Any]] = {}  # the images of one file share one table, so each is renamed only once
    source_ids = []
    for ids in records.source_ids:
        if ids is not None:
            table = id(ids.categories)
            if table not in renamed:
                renamed[table] = _renamed_categories(ids.categories, names)
            ids = ids._replace(categories=renamed[table])
        source_ids.append(ids)
    return source_ids


def _renamed_categories(categories: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Of classes that are merged, the one that keeps its name gives the id. If none does, the first gives it."""
    renamed: dict[str, Any] = {}
    for name, category_id in categories.items():
        if name not in names:
            continue
        if names[name] == name or names[name] not in renamed:
            renamed[names[name]] = category_id
    return renamed
