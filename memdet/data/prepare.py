"""From a path or name to checked training and validation records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.records import Records
from memdet.data.checks.labels import check_dataset, check_trainable
from memdet.data.checks.scan import Share, Survey, survey_images
from memdet.data.checks.statistics import densest
from memdet.data.datasets.catalog import Sources, read_dataset
from memdet.data.loading.workers import exit_if_reimported
from memdet.data.options import DEFAULTS, DatasetOptions
from memdet.data.problems import IMAGE_ERRORS, Problem, by_kind, heading, refuse
from memdet.data.progress import waiting
from memdet.data.splits.splitting import Splitting, split_images

SMALL_OBJECT_PIXELS = 8
SMALL_SHARE_WORTH_A_WARNING = 0.01
MASKED_SHARE_FOR_A_MASK_HEAD = 0.5
# Of most kinds of problem a run names one example. Each of these needs its own decision.
LISTED_KINDS, MOST_LISTED = ("look-alike", "class-not-labelled", "named-like-a-split"), 10


@dataclass(frozen=True)
class PreparedData:
    source: str  # an absolute path or a registered name
    classes: list[str]
    splits: dict[str, Records]  # always train and val; no box is empty
    has_masks: bool
    most_objects: int  # in one image of any split
    densest_file: str
    typical_long_side: int  # the training images' median, in pixels
    notes: list[str]
    options: DatasetOptions = DEFAULTS
    joined: tuple[str, ...] = ()  # the sources, if there are several
    on_training_images: frozenset[str] = frozenset()  # the splits in which only training images can be scored
    split_notes: tuple[str, ...] = ()  # those of `notes` that say which images are scored

    @property
    def has_test_split(self) -> bool:
        """A challenge's test images come without labels, and cannot be scored."""
        return "test" in self.splits and bool(self.splits["test"].trainable.any())

    def describe(self) -> str:
        counts = [f"{len(self.splits['train'])} images to train on"]
        for split in ("val", "test") if self.has_test_split else ("val",):
            which = " of these" if split in self.on_training_images else ""
            counts.append(f"{len(self.splits[split])}{which} to {'validate' if split == 'val' else 'test'}")
        return f"{self.source}: {', '.join(counts)}"

    @property
    def stored_source(self) -> str | list[str]:
        """What a run keeps as `dataloader.dataset.source`."""
        return list(self.joined) or self.source


def prepare_data(
    source: Sources,
    *,
    verify_images: bool | Literal["lenient"] = True,
    progress: bool = False,
    share: Share | None = None,
    **keys: Any,
) -> PreparedData:
    """Read and check a dataset for training, or raise a DataError that lists all that stops it.

    `keys` are those of `dataloader.dataset`. `share` lets one rank look at the images for all. If `verify_images` is
    `lenient`, missing or damaged images stop nothing. If it is False, none is opened, and the splits' sizes are rough.
    """
    exit_if_reimported()
    with waiting("Reading labels", progress):
        dataset = read_dataset(source, DatasetOptions.of(keys))
    survey = Survey(dataset, [])
    if verify_images:
        survey = survey_images(dataset, strict=verify_images is True, progress=progress, share=share)
    problems, options = check_dataset(dataset, survey), survey.dataset.options
    errors = [problem for problem in problems if problem.severity == "error"]
    skipped = IMAGE_ERRORS if options.skip_bad_images else ()
    refuse(dataset.source, [error for error in errors if error.kind not in skipped])

    splitting = split_images(survey)
    splits = splitting.splits
    refuse(dataset.source, check_trainable(dataset.source, splits))
    notes = [*problem_notes(problems), *([survey.note] if survey.note else []), *split_notes(splitting)]
    train = splits["train"]
    masked_share = train.has_mask[train.trainable].mean()
    has_masks = bool(masked_share >= MASKED_SHARE_FOR_A_MASK_HEAD)
    notes += _content_notes(train, has_masks)
    most_objects, densest_file = max(map(densest, splits.values()))
    long_side = round(float(np.median(train.sizes.max(1))))
    return PreparedData(
        dataset.source,
        dataset.classes,
        splits,
        has_masks,
        most_objects,
        densest_file,
        long_side,
        notes,
        options,
        dataset.joined,
        frozenset(splitting.on_training_images),
        tuple(split_notes(splitting)),
    )


def small_object_warning(records: Records, input_size: Callable[[int, int], tuple[float, float]]) -> str | None:
    """Warn if objects get too small to find, where `input_size` maps an image's height and width to the model's."""
    small = object_sides(records, input_size) < SMALL_OBJECT_PIXELS
    if not small.any() or small.mean() < SMALL_SHARE_WORTH_A_WARNING:
        return None
    return (
        f"{small.mean():.0%} of the objects ({small.sum():,} of {len(small):,}) are under {SMALL_OBJECT_PIXELS} pixels "
        "across at this input size, and will be hard to find. Raise train.image_size, or set a smaller train.tile_size."
    )


def object_sides(records: Records, input_size: Callable[[int, int], tuple[float, float]]) -> NDArray[np.float64]:
    """Return the square root of each trainable object's area, in the model's pixels."""
    records = records.with_objects(records.trainable)
    sizes, which = np.unique(records.sizes, axis=0, return_inverse=True)
    resized = np.array([input_size(height, width) for height, width in sizes.tolist()]).reshape(-1, 2)
    area_scales = (resized / sizes).prod(1)[which.ravel()][records.owners]
    boxes = records.boxes
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1) * area_scales)


def split_notes(splitting: Splitting) -> list[str]:
    return [*problem_notes(splitting.problems), *splitting.notes]


def problem_notes(problems: list[Problem]) -> Iterator[str]:
    for kind, group in by_kind(problems).items():
        if kind in LISTED_KINDS and len(group) > 1:
            lines = [f"{heading(kind, len(group))}:", *map(str, group[:MOST_LISTED])]
            if len(group) > MOST_LISTED:
                lines.append(f"and {len(group) - MOST_LISTED:,} more, which `memdet check --all` lists")
            yield "\n  ".join(lines)
            continue
        skipped = ", skipped as dataloader.dataset.skip_bad_images asks" if kind in IMAGE_ERRORS else ""
        yield f"{heading(kind, len(group))}{skipped}{', such as' if len(group) > 1 else ':'} {group[0]}"


def _content_notes(train: Records, has_masks: bool) -> Iterator[str]:
    objects = train.with_objects(train.trainable)
    if background := int((objects.object_counts == 0).sum()):
        yield f"{background:,} of {len(train):,} training images have no object, and are kept as background."
    masked, total = int(objects.has_mask.sum()), len(objects.has_mask)
    if not masked:
        yield "The labels are boxes, with no masks."
    elif not has_masks:
        yield f"Only {masked:,} of {total:,} training objects have a mask, so the labels are taken as boxes alone."
    elif masked < total:
        yield f"{masked:,} of {total:,} training objects have a mask. The others teach only their boxes."
