"""What a dataset's images say about it: which are bad, which way their labels lie, and what range their pixels have."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from memdet.data.annotations.orientation import turn_upright
from memdet.data.annotations.records import Dataset, Records
from memdet.data.checks.inspection import ImageFacts, inspect_images
from memdet.data.images.levels import PixelRule, dataset_range, greys
from memdet.data.images.reading import EXACT, MISFIT, Size, describe_misfit, fits
from memdet.data.images.thumbnails import Thumbnail
from memdet.data.problems import IMAGE_ERRORS, Problem
from memdet.data.repairs.exif import either_reading

FEWEST_GREYS = 4
TURN_NAMES = {2: "mirrors it", 3: "turns it upside down", 4: "mirrors it"}  # by EXIF orientation

Share = Callable[[Callable[[], Any]], Any]  # runs the work, or returns what another process got from it


@dataclass(frozen=True)
class Survey:
    """A dataset after a look at each of its images."""

    dataset: Dataset  # as training reads it: the labels upright, and each record with the rule for its pixels
    problems: list[Problem]
    deep_images: int = 0  # how many have over 8 bits
    facts: Mapping[str, ImageFacts] = field(default_factory=dict)  # by file, of those that were decoded

    @cached_property
    def thumbnails(self) -> dict[str, Thumbnail]:
        return {path: entry.thumbnail for path, entry in self.facts.items()}

    @property
    def rule(self) -> PixelRule:
        return PixelRule.of_dataset(self.dataset.options)

    @property
    def note(self) -> str | None:
        """Say how pixels become three channels of 8 bits, if there is anything to say."""
        sentences = []
        if self.deep_images:
            sentences.append(self.rule.levels_note())
        if self.rule.bands:
            sentences.append(self.rule.bands_note())
        return " ".join(sentences) or None


def survey_images(
    dataset: Dataset,
    *,
    strict: bool = True,
    progress: bool = False,
    share: Share | None = None,
    earlier: Survey | None = None,
) -> Survey:
    """Look at every image of a dataset.

    Training and `check` are `strict`: they decode every file, report bad images, and settle `levels=auto`. Scoring a
    trained model is not. It keeps the run's levels, and leaves a bad image to be reported when it is predicted.
    The images of an `earlier` survey with the same keys for pixels are not decoded again.
    """
    rule = PixelRule.of_dataset(dataset.options)
    paths = list(dict.fromkeys(path for records in dataset.splits.values() for path in records.file_names))
    known = earlier.facts if earlier else {}
    new_paths = [path for path in paths if path not in known]
    inspect = partial(inspect_images, dataset.source, new_paths, rule, reuse=not strict, progress=progress)
    inspected = share(inspect) if share else inspect()
    found = {path: known.get(path) or inspected[path] for path in paths}
    facts = {path: entry for path, entry in found.items() if isinstance(entry, ImageFacts)}
    problems = [entry for entry in found.values() if isinstance(entry, Problem)]
    problems += [Problem("unread-bands", path, entry.unread) for path, entry in facts.items() if entry.unread]

    if strict:
        rule = _with_range(rule, dataset, facts)
    splits = {}
    for name, records in dataset.splits.items():
        upright_records, orientation_problems = _with_upright_labels(records, facts, dataset.options.orientation)
        splits[name] = upright_records.with_columns(pixel_rule=rule)
        problems += orientation_problems

    if strict:
        problems += _check_levels(dataset.source, rule, facts)
    else:
        # The images that training skipped stay known, since they decide which of the others it held out.
        kept_errors = IMAGE_ERRORS if dataset.options.skip_bad_images else ()
        problems = [problem for problem in problems if problem.severity != "error" or problem.kind in kept_errors]
    return Survey(
        dataset=replace(dataset, splits=splits, options=replace(dataset.options, **rule.keys())),
        problems=problems,
        deep_images=sum(entry.is_deep for entry in facts.values()),
        facts=facts,
    )


def _with_range(rule: PixelRule, dataset: Dataset, facts: dict[str, ImageFacts]) -> PixelRule:
    """Settle `levels=auto` by the training images, or by all images if none of those is deep."""
    ranges = {path: entry.value_range for path, entry in facts.items() if entry.value_range}
    if rule.levels != "auto" or not ranges:
        return rule
    training_ranges = []
    if "train" in dataset.splits:
        training_ranges = [ranges[path] for path in dataset.splits["train"].file_names if path in ranges]
    return replace(rule, levels=dataset_range(training_ranges or list(ranges.values())))


def _with_upright_labels(records: Records, facts: dict[str, ImageFacts], choice: str) -> tuple[Records, list[Problem]]:
    """Turn the labels that were drawn on a rotated photo's stored pixels. `choice` is the key `orientation`."""
    turns, problems = [], []
    images = zip(records.file_names, records.sizes.tolist(), records.object_counts, strict=True)
    for path, (height, width), object_count in images:
        turn, problem = _place_labels(path, (width, height), facts.get(path), choice)
        turns.append(turn)
        if problem is None:
            continue
        if problem.kind == "unclear-orientation" and not object_count:
            continue  # there is no label that could lie the wrong way
        problems.append(problem)
    return turn_upright(records, turns), problems


def _place_labels(path: str, labelled: Size, facts: ImageFacts | None, choice: str) -> tuple[int, Problem | None]:
    """Return the EXIF orientation by which an image's labels must be turned, and what there is to say of them."""
    if facts is None:
        return 1, None
    upright_fit, stored_fit = fits(labelled, facts.stored_size, facts.orientation)
    if upright_fit == stored_fit == MISFIT:
        return 1, Problem("wrong-size", path, describe_misfit(labelled, facts.stored_size, facts.orientation))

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
        width, height = facts.stored_size
        message = f"the file is {width}x{height}, and its labels were made for {labelled[0]}x{labelled[1]}."
        return 1, Problem("resized-image", path, message)
    return 1, None


def _check_levels(source: str, rule: PixelRule, facts: dict[str, ImageFacts]) -> Iterator[Problem]:
    """Find a range that has no effect, and the images that it leaves nearly flat."""
    if isinstance(rule.levels, str):
        return
    setting = f"dataloader.dataset.levels={rule.keys()['levels']}"
    if facts and not any(entry.is_deep for entry in facts.values()):
        yield Problem("levels", source, f"{setting} changes nothing, since every image has 8 bits.")
    for path, entry in facts.items():
        if entry.value_range is None:
            continue
        low, high = entry.value_range
        if low < high and greys(entry.value_range, rule.levels) < FEWEST_GREYS:
            finding = f"its values run from {low:.6g} to {high:.6g}, so {setting} leaves it flat."
            yield Problem("levels", path, f"{finding} Set another range, or per-image.")
