"""Finding and reading a dataset by its path, or by a name that the user has registered."""

import difflib
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from memdet.data.annotations.records import SPLITS, Dataset
from memdet.data.datasets.class_map import choose_classes
from memdet.data.datasets.joining import join, only_split, with_shared_keys, with_splits_of
from memdet.data.formats import detectron, read_path
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.split_names import SPLIT_WORDS
from memdet.data.formats.shared.values import is_dont_care, shown
from memdet.data.options import DEFAULTS, DatasetOptions
from memdet.data.problems import LABEL_ERRORS, refuse
from memdet.data.repairs.exif import settle_frames
from memdet.data.repairs.finish import finish
from memdet.errors import DataError

PathLike = str | os.PathLike[str]
Sources = PathLike | Sequence[PathLike]
RecordsFunction = Callable[[], Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Mapping[str, Any]]]]
Part = Sources | RecordsFunction  # of a dataset whose splits lie apart
FOLDER_VARIABLES = ("MEMDET_DATASETS", "DETECTRON2_DATASETS")


@dataclass(frozen=True)
class Registration:
    """What a name stands for: the arguments of `register_dataset`."""

    # A path, a function, or for splits that lie apart, each split's datasets by their names.
    source: "str | RecordsFunction | Mapping[str, Mapping[str, Registration]]"
    classes: Sequence[str] | None = None
    images: str | None = None
    options: DatasetOptions = DEFAULTS


Lookup = Callable[[str], Registration | None]
_registered: dict[str, Registration] = {}
_lookups: list[Lookup] = []


def register_dataset(
    name: str,
    path_or_function: PathLike | RecordsFunction | Mapping[str, Part],
    *,
    classes: Sequence[str] | Mapping[str, str | None] | None = None,
    images: PathLike | Mapping[str, PathLike] | None = None,
    **options: Any,
) -> None:
    """Make a dataset known by `name`, replacing any earlier one. Nothing is read until it is used.

    A function returns detectron2-style records, or a dict of them by split, and `classes` names its category ids.
    For a path, `classes` keeps or renames classes, and `images` is where the images are, if not with the labels.
    Splits that lie apart are a dict with `train`, `val` and `test`, each a path, an earlier name, a list of these, or
    a function. `images` may then be such a dict too.
    `options` are keys of `dataloader.dataset`, which hold wherever a config leaves them at their default.
    """
    if not isinstance(name, str) or not name:
        raise DataError(f"A dataset's name is text, not {name!r}.")
    if options.get("val_data"):  # paths are made absolute now, since the working folder may change
        val_sources = _listed(options["val_data"])
        options["val_data"] = [each if each in _registered else _absolute(each) for each in val_sources]
    if isinstance(path_or_function, Mapping):
        _registered[name] = _registration_by_split(name, path_or_function, classes, images, options)
    else:
        _registered[name] = _registration(name, path_or_function, classes, images, options)


def _registration(name: str, source: Any, classes: Any, images: Any, options: Mapping[str, Any]) -> Registration:
    if callable(source):
        if isinstance(classes, str) or images is not None:
            raise DataError(f"Dataset '{name}': a function takes classes=[...], and its records give the images.")
        names = None if classes is None else list(classes)
        return Registration(source, names, options=DatasetOptions.of(options))
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"Dataset '{name}' needs a path, a function, or a dict of them by split, not {shown(source)}.")
    if images and not isinstance(images, str | os.PathLike):
        raise DataError(f"Dataset '{name}': images is a folder, not {shown(images)}.")
    folder = _absolute(images) if images else None
    return Registration(_absolute(source), images=folder, options=DatasetOptions.of({**options, "classes": classes}))


