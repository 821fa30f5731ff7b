"""From a dataset's path or name to the checked records that a run trains and validates on."""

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
from memdet.data.problems import IMAGE_ERRORS, Problem, by_kind, heading, refuse, stopping_errors
from memdet.data.progress import waiting
from memdet.data.splits.splitting import Splitting, split_images

SMALL_OBJECT_PIXELS = 8
SMALL_SHARE_WORTH_A_WARNING = 0.01
MASKED_SHARE_FOR_A_MASK_HEAD = 0.5
# A run names one example of most kinds of problem. It lists these kinds, since each case needs its own decision.
LISTED_KINDS = ("look-alike", "class-not-labelled", "named-like-a-split")
MOST_LISTED = 10


@dataclass(frozen=True)
class PreparedData:
    """A dataset that is ready to train on, with the facts about it that the config's `auto` values need."""

    source: str  # an absolute path or a registered name
    classes: list[str]
    splits: dict[str, Records]  # always train and val; no box is empty
    has_masks: bool
    most_objects: int  # in one image of any split
    densest_file: str
    typical_long_side: int  # the training images' median, in pixels
    notes: list[str]  # what the user should be told before training
    options: DatasetOptions = DEFAULTS
    joined: tuple[str, ...] = ()  # the sources, if there are several
    on_training_images: frozenset[str] = frozenset()  # the splits in which only training images can be scored
    split_notes: tuple[str, ...] = ()  # those of `notes` that say which images are scored

    @property
    def has_test_split(self) -> bool:
        """A challenge's test images come without labels, and cannot be scored."""
        return "test" in self.splits and bool(self.splits["test"].trainable.any())

    @property
    def is_oriented(self) -> bool:
        """Whether the labels are meant as oriented boxes, and not as upright boxes or masks."""
        return self.splits["train"].is_oriented and not self.has_masks

    def describe(self) -> str:
        purposes = {"val": "validate"}
        if self.has_test_split:
            purposes["test"] = "test"
        counts = [f"{len(self.splits['train'])} images to train on"]
        for split, purpose in purposes.items():
            which = " of these" if split in self.on_training_images else ""
            counts.append(f"{len(self.splits[split])}{which} to {purpose}")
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
    if verify_images:
        survey = survey_images(dataset, strict=verify_images is True, progress=progress, share=share)
    else:
        survey = Survey(dataset, [])
    options = survey.dataset.options  # the survey has settled `levels=auto`

    problems = check_dataset(dataset, survey)
    refuse(dataset.source, stopping_errors(problems, options.skip_bad_images))

    splitting = split_images(survey)
    refuse(dataset.source, check_trainable(dataset.source, splitting.splits))  # bad images have been left out since
    train = splitting.splits["train"]
    masked_share = train.has_mask[train.trainable].mean()
    has_masks = bool(masked_share >= MASKED_SHARE_FOR_A_MASK_HEAD)
    most_objects, densest_file = max(densest(records) for records in splitting.splits.values())

    notes = list(problem_notes(problems))
    if survey.note:
        notes.append(survey.note)
    notes += split_notes(splitting)
    notes += _content_notes(train, has_masks)
    return PreparedData(
        source=dataset.source,
        classes=dataset.classes,
        splits=splitting.splits,
        has_masks=has_masks,
        most_objects=most_objects,
        densest_file=densest_file,
        typical_long_side=round(float(np.median(train.sizes.max(axis=1)))),
        notes=notes,
        options=options,
        joined=dataset.joined,
        on_training_images=frozenset(splitting.on_training_images),
        split_notes=tuple(split_notes(splitting)),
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
    sizes, size_of_image = np.unique(records.sizes, axis=0, return_inverse=True)  # most datasets have few sizes
    resized = np.array([input_size(height, width) for height, width in sizes.tolist()]).reshape(-1, 2)
    area_scale_by_size = (resized / sizes).prod(axis=1)
    area_scales = area_scale_by_size[size_of_image.ravel()][records.owners]  # (objects,)
    boxes = records.boxes
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return np.sqrt(areas * area_scales)


def split_notes(splitting: Splitting) -> list[str]:
    """Return what the user should know about which images are scored."""
    return [*problem_notes(splitting.problems), *splitting.notes]


def problem_notes(problems: list[Problem]) -> Iterator[str]:
    """Yield one note for each kind of problem, with an example or a short list."""
    for kind, group in by_kind(problems).items():
        title = heading(kind, len(group))
        if kind in IMAGE_ERRORS:
            title += ", skipped as dataloader.dataset.skip_bad_images asks"

        if len(group) == 1:
            yield f"{title}: {group[0]}"
        elif kind not in LISTED_KINDS:
            yield f"{title}, such as {group[0]}"
        else:
            lines = [f"{title}:", *map(str, group[:MOST_LISTED])]
            if len(group) > MOST_LISTED:
                lines.append(f"and {len(group) - MOST_LISTED:,} more, which `memdet check --all` lists")
            yield "\n  ".join(lines)


def _content_notes(train: Records, has_masks: bool) -> Iterator[str]:
    objects = train.with_objects(train.trainable)
    background = int((objects.object_counts == 0).sum())
    if background:
        yield f"{background:,} of {len(train):,} training images have no object, and are kept as background."
    masked = int(objects.has_mask.sum())
    total = len(objects.has_mask)
    turned = int(objects.is_turned.sum())
    is_oriented = train.is_oriented and not has_masks
    if is_oriented:
        yield f"The labels are oriented boxes: {turned:,} of {total:,} training objects are turned."
    elif turned and not has_masks:
        first_file = objects.file_name(objects.owners[objects.is_turned][0])
        yield (
            f"Only {turned:,} of {total:,} training boxes are turned, the first in {first_file}, so the labels are "
            "taken as upright boxes. To learn the angles, set model.oriented=True."
        )
    if not masked and not is_oriented:
        yield "The labels are boxes, with no masks."
    elif masked and not has_masks:
        yield f"Only {masked:,} of {total:,} training objects have a mask, so the labels are taken as boxes alone."
    elif 0 < masked < total:
        yield f"{masked:,} of {total:,} training objects have a mask. The others teach only their boxes."
