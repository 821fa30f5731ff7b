"""What a job's usual step looks like. Memory is planned for the worst step, but the usual one decides the time."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.engine.job import Job
from memdet.jobs.preset import PresetJob
from memdet.models.inputs import PATCH

# Without data the images are taken to be like COCO's.
USUAL_IMAGE_SIZE = (480, 640)
USUAL_OBJECTS = 7
# One pass stands for all, so its random draws should be usual too. From this seed on, ViTDet's drop path skips about
# the share of the blocks that it skips on average.
FIRST_SEED = 37
DRAWN_STEPS = 32
MOST_DRAWN_IMAGES = 16  # of a step, beyond which its largest hardly grows


@dataclass(frozen=True)
class Typical:
    """A job's usual image, before and after the augmentation."""

    source_size: tuple[int, int]  # height and width, of an image or of a tile
    input_size: tuple[int, int]  # as it enters the model, with its padding
    objects: int
    is_assumed: bool  # whether there was no data to go by

    @classmethod
    def of(cls, job: Job) -> "Typical | None":
        """Return None where the augmentation cannot be asked for sizes, as with another library's."""
        if not isinstance(job, PresetJob) or not hasattr(job.augmentation, "view"):
            return None
        has_data = bool(job.classes)
        if has_data:
            records = job.data.splits["train"]
            sizes = records.sizes  # (N, 2)
            if job.tiling:
                sizes = np.minimum(sizes, job.tiling.size)
            shown_shares = sizes.prod(1) / records.sizes.prod(1)  # of each image, in one of its tiles
            objects = math.ceil((records.object_counts * shown_shares).mean())
        else:
            sizes = np.array([USUAL_IMAGE_SIZE])
            objects = USUAL_OBJECTS
        height, width = np.sqrt((sizes.astype(float) ** 2).mean(0)).round().astype(int).tolist()
        return cls((height, width), _usual_input_size(job, sizes), min(objects, job.objects), not has_data)

    def samples(self, job: Job, count: int) -> list[Any]:
        """Return samples of the usual size, with the usual number of objects."""
        assert isinstance(job, PresetJob)
        usual_job = copy.copy(job)
        usual_job.objects = self.objects
        largest_height, largest_width = job.augmentation.largest_output()
        height, width = (side - PATCH / 2 for side in self.input_size)  # the job rounds up to whole patches
        shares = max(height, 1) / largest_height, max(width, 1) / largest_width
        return [replace(sample, seed=FIRST_SEED + sample.seed) for sample in usual_job.worst_samples(count, shares)]


def _usual_input_size(job: PresetJob, sizes: NDArray[np.integer]) -> tuple[int, int]:
    """Draw some steps' views as the loader would, and return a size that has their mean area."""
    rng = np.random.default_rng(0)
    images_in_a_step = min(job.settings.total_batch_size, MOST_DRAWN_IMAGES)
    drawn = []
    for step in range(DRAWN_STEPS):
        shapes = []
        for height, width in rng.choice(sizes, images_in_a_step).tolist():
            view = job.augmentation.view(height, width, rng, np.random.default_rng(step))
            shapes.append(view.canvas or (view.height, view.width))
        if job.settings.one_shape:
            drawn.append(np.max(shapes, axis=0))
        else:
            drawn.extend(shapes)
    short, long = np.sqrt((np.sort(drawn, axis=1) ** 2).mean(0)).round().astype(int).tolist()
    return short, long