def _registration_by_split(
    name: str, sources: Mapping[str, Part], classes: Any, images: Any, options: Mapping[str, Any]
) -> Registration:
    given = {split: part for split, part in _with_split_names(name, sources).items() if part is not None}
    if not given:
        raise DataError(f"Dataset '{name}' names no split. Its dict has the keys 'train', 'val' and 'test'.")
    if isinstance(images, Mapping):
        folders = _with_split_names(name, images)
    else:
        folders = dict.fromkeys(given, images)

    parts: dict[str, dict[str, Registration]] = {split: {} for split in given}
    has_functions = False
    for split, part in given.items():
        for source in _listed(part):
            if callable(source):
                has_functions = True
                parts[split][f"{name} ({split})"] = _registration(name, source, classes, None, {})
            elif isinstance(source, str) and source in _registered:
                parts[split][source] = _registered[source]
            else:
                entry = _registration(name, source, None, folders.get(split), {})
                parts[split][str(entry.source)] = entry
    # A function has used `classes` to name its ids. For paths, it chooses among the classes of all splits together,
    # since one split may lack some.
    choice = None if has_functions else classes
    return Registration(parts, options=DatasetOptions.of({**options, "classes": choice}))


def registrations() -> dict[str, Registration]:
    """Return the registry itself, so that a run can hand it to its other processes."""
    return _registered


def add_lookup(function: Lookup) -> None:
    """Ask `function` about names that are otherwise unknown. It returns a Registration, or None."""
    if function not in _lookups:
        _lookups.append(function)


def load_dataset(path_or_name: Sources, **options: Any) -> Dataset:
    """Read a dataset's labels, or raise a DataError that lists those that cannot be read.

    A list of datasets is joined by the names of their classes. The images need not be there.
    `options` are keys of `dataloader.dataset`, such as `format`, `classes` and `val_data`.
    """
    dataset = read_dataset(path_or_name, DatasetOptions.of(options))
    refuse(dataset.source, [problem for problem in dataset.problems if problem.kind in LABEL_ERRORS])
    return dataset


def read_dataset(path_or_name: Sources, options: DatasetOptions = DEFAULTS) -> Dataset:
    """Read what can be read, and leave the rest in `problems`."""
    entries = _resolve_all(path_or_name)
    options = with_shared_keys(options, {source: entry.options for source, entry in entries.items()})
    is_joined = len(entries) > 1 or bool(options.val_data)
    dataset = join(_read_each(entries, options, is_joined), options)
    if options.val_data:
        val_entries = _resolve_all(options.val_data)
        dataset = with_splits_of(dataset, _read_split("val", val_entries, options))
        # The run stores the sources as they were resolved, so that it finds them again from any folder.
        val_sources = list(val_entries)
        val_data = val_sources if len(val_sources) > 1 else val_sources[0]
        dataset = replace(dataset, options=replace(dataset.options, val_data=val_data))
    return choose_classes(dataset, options.classes)


def _read_each(entries: Mapping[str, Registration], options: DatasetOptions, is_joined: bool) -> list[Dataset]:
    """Read each dataset, with the choice of classes that it was registered with."""
    datasets = []
    for source, entry in entries.items():
        dataset = _read(source, entry, options, is_joined)
        datasets.append(choose_classes(dataset, entry.options.classes))
    return datasets


def _read_split(split: str, entries: Mapping[str, Registration], options: DatasetOptions) -> Dataset:
    """Read the datasets that were given for one split, and join them."""
    datasets = [only_split(dataset, split) for dataset in _read_each(entries, options, is_joined=True)]
    return join(datasets, options)


def _read(source: str, entry: Registration, options: DatasetOptions, is_joined: bool) -> Dataset:
    options = options.over(replace(entry.options, classes=None))  # the caller applies the registered classes
    chosen_classes = [*(options.classes or ()), *(entry.options.classes or ())]
    if any(map(is_dont_care, chosen_classes)):  # it can be kept, renamed or dropped only as a class
        options = replace(options, dont_care="class")
    if isinstance(entry.source, Mapping):
        parts = [_read_split(split, entry.source[split], options) for split in SPLITS if split in entry.source]
        return replace(reduce(with_splits_of, parts), source=source, options=options, joined=())
    with _gc_paused():
        if callable(entry.source):
            format = "records"
            collector = Collector(detectron.PLACE_FORMAT, options)
            detectron.read(_by_split(source, entry.source()), entry.classes, source, collector)
        elif os.path.exists(entry.source):
            format, collector = read_path(entry.source, options, entry.images, is_joined)
        else:
            raise DataError(f"Dataset '{source}' is registered as {entry.source}, which does not exist.")
        settle_frames(collector, format)
        classes, splits = finish(collector, options.crowd == "objects", sort=format != "records")
    return Dataset(classes, splits, format, source, collector.problems, options)


