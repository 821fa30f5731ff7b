"""Trying the user's transform before the first step, so that a run does not fail on it hours in."""

from contextlib import closing, suppress

import numpy as np

from memdet.data.annotations.records import Records
from memdet.data.augmentation.base import BaseAugmentation
from memdet.data.augmentation.custom import EXTRA_KEY
from memdet.data.loading.loader import train_batches
from memdet.data.loading.tiles import Tiling
from memdet.errors import DataError

IMAGES = 4
SAMPLES = 16
SAMPLES_WITHOUT_OBJECTS = 4


def try_extra(records: Records, augmentation: BaseAugmentation, tiling: Tiling | None, masks: bool) -> list[str]:
    """Run the transform on a few images, and on the same with no objects. Return notes for the user."""
    densest_first = np.argsort(-records.object_counts, kind="stable")
    stride = max(len(records) // IMAGES, 1)
    image_count = 1 if tiling else IMAGES  # a tiled image is large, and gives many samples
    few = records.select(densest_first[::stride][:image_count])
    without_objects = few.with_objects(np.zeros(len(few.boxes), np.bool_))

    def images(records: Records, count: int) -> list[bytes]:
        stream = train_batches(records, augmentation, total_batch_size=count, seed=0, masks=masks, tiling=tiling)
        with closing(stream):
            return [sample.image.numpy().tobytes() for sample in next(stream)]

    with suppress(DataError):  # an image that cannot be read is training's to report, or to skip
        first = images(few, SAMPLES)
        images(without_objects, SAMPLES_WITHOUT_OBJECTS)
        if images(few, SAMPLES) != first:
            return [
                f"Warning: {EXTRA_KEY} gives other images for the same seed, so this run cannot be repeated or "
                "resumed exactly. Make a pipeline once, outside the function, and draw from its `rng` argument."
            ]
    return []
