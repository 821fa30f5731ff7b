"""Trying the user's transform before the first step, so that a run does not fail on it hours in."""

from contextlib import closing, suppress

import numpy as np

from memdet.data.annotations.records import Records
from memdet.data.augmentation.base import BaseAugmentation
from memdet.data.augmentation.custom import EXTRA_KEY
from memdet.data.loading.loader import train_batches
from memdet.data.loading.tiles import Tiling
from memdet.errors import DataError

IMAGES, SAMPLES, FEW_SAMPLES = 4, 16, 4


def try_extra(records: Records, augmentation: BaseAugmentation, tiling: Tiling | None, masks: bool) -> list[str]:
    """Run it on a few images, the densest among them, and on the same with no objects. Return notes for the user."""
    by_density = np.argsort(-records.object_counts, kind="stable")
    few = records.select(by_density[:: max(len(records) // IMAGES, 1)][: 1 if tiling else IMAGES])

    def images(records: Records, count: int) -> list[bytes]:
        stream = train_batches(records, augmentation, total_batch_size=count, seed=0, masks=masks, tiling=tiling)
        with closing(stream):
            return [sample.image.numpy().tobytes() for sample in next(stream)]

    with suppress(DataError):  # an image that cannot be read is training's to report, or to skip
        first = images(few, SAMPLES)
        images(few.with_objects(np.zeros(len(few.boxes), np.bool_)), FEW_SAMPLES)
        if images(few, SAMPLES) != first:
            return [
                f"Warning: {EXTRA_KEY} gives other images for the same seed, so this run cannot be repeated or "
                "resumed exactly. Make a pipeline once, outside the function, and draw from its `rng` argument."
            ]
    return []
