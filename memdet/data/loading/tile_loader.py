"""The endless stream of training tiles.

Decoding a huge image takes far longer than cutting a tile. As the order is known in advance, one task decodes an image
and renders its tiles of the coming steps. So what waits in RAM is tiles, and a worker holds one image at a time.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count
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
from memdet.data.loading.tiles import Tile, TiledImage, Tiling, cell_counts, tile_counts
from memdet.data.loading.workers import WorkerPool
from memdet.data.transforms import Augmentation
from memdet.structures import Sample

LEAD_TILES = 64  # how long before its first tile a worker is given an image
DETAIL = 2  # a tile keeps up to so many times the input's pixels on a side, for augmentations that enlarge
DECODING_BYTES_PER_PIXEL = 8  # Pillow's four, and a turned or converted copy


class _Task(NamedTuple):
    step: int
    position: int
    epoch: int
    image: int
    tile: Tile
    visit: int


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
        self._records, self._counts, self._bad_images = records, tile_counts(records, tiling), bad_images
        self._cells = cell_counts(records, tiling)
        self._batch_size, self._seed = total_batch_size, seed
        self._render = partial(_render_visit, tiling, augmentation, seed, masks)

    def steps(
        self, start_step: int, rank: int, world_size: int, num_workers: int, context: Any
    ) -> Generator[list[Sample], None, None]:
        """Yield this rank's tiles of each step."""
        tasks = self._tasks(start_step * self._batch_size)
        lead = 1 + (math.ceil(LEAD_TILES / self._batch_size) if num_workers else 0)
        horizon = lead + math.ceil(LANES * VISIT_TILES / self._batch_size)  # a whole visit lies within it
        coming: deque[list[_Task]] = deque()
        waiting: dict[tuple[int, int], list[_Task]] = defaultdict(list)
        started: dict[_Task, Callable[[], _Visit]] = {}
        with ExitStack() as stack:
            pool = stack.enter_context(closing(WorkerPool(self._render, num_workers, context))) if num_workers else None

            def start(visit: list[_Task]) -> Callable[[], _Visit]:
                if pool:
                    return pool.submit(self._records[visit[0].image], visit).result
                done = self._render(self._records[visit[0].image], visit)
                return lambda: done

            while True:
                while len(coming) < horizon:
                    # Tiles cost alike, and in this way a lane's images mostly go to one rank.
                    coming.append([next(tasks) for _ in range(self._batch_size)][rank::world_size])
                    for task in coming[-1]:
                        waiting[task.epoch, task.visit].append(task)
                for task in (task for ahead in range(lead) for task in coming[ahead]):
                    if task not in started:
                        visit = waiting.pop((task.epoch, task.visit))
                        started |= dict.fromkeys(visit, start(visit))
                yield [self._take(task, started.pop(task)()) for task in coming.popleft()]

    def _tasks(self, first: int) -> Iterator[_Task]:
        totals = self._counts.sum(1)
        first_epoch, skipped = divmod(first, int(totals.sum()))
        places = count(first)
        for epoch in count(first_epoch):
            for row in tile_order(self._seed, epoch, totals)[skipped if epoch == first_epoch else 0 :]:
                image, number, visit = row.tolist()
                tile = self._tile(image, number, epoch)
                yield _Task(*divmod(next(places), self._batch_size), epoch, image, tile, visit)

    def _tile(self, image: int, number: int, epoch: int) -> Tile:
        ends = self._counts[image].cumsum()
        number %= int(ends[-1])
        level, taken, cells = int(ends.searchsorted(number, "right")), int(ends[0]), int(self._cells[image])
        if level == 0 and taken < cells:  # spread over the image, and moving on in each epoch until all are seen
            return Tile(0, (number * cells // taken + epoch) % cells)
        return Tile(level, number)

    def _take(self, task: _Task, visit: _Visit) -> Sample:
        spares = None
        while isinstance(visit, ImageError):
            self._bad_images.meet(visit)
            spares = spares or iter(spare_images(self._seed, task.step, task.position, len(self._records)))
            if (spare := next(spares, None)) is None:
                raise self._bad_images.none_left("training")
            task = task._replace(image=spare, tile=self._tile(spare, task.tile.cell, task.epoch))
            visit = self._render(self._records[spare], [task])
        return replace(visit.pop(task), seed=sample_seed(self._seed, task.step, task.position))


def decoding_bytes(records: Records) -> int:
    """Return the RAM that it takes to decode the largest image. Its header says how deep its pixels are."""
    pixels, value_bytes = records.sizes.prod(1), 0
    with suppress(ImageError), open_image(records.file_names[int(pixels.argmax())]) as source:  # loading reports it
        value_bytes = source.value_bytes
    return int(pixels.max()) * (DECODING_BYTES_PER_PIXEL + value_bytes)


def loading_bytes(image_bytes: int, augmentation: Augmentation, total_batch_size: int) -> tuple[int, int]:
    """Return the most RAM that loading an image takes, and the most that tiles take while they wait for their step."""
    tile_bytes = 3 * math.prod(augmentation.largest_output())
    waiting = (LANES + 1) * VISIT_TILES + LEAD_TILES + 2 * total_batch_size
    return image_bytes + 2 * VISIT_TILES * tile_bytes, waiting * tile_bytes  # a visit is pickled to be sent


def _render_visit(
    tiling: Tiling, augmentation: Augmentation, seed: int, masks: bool, record: Record, tasks: list[_Task]
) -> _Visit:
    try:
        image = TiledImage(record, tiling, DETAIL * max(augmentation.largest_output()))
    except ImageError as error:
        return error
    rendered = {}
    for task in tasks:
        window = image.window(task.tile, **window_rngs(seed, task.step, task.position, task.epoch, task.image))
        # A mosaic joins tiles of one image, since decoding three more would cost far more than the step.
        rng = mosaic_rng(seed, task.step, task.position)
        cells = mosaic_partners(augmentation, rng, image.cell_count)
        partners = [image.cut(image.window(Tile(0, cell), rng, rng)) for cell in cells]
        augment: Callable[..., Any] = partial(augmentation, partners=partners) if partners else augmentation
        rngs = augmentation_rngs(seed, task.step, task.position)
        rendered[task] = augment(image.cut(window, task.tile.level), masks=masks, **rngs)
    return rendered
