"""The keys of a preset that follow from the data."""

import logging
import math
import sys
from dataclasses import asdict

from omegaconf import DictConfig, OmegaConf

from memdet.config.lazy import literal, target_of
from memdet.config.settings import Settings
from memdet.data.loading.tiles import Tiling, choose_tile_size, longest_object, tile_counts
from memdet.data.prepare import PreparedData, object_sides
from memdet.errors import ConfigError
from memdet.models.protocol import DataProfile

logger = logging.getLogger(__name__)


def choose_tiling(config: DictConfig, data: PreparedData, input_size: tuple[int, int]) -> Tiling | None:
    """Settle `train.tile_size` as a number or None, and return the tiling."""
    settings = Settings.of(config)
    records, size = data.splits["train"], settings.tile_size
    if isinstance(size, str):
        tested = config.train.image_size  # an augmentation may also train above it
        size, reason = choose_tile_size(records, (min(input_size[0], tested), min(input_size[1], tested)))
        if size:
            logger.info(f"The model sees tiles of {size} pixels: {reason}. train.tile_size=None shows whole images.")
    config.train.tile_size = size
    return Tiling(size, longest_object(records), settings.limit_empty_tiles) if size else None


def epoch_length(data: PreparedData, tiling: Tiling | None) -> int:
    """Return the samples in an epoch."""
    return int(tile_counts(data.splits["train"], tiling).sum()) if tiling else len(data.splits["train"])


def follow_data(
    config: DictConfig, data: PreparedData, auto: frozenset[str], tiling: Tiling | None, most_objects: int
) -> None:
    """Fill in those that are `auto`, and check the others. `most_objects` is in one sample."""
    model, train = config.model, config.train
    config.dataloader.dataset.source = literal(data.stored_source)
    for key, value in asdict(data.options).items():  # with the pixels' range, and what a name was registered with
        OmegaConf.update(config, f"dataloader.dataset.{key}", literal(value), merge=False, force_add=True)
    if "model.num_classes" not in auto and model.get("num_classes", len(data.classes)) != len(data.classes):
        raise ConfigError(
            f"model.num_classes is {model.num_classes}, but {data.source} has {len(data.classes)} classes. "
            "Leave it out: the count is taken from the data."
        )
    model.num_classes = len(data.classes)
    if model.get("masks") and not data.has_masks:
        if "model.masks" not in auto:
            raise ConfigError(f"model.masks is True, but {data.source} has boxes alone. Leave it out, or set auto.")
        model.masks = False
    if train.max_iter is None:
        images = train.epochs * epoch_length(data, tiling)
        train.max_iter = max(math.ceil(images / config.dataloader.train.total_batch_size), 1)
    sides = object_sides(data.splits["train"], (tiling or Tiling(sys.maxsize)).shares)
    chosen = {str(name) for name in model if f"model.{name!s}" not in auto}
    for note in target_of(model).adapt_to(DataProfile(most_objects, sides), model, chosen):
        logger.info(note)
