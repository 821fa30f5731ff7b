"""The endless stream of training batches.

The loader has no state. What a step holds follows from the seed and the step's number, so a run resumes exactly.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

from memdet.data.annotations.records import Record, Records
from memdet.data.augmentation.base import mosaic_partners
from memdet.data.images.reading import ImageError
from memdet.data.loading.bad_images import BadImages
from memdet.data.loading.sampling import (
    OBJECT_COST,
    augmentation_rngs,
    deal,
    mosaic_rng,
    sample_seed,
    spare_images,
    step_images,
)
from memdet.data.loading.tile_loader import TileLoader
from memdet.data.loading.tiles import Tiling
from memdet.data.loading.workers import WorkerPool, choose_workers
from memdet.data.transforms import Augmentation
from memdet.errors import DataError
from memdet.structures import Sample

__all__ = ["choose_workers", "train_batches"]

AHEAD_PER_WORKER = 2  # images that are loading beyond the current step


class _Task(NamedTuple):
    """One sample to load."""

    record: Record
    step: int
    position: int  # in the step's total batch
    partners: tuple[Record, ...] = ()  # the other images of a mosaic


class _Failure(NamedTuple):
    task: _Task
    error: ImageError


def train_batches(
    records: Sequence[Record],
    augmentation: Augmentation,
    *,
    total_batch_size: int,
    seed: int,
    masks: bool,
    start_step: int = 0,
    num_workers: int = 0,
    rank: int = 0,
    world_size: int = 1,
    pin_memory: bool = False,
    multiprocessing_context: Any = None,
    bad_images: BadImages | None = None,
    tiling: Tiling | None = None,
) -> Generator[list[Sample], None, None]:
    """Yield this rank's samples of each optimizer step from `start_step` on. Closing the generator stops the workers.

    A step's samples depend only on the records, the augmentation, the tiling, the total batch, the seed and the step.
    Where `bad_images` skips an image that cannot be read, another takes its place, so the batch keeps its size.
    """
    if not len(records):
        raise DataError("There are no images to train on.")
    bad_images = bad_images or BadImages(skip=False)
    loader: TileLoader | _ImageLoader
    if tiling:
        assert isinstance(records, Records)
        loader = TileLoader(records, tiling, augmentation, total_batch_size, seed, masks, bad_images)
    else:
        loader = _ImageLoader(records, augmentation, total_batch_size, seed, masks, bad_images)
    with closing(loader.steps(start_step, rank, world_size, num_workers, multiprocessing_context)) as steps:
        for samples in steps:
            batch = [sample.to_tensors() for sample in samples]
            if pin_memory:
                batch = [_in_pinned_memory(sample) for sample in batch]
            yield batch


def _in_pinned_memory(sample: Sample) -> Sample:
    from memdet.pinning import pinned  # which imports torch, and the workers import this module

    return replace(sample, image=pinned(sample.image), instances=sample.instances.map_arrays(pinned))


class _ImageLoader:
    """Loads whole images, each as a task of its own."""

    def __init__(
        self,
        records: Sequence[Record],
        augmentation: Augmentation,
        total_batch_size: int,
        seed: int,
        masks: bool,
        bad_images: BadImages,
    ) -> None:
        self._records = records
        self._augmentation = augmentation
        self._batch_size = total_batch_size
        self._seed = seed
        self._bad_images = bad_images
        self._load = partial(_load, augmentation, seed, masks)  # no method, or each worker would be sent the records

    def steps(
        self, start_step: int, rank: int, world_size: int, num_workers: int, context: Any
    ) -> Generator[list[Sample], None, None]:
        """Yield this rank's samples of each step, in NumPy arrays."""
        steps = (self._tasks(step, rank, world_size) for step in count(start_step))
        if num_workers:
            loaded = _load_ahead(steps, WorkerPool(self._load, num_workers, context), num_workers)
        else:
            loaded = (list(map(self._load, tasks)) for tasks in steps)
        with closing(loaded):
            for batch in loaded:
                yield [self._sample_or_spare(item) for item in batch]

    def _tasks(self, step: int, rank: int, world_size: int) -> list[_Task]:
        records = self._records
        tasks = []
        for position, image in enumerate(step_images(self._seed, step, self._batch_size, len(records))):
            partners = mosaic_partners(self._augmentation, mosaic_rng(self._seed, step, position), len(records))
            tasks.append(_Task(records[image], step, position, tuple(records[other] for other in partners)))
        if world_size == 1:
            return tasks
        shares = deal([self._cost(task) for task in tasks], world_size)
        return [tasks[position] for position in shares[rank]]

    def _cost(self, task: _Task) -> float:
        """Estimate the work that a sample gives the model, without reading its image."""
        record = task.record
        rngs = augmentation_rngs(self._seed, task.step, task.position)
        view = self._augmentation.view(record["height"], record["width"], **rngs)
        share_of_largest = view.height * view.width / math.prod(self._augmentation.largest_output())
        return share_of_largest + OBJECT_COST * len(record["annotations"])

    def _sample_or_spare(self, loaded: Sample | _Failure) -> Sample:
        """Return a loaded sample. In the place of one that failed, load another image, if the run may skip any."""
        if isinstance(loaded, Sample):
            return loaded
        task = loaded.task
        self._bad_images.meet(loaded.error)
        for spare in spare_images(self._seed, task.step, task.position, len(self._records)):
            loaded = self._load(task._replace(record=self._records[spare], partners=()))
            if isinstance(loaded, Sample):
                return loaded
            self._bad_images.meet(loaded.error)
        raise self._bad_images.none_left("training")


def _load(augmentation: Augmentation, seed: int, masks: bool, task: _Task) -> Sample | _Failure:
    """Read and augment one image. This is what a worker runs."""
    augment: Callable[..., Sample] = augmentation
    if task.partners:
        augment = partial(augmentation, partners=task.partners)
    try:
        sample = augment(task.record, masks=masks, **augmentation_rngs(seed, task.step, task.position))
    except ImageError as error:
        return _Failure(task, error)
    return replace(sample, seed=sample_seed(seed, task.step, task.position))


def _load_ahead(
    steps: Iterator[list[_Task]], pool: WorkerPool, num_workers: int
) -> Generator[list[Sample | _Failure], None, None]:
    """Keep the next step loading while this one trains, and more only where steps are too small to fill the workers."""
    pending: deque[list[Future[Any]]] = deque()

    def images_ahead() -> int:
        # An empty share counts as one image, or a rank that gets none would look ahead for ever.
        return sum(max(len(step), 1) for step in islice(pending, 1, None))

    with closing(pool):
        while True:
            while images_ahead() < AHEAD_PER_WORKER * num_workers:
                pending.append([pool.submit(task) for task in next(steps)])
            yield [future.result() for future in pending.popleft()]
