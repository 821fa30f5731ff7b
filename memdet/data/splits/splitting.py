"""Which images train, validate and test. `check`, `train` and `eval` all take them from here."""

from dataclasses import dataclass, field

import numpy as np

from memdet.data.annotations.records import Records
from memdet.data.checks.scan import Survey
from memdet.data.problems import IMAGE_ERRORS, Problem
from memdet.data.splits.holdout import HoldOut, hold_out, hold_out_by_name
from memdet.data.splits.leaks import find_leaks, shared_videos
from memdet.data.splits.lookalikes import Looks

PURPOSES = {"val": "validation", "test": "test"}


@dataclass
class Splitting:
    """The splits as a run uses them, and what the user should know about how they came about."""

    splits: dict[str, Records]  # no box is empty
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)  # the files, if the dataset has no validation split
    on_training_images: set[str] = field(default_factory=set)  # the splits that have nothing else to score


def split_images(survey: Survey) -> Splitting:
    """Hold images out if there is no validation split, and take those that train out of the scored splits."""
    splitting = Splitting(_usable_splits(survey))
    splits = splitting.splits
    if "train" not in splits or not splits["train"].trainable.any():
        return splitting
    if "val" not in splits or not splits["val"].trainable.any():
        _add_validation(splitting, survey)
    for split in PURPOSES:
        if split in splits and split not in splitting.on_training_images:
            _leave_out_training_images(splitting, split, survey)
    has_own_test_images = "test" in splits and "test" not in splitting.on_training_images
    if has_own_test_images and splits["val"] is not splits["train"]:
        _name_shared_with_validation(splitting, survey)
    return splitting


def without_seen_images(records: Records, is_seen: np.ndarray) -> Records | None:
    """Return the other images, or None if they hold nothing to score."""
    rest = records.select(np.flatnonzero(~is_seen))
    has_lost_all_objects = records.trainable.any() and not rest.trainable.any()
    if has_lost_all_objects or not rest:
        return None
    return rest


def _usable_splits(survey: Survey) -> dict[str, Records]:
    """Return the splits without the images that cannot be read, and without empty boxes."""
    problems = [*survey.dataset.problems, *survey.problems]
    bad_files = {problem.file for problem in problems if problem.kind in IMAGE_ERRORS}
    splits = {}
    for name, records in survey.dataset.splits.items():
        records = records.without_files(bad_files)
        if records:
            splits[name] = records.with_objects(records.has_area)
    return splits


def _add_validation(splitting: Splitting, survey: Survey) -> None:
    """Hold some training images out, or validate on the training images if none can be spared."""
    splits = splitting.splits
    train = splits["train"]
    options = survey.dataset.options
    fraction = options.val_fraction
    lack = "The validation split has no objects" if "val" in splits else "There is no validation split"
    if not fraction:
        choice = None
    elif options.group_copies:
        choice = hold_out(train, fraction, Looks.of([train], survey.thumbnails))
    else:
        choice = hold_out_by_name(train, fraction)

    if choice is None:
        splits["val"] = train
        splitting.on_training_images.add("val")
        reason = "no image can be spared" if fraction else "dataloader.dataset.val_fraction is 0"
        splitting.notes.append(
            f"{lack} and {reason}: validating on the training images, so the scores will be too high."
        )
        return
    splits["train"] = train.select(np.flatnonzero(~choice.is_held))
    splits["val"] = train.select(np.flatnonzero(choice.is_held))
    splitting.held_out = splits["val"].file_names
    splitting.notes.append(
        f"{lack}: {len(splits['val']):,} of the {len(train):,} training images are held out, the same ones in every "
        f"run (dataloader.dataset.val_fraction={fraction}).{_describe_groups(choice)}"
    )


def _describe_groups(choice: HoldOut) -> str:
    text = ""
    if choice.whole_videos:
        text += f" Each video ({choice.whole_videos:,}) stays on one side."
    if choice.cut_videos:
        text += f" Videos that cannot be spared whole ({choice.cut_videos:,}) are divided in blocks of frames."
    if choice.copies:
        text += f" Copies and look-alikes ({choice.copies:,}) stay with their originals."
    return text


def _leave_out_training_images(splitting: Splitting, split: str, survey: Survey) -> None:
    records = splitting.splits[split]
    purpose = PURPOSES[split]
    leaks = find_leaks(split, records, "train", splitting.splits["train"], survey.thumbnails)
    splitting.problems += leaks.problems
    if split == "test" or not splitting.held_out:  # a hold-out says itself where it divides a video
        splitting.problems += shared_videos(split, records, "train", splitting.splits["train"])
    if not leaks.is_identical.any():
        return
    rest = without_seen_images(records, leaks.is_identical)
    if rest is None:
        splitting.on_training_images.add(split)
        splitting.notes.append(
            f"Every labelled {purpose} image also trains: the {purpose} scores are on training images, and too high."
        )
    elif survey.dataset.options.group_copies:
        splitting.splits[split] = rest
        splitting.notes.append(
            f"{len(records) - len(rest):,} of the {len(records):,} {purpose} images also train, and are left out of "
            "the scores."
        )


def _name_shared_with_validation(splitting: Splitting, survey: Survey) -> None:
    """Name the test images that also validate, and so helped to choose the weights and the threshold.

    The model has not learned from them, so they are still scored.
    """
    test, val = splitting.splits["test"], splitting.splits["val"]
    leaks = find_leaks("test", test, "val", val, survey.thumbnails)
    splitting.problems += leaks.problems
    if leaks.is_identical.all():
        splitting.notes.append("Every test image also validates, so the test scores are no second opinion.")
