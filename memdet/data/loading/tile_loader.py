"""The endless stream of training tiles.

Decoding a huge image takes far longer than cutting a tile from it. As the order of the tiles is known in advance, one
task, a *visit*, decodes an image and renders several of its tiles for the coming steps. So what waits in RAM is tiles,
and a worker holds one image at a time.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from typing import Any, NamedTuple

from memdet.data.annotations.records import Record, Records
from memdet.data.augmentation.base import mosaic_partners
from memdet.data.images.reading import ImageError, open_image
from memdet.data.loading.bad_images import BadImages
from memdet.data.loading.sampling import (
    LANES,
    VISIT_TILES,
    augmentation_rngs,
    mosaic_rng,
    sample_seed,
    spare_images,
    tile_order,
    window_rngs,
)
from memdet.data.loading.tiled_image import Tile, TiledImage
from memdet.data.loading.tiles import Tiling, cell_counts, tile_counts
from memdet.data.loading.workers import WorkerPool
from memdet.data.transforms import Augmentation
from memdet.structures import Sample

LEAD_TILES = 64  # how many tiles before its first one is due a worker is given an image
DETAIL = 2  # a tile keeps up to so many times the input's pixels on a side, for augmentations that enlarge
DECODING_BYTES_PER_PIXEL = 8  # Pillow's four, and a turned or converted copy


class _Task(NamedTuple):
    """One tile to render."""

    step: int
    position: int  # in the step's total batch
    epoch: int
    image: int
    tile: Tile
    visit: int  # its number within the epoch


_Visit = dict[_Task, Sample] | ImageError


class TileLoader:
    def __init__(
        self,
        records: Records,
        tiling: Tiling,
        augmentation: Augmentation,
        total_batch_size: int,
        seed: int,
        masks: bool,
        bad_images: BadImages,
    ) -> None:
        self._records = records
        self._counts = tile_counts(records, tiling)  # (images, levels)
        self._cells = cell_counts(records, tiling)  # (images,)
        self._batch_size = total_batch_size
        self._seed = seed
        self._bad_images = bad_images
        self._render = partial(_render_visit, tiling, augmentation, seed, masks)

    def steps(
        self, start_step: int, rank: int, world_size: int, num_workers: int, context: Any
    ) -> Generator[list[Sample], None, None]:
        """Yield this rank's tiles of each step, in NumPy arrays."""
        tasks = self._tasks(start_step * self._batch_size)
        lead_steps = 1  # the visits of so many steps are under way
        if num_workers:
            lead_steps += math.ceil(LEAD_TILES / self._batch_size)
        # So many steps are planned that each visit is known in full when it starts.
        planned_steps = lead_steps + math.ceil(LANES * VISIT_TILES / self._batch_size)

        coming: deque[list[_Task]] = deque()  # by step
        waiting: dict[tuple[int, int], list[_Task]] = defaultdict(list)  # by epoch and visit, until that starts
        started: dict[_Task, Callable[[], _Visit]] = {}  # each returns its task's visit, when that is done
        with ExitStack() as stack:
            pool = None
            if num_workers:
                pool = stack.enter_context(closing(WorkerPool(self._render, num_workers, context)))
            while True:
                while len(coming) < planned_steps:
                    # Tiles cost alike, and in this way a lane's images mostly go to one rank.
                    share = list(islice(tasks, self._batch_size))[rank::world_size]
                    coming.append(share)
                    for task in share:
                        waiting[task.epoch, task.visit].append(task)
                for task in chain.from_iterable(islice(coming, lead_steps)):
                    if task not in started:
                        visit = waiting.pop((task.epoch, task.visit))
                        started |= dict.fromkeys(visit, self._start(visit, pool))
                yield [self._take(task, started.pop(task)()) for task in coming.popleft()]

    def _start(self, visit: list[_Task], pool: WorkerPool | None) -> Callable[[], _Visit]:
        record = self._records[visit[0].image]
        if pool is not None:
            return pool.submit(record, visit).result
        done = self._render(record, visit)
        return lambda: done

    def _tasks(self, first: int) -> Iterator[_Task]:
        """Yield every tile of the run, from the one with this number on."""
        tiles_per_image = self._counts.sum(1)
        first_epoch, skipped = divmod(first, int(tiles_per_image.sum()))
        places = count(first)
        for epoch in count(first_epoch):
            for row in tile_order(self._seed, epoch, tiles_per_image)[skipped:]:
                image, number, visit = row.tolist()
                step, position = divmod(next(places), self._batch_size)
                yield _Task(step, position, epoch, image, self._tile(image, number, epoch), visit)
            skipped = 0

    def _tile(self, image: int, number: int, epoch: int) -> Tile:
        """Return an image's tile with this number. The finest tiles come first, and then each coarser level's."""
        level_ends = self._counts[image].cumsum()
        number %= int(level_ends[-1])
        level = int(level_ends.searchsorted(number, "right"))
        taken, cells = int(level_ends[0]), int(self._cells[image])
        if level == 0 and taken < cells:
            # Only some cells are taken. They are spread over the image, and move on in each epoch until all are seen.
            return Tile(0, (number * cells // taken + epoch) % cells)
        return Tile(level, number)

    def _take(self, task: _Task, visit: _Visit) -> Sample:
        """Take a tile out of its visit. If the image cannot be read, render a tile of another in its place."""
        if not isinstance(visit, ImageError):
            return visit.pop(task)
        self._bad_images.meet(visit)
        for spare in spare_images(self._seed, task.step, task.position, len(self._records)):
            task = task._replace(image=spare, tile=self._tile(spare, task.tile.cell, task.epoch))
            visit = self._render(self._records[spare], [task])
            if not isinstance(visit, ImageError):
                return visit[task]
            self._bad_images.meet(visit)
        raise self._bad_images.none_left("training")


def decoding_bytes(records: Records) -> int:
    """Return the RAM that it takes to decode the largest image. Its header says how deep its pixels are."""
    pixels = records.sizes.prod(1)
    largest_file = records.file_names[int(pixels.argmax())]
    value_bytes = 0
    with suppress(ImageError), open_image(largest_file) as source:  # if it cannot be read, loading will say so
        value_bytes = source.value_bytes
    return int(pixels.max()) * (DECODING_BYTES_PER_PIXEL + value_bytes)


def loading_bytes(image_bytes: int, augmentation: Augmentation, total_batch_size: int) -> tuple[int, int]:
    """Return the most RAM that loading an image takes, and the most that tiles take while they wait for their step."""
    tile_bytes = 3 * math.prod(augmentation.largest_output())
    visit_bytes = 2 * VISIT_TILES * tile_bytes  # twice, because a visit is pickled to be sent
    waiting_tiles = (LANES + 1) * VISIT_TILES + LEAD_TILES + 2 * total_batch_size
    return image_bytes + visit_bytes, waiting_tiles * tile_bytes


def _render_visit(
    tiling: Tiling, augmentation: Augmentation, seed: int, masks: bool, record: Record, tasks: list[_Task]
) -> _Visit:
    """Decode one image, and cut and augment these tiles of it. This is what a worker runs."""
    detail = DETAIL * max(augmentation.largest_output())
    try:
        image = TiledImage(record, tiling, detail, oriented=getattr(augmentation, "oriented", False))
    except ImageError as error:
        return error
    samples = {}
    for task in tasks:
        step, position = task.step, task.position
        window = image.window(task.tile, **window_rngs(seed, step, position, task.epoch, task.image))

        # A mosaic joins tiles of one image, since decoding three more would cost far more than the step.
        rng = mosaic_rng(seed, step, position)
        cells = mosaic_partners(augmentation, rng, image.cell_count)
        partners = [image.cut(image.window(Tile(0, cell), rng, rng)) for cell in cells]
        augment: Callable[..., Sample] = augmentation
        if partners:
            augment = partial(augmentation, partners=partners)

        sample = augment(image.cut(window, task.tile.level), masks=masks, **augmentation_rngs(seed, step, position))
        samples[task] = replace(sample, seed=sample_seed(seed, step, position))
    return samples