def _listed(sources: Any) -> list[Any]:
    """Return one source or several as a list. An empty list counts as one source, which is then refused."""
    if isinstance(sources, Sequence) and not isinstance(sources, str | bytes) and len(sources) > 0:
        return list(sources)
    return [sources]


def _resolve_all(sources: Sources) -> dict[str, Registration]:
    return dict(_resolve(source) for source in _listed(sources))


def _resolve(path_or_name: PathLike) -> tuple[str, Registration]:
    """Return what a run stores to find the dataset again, and how to read it."""
    if not isinstance(path_or_name, str | os.PathLike) or path_or_name == "":
        raise DataError(f"A dataset is a path or a registered name, not {path_or_name!r}.")
    name = os.fspath(path_or_name)
    if isinstance(path_or_name, str) and name in _registered:
        return name, _registered[name]
    if path_or_name == "demo":
        from memdet.data.datasets.demo import demo_dataset

        return name, Registration(_absolute(demo_dataset()))

    unquoted = name.strip('"').replace("\\", "/")  # cmd.exe turns "C:\my data\" into C:\my data" with the quote
    in_dataset_folders = [str(folder / name) for folder in _dataset_folders()]
    for candidate in (name, unquoted, *in_dataset_folders):
        path = _absolute(candidate)
        if os.path.exists(path):
            return path, Registration(path)
    for lookup in _lookups:
        entry = lookup(name)
        if entry:
            return name, entry
    raise DataError(_describe_unknown(name))


def _dataset_folders() -> list[Path]:
    """Return the folders whose subfolders are known by their names."""
    folders = [os.environ.get(variable) for variable in FOLDER_VARIABLES]
    return [Path(folder) for folder in (*folders, "datasets") if folder]


def _describe_unknown(name: str) -> str:
    folders = _dataset_folders()
    known = ["demo", *_registered]
    for folder in filter(os.path.isdir, folders):
        known += [child.name for child in folder.iterdir() if child.is_dir() and not child.name.startswith(("_", "."))]
    close = difflib.get_close_matches(name, known, n=1)
    if close:
        hint = f"Did you mean '{close[0]}'?"
    else:
        hint = f"Known names: {', '.join(sorted(set(known)))}."
    return (
        f"'{name}' is not a file or folder, a registered dataset, or a folder in "
        f"{' or '.join(map(str, folders))}. {hint}"
    )


def _by_split(name: str, result: Any) -> dict[str, Iterable[Any]]:
    """Check what a registered function returned. A plain list of records is the training split."""
    splits = result if isinstance(result, Mapping) else {"train": result}
    if not all(key in SPLIT_WORDS and isinstance(records, Iterable) for key, records in splits.items()):
        raise DataError(
            f"The function of dataset '{name}' returned {shown(result)}. "
            "It must return a list of records, or a dict of such lists under 'train', 'val' and 'test'."
        )
    return _with_split_names(name, splits)


def _with_split_names(name: str, by_word: Mapping[str, Any]) -> dict[str, Any]:
    """Turn keys such as `valid` into the splits' own names."""
    for word in by_word:
        if word not in SPLIT_WORDS:
            raise DataError(f"Dataset '{name}': {shown(word)} is no split. They are 'train', 'val' and 'test'.")
    named = {SPLIT_WORDS[word]: value for word, value in by_word.items()}
    if len(named) < len(by_word):
        raise DataError(f"Dataset '{name}' names one split twice: {', '.join(by_word)}.")
    return named


def _absolute(path: PathLike) -> str:
    return os.path.abspath(os.path.expanduser(path))


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Python's garbage collector would walk the millions of parsed objects again and again, and double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
