"""One look at each of a dataset's images: what is wrong with it, how its labels lie, and what its pixels are like."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from memdet.data.annotations.orientation import turn_upright
from memdet.data.annotations.records import Dataset
from memdet.data.images.levels import PixelRule, Range, dataset_range, greys, own_range
from memdet.data.images.reading import EXACT, MISFIT, ImageError, Size, describe_misfit, fits, open_image
from memdet.data.images.thumbnails import DECODED_SIDE, Thumbnail, thumbnail_of
from memdet.data.problems import IMAGE_ERRORS, Problem
from memdet.data.progress import tracked
from memdet.data.repairs.exif import either_reading

MAX_THREADS = 8
FILES_AT_ONCE = 256  # bounds the pending work, so that Ctrl-C is heard
FEWEST_GREYS = 4
TURN_NAMES = {2: "mirrors it", 3: "turns it upside down", 4: "mirrors it"}

Share = Callable[[Callable[[], Any]], Any]  # runs the work, or returns what another process got from it


@dataclass(frozen=True)
class Survey:
    dataset: Dataset  # as training reads it: the labels upright, and each record with the rule for its pixels
    problems: list[Problem]
    deep_images: int = 0
    thumbnails: Mapping[str, Thumbnail] = field(default_factory=dict)  # by file, of those that were decoded

    @property
    def rule(self) -> PixelRule:
        return PixelRule.of_dataset(self.dataset.options)

    @property
    def note(self) -> str | None:
        """Say how pixels become three channels, if there is anything to say."""
        parts = [self.rule.levels_note() if self.deep_images else "", self.rule.bands_note()]
        return " ".join(filter(None, parts)) or None


@dataclass(frozen=True, slots=True)
class _Facts:
    stored: Size
    orientation: int
    thumbnail: Thumbnail
    is_deep: bool = False
    values: Range | None = None
    unread: str = ""


def survey_images(
    dataset: Dataset, *, strict: bool = True, progress: bool = False, share: Share | None = None
) -> Survey:
    """Decode every image. Unless `strict`, leave the pixels' range as it is, and bad images to whoever meets them."""
    rule = PixelRule.of_dataset(dataset.options)
    paths = list(dict.fromkeys(path for records in dataset.splits.values() for path in records.file_names))

    def inspect() -> dict[str, _Facts | Problem]:
        results = tracked(_inspect_all(paths, rule), len(paths), "Checking images", progress)
        return dict(zip(paths, results, strict=True))

    found = share(inspect) if share else inspect()
    facts = {path: entry for path, entry in found.items() if isinstance(entry, _Facts)}
    problems = [entry for entry in found.values() if isinstance(entry, Problem)]
    problems += [Problem("unread-bands", path, entry.unread) for path, entry in facts.items() if entry.unread]
    if strict:
        rule = _with_range(rule, dataset, facts)
    splits = {}
    for name, records in dataset.splits.items():
        turns = []
        for path, (height, width), count in zip(
            records.file_names, records.sizes.tolist(), records.object_counts, strict=True
        ):
            turn, problem = _place_labels(path, (width, height), facts.get(path), dataset.options.orientation)
            turns.append(turn)
            problems += [problem] if problem and (count or problem.kind != "unclear-orientation") else []
        splits[name] = turn_upright(records, turns).with_columns(pixel_rule=rule)
    if strict:
        problems += _check_levels(dataset.source, rule, facts)
    else:
        skipped = IMAGE_ERRORS if dataset.options.skip_bad_images else ()  # these decide which images are held out
        problems = [problem for problem in problems if problem.severity != "error" or problem.kind in skipped]
    surveyed = replace(dataset, splits=splits, options=replace(dataset.options, **rule.keys()))
    thumbnails = {path: entry.thumbnail for path, entry in facts.items()}
    return Survey(surveyed, problems, sum(entry.is_deep for entry in facts.values()), thumbnails)


def _with_range(rule: PixelRule, dataset: Dataset, facts: dict[str, _Facts]) -> PixelRule:
    """Settle `auto` by the training images, or by all if none of those is deep."""
    ranges = {path: entry.values for path, entry in facts.items() if entry.values}
    if rule.levels != "auto" or not ranges:
        return rule
    train = dataset.splits["train"].file_names if "train" in dataset.splits else []
    return replace(rule, levels=dataset_range([ranges[path] for path in train if path in ranges] or [*ranges.values()]))


def _place_labels(path: str, labelled: Size, facts: _Facts | None, choice: str) -> tuple[int, Problem | None]:
    """Return the EXIF orientation by which an image's labels must be turned, and what there is to say of them."""
    if facts is None:
        return 1, None
    upright_fit, stored_fit = fits(labelled, facts.stored, facts.orientation)
    if upright_fit == stored_fit == MISFIT:
        return 1, Problem("wrong-size", path, describe_misfit(labelled, facts.stored, facts.orientation))
    fits_either = upright_fit == stored_fit and facts.orientation != 1
    if choice == "stored" and (fits_either or stored_fit > upright_fit):
        return facts.orientation, Problem("stored-orientation", path, "dataloader.dataset.orientation is stored.")
    if stored_fit > upright_fit:
        message = f"the size in its labels is that of the pixels as stored. {either_reading('stored')}"
        return facts.orientation, Problem("stored-orientation", path, message)
    if choice == "auto" and fits_either:
        turn = TURN_NAMES.get(facts.orientation, "turns it sideways")
        message = f"its EXIF tag {turn}, and its size is the same either way. {either_reading('upright')}"
        return 1, Problem("unclear-orientation", path, message)
    if upright_fit != EXACT:
        sizes = f"{facts.stored[0]}x{facts.stored[1]}, and its labels were made for {labelled[0]}x{labelled[1]}"
        return 1, Problem("resized-image", path, f"the file is {sizes}.")
    return 1, None


def _check_levels(source: str, rule: PixelRule, facts: dict[str, _Facts]) -> Iterator[Problem]:
    if isinstance(rule.levels, str):
        return
    levels = f"dataloader.dataset.levels={rule.keys()['levels']}"
    if facts and not any(entry.is_deep for entry in facts.values()):
        yield Problem("levels", source, f"{levels} changes nothing, since every image has 8 bits.")
    for path, entry in facts.items():
        if entry.values and entry.values[0] < entry.values[1] and greys(entry.values, rule.levels) < FEWEST_GREYS:
            values = "its values run from {:.6g} to {:.6g}".format(*entry.values)
            yield Problem("levels", path, f"{values}, so {levels} leaves it flat. Set another range, or per-image.")


def _inspect_all(paths: list[str], rule: PixelRule) -> Iterator[_Facts | Problem]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:  # decoding and hashing release the GIL
        for first in range(0, len(paths), FILES_AT_ONCE):
            yield from pool.map(partial(_inspect, rule), paths[first : first + FILES_AT_ONCE])


def _inspect(rule: PixelRule, path: str) -> _Facts | Problem:
    if not os.path.isfile(path):
        return Problem("missing-image", path, "it is not there, nor elsewhere in the dataset.")
    try:
        with open_image(path, rule) as source:
            reduction = source.reduce(DECODED_SIDE)
            decoded = source.decode(rule.bands)  # only decoding shows that a file is whole
            thumbnail = thumbnail_of(decoded, source.size, source.orientation, reduction)
            facts = _Facts(source.size, source.orientation, thumbnail, unread="" if rule.bands else source.unread())
            if isinstance(decoded, np.ndarray) and decoded.dtype != np.uint8:
                return replace(facts, is_deep=True, values=own_range(decoded))
            return facts
    except ImageError as error:
        return Problem(error.kind, path, error.cause)
