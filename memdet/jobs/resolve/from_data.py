"""The keys of one of memdet's own configs that follow from the data."""

import logging
import math
import re
import sys
from dataclasses import asdict

from memdet.config.defaults import built_in_spec
from memdet.config.draft import Change, Draft
from memdet.config.lazy import instantiate, target_of, to_plain
from memdet.data.loading.tiles import Tiling, choose_tile_size, densest_tile, longest_object, tile_counts
from memdet.data.options import PREFIX
from memdet.data.prepare import PreparedData, object_sides
from memdet.errors import ConfigError
from memdet.models.protocol import DataProfile
from memdet.models.spec import UPRIGHT_ADVICE

logger = logging.getLogger(__name__)


def dataset_keys(data: PreparedData) -> list[Change]:
    """Record where the data lies and how it was read, so that the run can read it again from any working folder."""
    changes = [Change(PREFIX + "source", data.stored_source, "This is where the data was found.")]
    for name, value in asdict(data.options).items():
        changes.append(Change(PREFIX + name, value, "This is how the data was read."))
    return changes


def tile_size(draft: Draft, data: PreparedData) -> list[Change]:
    if draft.get("train.tile_size") != "auto":
        return []
    # An augmentation may also train above the size that the model is tested at.
    height, width = instantiate(draft.config.dataloader.train.augmentation).largest_output()
    tested = draft.get("train.image_size")
    size, why = choose_tile_size(data.splits["train"], (min(height, tested), min(width, tested)))
    if not size:
        return [Change("train.tile_size", None, "These images need no tiles, so the model sees each of them whole.")]
    reason = f"The model sees tiles of {size} pixels: {why}. train.tile_size=None shows whole images."
    return [Change("train.tile_size", size, reason, announce=True)]


def tiling_and_density(draft: Draft, data: PreparedData) -> tuple[Tiling | None, int]:
    """Return the tiling, and the most objects that one image or one tile holds."""
    size = draft.get("train.tile_size")
    if not size:
        return None, data.most_objects
    limits_empty_tiles = bool(draft.get("dataloader.train.limit_empty_tiles"))
    tiling = Tiling(int(size), longest_object(data.splits["train"]), limits_empty_tiles)
    return tiling, max(densest_tile(records, tiling) for records in data.splits.values())


def classes_and_masks(draft: Draft, data: PreparedData) -> list[Change]:
    class_count = len(data.classes)
    stated = draft.get("model.num_classes")
    if "model.num_classes" not in draft.defaults and stated not in (None, class_count):
        raise ConfigError(
            f"model.num_classes is {stated}, but {data.source} has {class_count} classes. "
            "Leave it out: the count is taken from the data."
        )
    changes = [Change("model.num_classes", class_count, "The data has this many classes.")]

    if draft.get("model.masks") and not data.has_masks:
        if "model.masks" not in draft.defaults:
            raise ConfigError(f"model.masks is True, but {data.source} has boxes alone. Leave it out, or set auto.")
        changes.append(Change("model.masks", False, "The data has boxes alone."))
    return changes + _oriented(draft, data)


def _oriented(draft: Draft, data: PreparedData) -> list[Change]:
    """Labels that are oriented boxes make an oriented run, unless the user or a stored run has decided."""
    if not data.is_oriented:
        return []
    if draft.get("model.oriented") is None:
        logger.warning(
            "The labels are oriented boxes, but this model has no argument called `oriented`. "
            "It is trained and scored on the upright box around each object."
        )
        return []
    if "model.oriented" not in draft.defaults:
        return []
    spec = built_in_spec(target_of(draft.config.model))
    if spec and not spec.can_be_oriented:
        raise ConfigError(
            f"The labels of {data.source} are oriented boxes, but {draft.name} predicts only upright ones. "
            + UPRIGHT_ADVICE
        )
    reason = "The model predicts oriented boxes, as in the labels. model.oriented=False learns their upright hulls."
    return [Change("model.oriented", True, reason, announce=True)]


def length(draft: Draft, samples: int, tiling: Tiling | None) -> list[Change]:
    """Turn epochs into steps. Hours are turned into steps later, by memdet.api.length, since that takes a model."""
    if not needs_steps_from_epochs(draft):
        return []
    return [steps_from_epochs(draft, samples, "tiles" if tiling else "images")]


def needs_steps_from_epochs(draft: Draft) -> bool:
    return draft.get("train.max_iter") is None and draft.get("train.hours") is None


def steps_from_epochs(draft: Draft, samples: int, unit: str = "images") -> Change:
    epochs, batch = draft.get("train.epochs"), draft.get("dataloader.train.total_batch_size")
    steps = max(math.ceil(epochs * samples / batch), 1)
    return Change("train.max_iter", steps, f"This is {epochs:g} epochs of {samples:,} {unit}, at {batch} in a step.")


def epoch_length(data: PreparedData, tiling: Tiling | None) -> int:
    """Return the number of samples in an epoch: images, or tiles if there are tiles."""
    records = data.splits["train"]
    if tiling is None:
        return len(records)
    return int(tile_counts(records, tiling).sum())


def profile(data: PreparedData, tiling: Tiling | None, most_objects: int) -> DataProfile:
    """Gather what a model may want to know of the data."""
    windows = tiling or Tiling(sys.maxsize)  # a whole image is a tile without limit
    return DataProfile(most_objects, object_sides(data.splits["train"], windows.shares))


def model_arguments(draft: Draft, data: DataProfile) -> list[Change]:
    """Ask the model what else follows from the data, such as its anchors. It edits a plain copy of its arguments."""
    before, after = to_plain(draft.config.model), to_plain(draft.config.model)
    chosen = {name for name in before if f"model.{name}" not in draft.defaults}
    notes = target_of(draft.config.model).adapt_to(data, after, chosen)

    changes = []
    for name, value in after.items():
        if name in before and before[name] == value:
            continue
        own_notes = [note for note in notes if re.search(rf"model\.{name}\b", note)]
        reason = " ".join(own_notes) or "The model fits this to the data."
        changes.append(Change(f"model.{name}", value, reason))
    for note in notes:
        logger.info(note)
    return changes
