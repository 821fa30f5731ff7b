"""The endless stream of training batches."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import count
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

AHEAD_PER_WORKER = 2  # images


class _Task(NamedTuple):
    record: Record
    step: int
    position: int
    partners: tuple[Record, ...] = ()  # the other images of a mosaic


class _Failure(NamedTuple):
    task: _Task
    error: ImageError


_Loaded = Sample | _Failure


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
    if tiling:
        assert isinstance(records, Records)
        loader = TileLoader(records, tiling, augmentation, total_batch_size, seed, masks, bad_images)
        with closing(loader.steps(start_step, rank, world_size, num_workers, multiprocessing_context)) as tiles:
            for step in tiles:
                yield [sample.to_tensors(pin_memory) for sample in step]
    steps = (_step_tasks(records, augmentation, step, total_batch_size, seed) for step in count(start_step))
    if world_size > 1:
        steps = (_share(tasks, augmentation, seed, rank, world_size) for tasks in steps)
    load = partial(_load, augmentation, seed, masks)
    if num_workers:
        loaded = _load_ahead(steps, WorkerPool(load, num_workers, multiprocessing_context), num_workers)
    else:
        loaded = ([load(task) for task in tasks] for tasks in steps)
    replace = partial(_replace, load, records, seed, bad_images)
    with closing(loaded):
        for batch in loaded:
            whole = [replace(item) if isinstance(item, _Failure) else item for item in batch]
            yield [sample.to_tensors(pin_memory) for sample in whole]


def _step_tasks(
    records: Sequence[Record], augmentation: Augmentation, step: int, total_batch_size: int, seed: int
) -> list[_Task]:
    tasks = []
    for position, image in enumerate(step_images(seed, step, total_batch_size, len(records))):
        partners = mosaic_partners(augmentation, mosaic_rng(seed, step, position), len(records))
        tasks.append(_Task(records[image], step, position, tuple(records[other] for other in partners)))
    return tasks


def _share(tasks: list[_Task], augmentation: Augmentation, seed: int, rank: int, world_size: int) -> list[_Task]:
    costs = []
    for record, step, position, _ in tasks:
        view = augmentation.view(record["height"], record["width"], **augmentation_rngs(seed, step, position))
        pixels = view.height * view.width / math.prod(augmentation.largest_output())
        costs.append(pixels + OBJECT_COST * len(record["annotations"]))
    return [tasks[position] for position in deal(costs, world_size)[rank]]


def _load(augmentation: Augmentation, seed: int, masks: bool, task: _Task) -> _Loaded:
    record, step, position, partners = task
    augment: Callable[..., Any] = partial(augmentation, partners=partners) if partners else augmentation
    try:
        rendered = augment(record, masks=masks, **augmentation_rngs(seed, step, position))
    except ImageError as error:
        return _Failure(task, error)
    return dataclasses.replace(rendered, seed=sample_seed(seed, step, position))


def _replace(
    load: Callable[[_Task], _Loaded], records: Sequence[Record], seed: int, bad_images: BadImages, failure: _Failure
) -> Sample:
    task = failure.task
    bad_images.meet(failure.error)
    for spare in spare_images(seed, task.step, task.position, len(records)):
        loaded = load(task._replace(record=records[spare], partners=()))
        if not isinstance(loaded, _Failure):
            return loaded
        bad_images.meet(loaded.error)
    raise bad_images.none_left("training")


def _load_ahead(
    steps: Iterator[list[_Task]], pool: WorkerPool, num_workers: int
) -> Generator[list[_Loaded], None, None]:
    """Keep the next step loading while this one trains, and more only where steps are too small to fill the workers."""
    pending: deque[list[Future[Any]]] = deque()
    with closing(pool):
        while True:
            # An empty share counts as one image, or a rank that gets none would look ahead for ever.
            while sum(len(step) or 1 for step in list(pending)[1:]) < AHEAD_PER_WORKER * num_workers:
                pending.append([pool.submit(task) for task in next(steps)])
            yield [future.result() for future in pending.popleft()]
