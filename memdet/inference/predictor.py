"""Images through a model in batches, in their own order and in level memory."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memdet.data.images.reading import Pixels, read_record_image
from memdet.data.loading.tiles import Tiling
from memdet.errors import DataError, InputError, MemdetError
from memdet.execution import Execution
from memdet.inference.onnx_model import OnnxModel
from memdet.inference.prediction import resize_for_model, to_original_pixels
from memdet.inference.tiles import TileResult, merge, places_in
from memdet.memory.limit import capped, is_out_of_memory
from memdet.models.protocol import DetectionModel
from memdet.structures import Array, BoxMasks, ImageMasks, Instances, Sample

Source = tuple[str | None, Callable[[], Pixels]]  # the file, or None for an image in memory, and how to read it

BATCH_PIXELS, GPU_BATCH_SIZES = 4 * 1024**2, (2, 16)
WINDOW_BATCHES = 4  # so many batches of images are sorted by size at a time
THREADS = 4  # they decode, resize and paste masks; Pillow and NumPy release the GIL for that
NO_OBJECTS = Instances(torch.empty(0, 4), torch.empty(0, dtype=torch.int64))

logger = logging.getLogger(__name__)


class NotFiniteError(MemdetError):
    """The model's outputs for an image hold NaN or infinity."""


@dataclass(frozen=True)
class ImageResult:
    file: str | None
    size: tuple[int, int] = (0, 0)  # height and width
    prediction: Instances | None = None  # None if the image cannot be read
    error: MemdetError | None = None
    resized: Tensor | None = None  # until it is predicted


class Predictor:
    """Runs a model that is in eval mode. With `retry_in_fp32`, it leaves half precision for good at the first NaN.

    `limit_bytes` caps the card's reserved memory, only while a batch is on it.
    """

    def __init__(
        self,
        model: DetectionModel | OnnxModel,
        execution: Execution,
        *,
        retry_in_fp32: bool = True,
        tiling: Tiling | None = None,
        antialias: bool = True,
        limit_bytes: int | None = None,
    ) -> None:
        self.antialias = antialias
        self.model, self.execution, self.tiling, self._retry_in_fp32 = model, execution, tiling, retry_in_fp32
        self._limit_bytes = limit_bytes
        self._batch_size = 1  # of the current run, which halves it when memory runs out

    @property
    def default_batch_size(self) -> int:
        """One image already fills a CPU's cores, and more would only overflow its caches."""
        if self.execution.target.device == "cpu":
            return 1
        height, width = self.model.largest_input()
        return min(max(BATCH_PIXELS // (height * width), GPU_BATCH_SIZES[0]), GPU_BATCH_SIZES[1])

    def run(
        self, sources: Iterable[Source], batch_size: int | None = None, threshold: float = 0.0
    ) -> Iterator[ImageResult]:
        """Yield an outcome for each image. With a batch of 1, an image is taken only when its outcome is asked for."""
        batch_size = self.default_batch_size if batch_size is None else batch_size
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"The batch size is {batch_size!r}, but must be a whole number of at least 1.")
        pool, self._batch_size = ThreadPoolExecutor(THREADS, "memdet-predict"), batch_size
        try:
            if self.tiling:
                for file, pixels in _decoded(iter(sources), pool, ahead=batch_size > 1):
                    yield self._through_tiles(file, pixels.pop(), self.tiling, pool, threshold)
            else:
                yield from self._in_batches(iter(sources), pool, partial(_finish, threshold=threshold))
        finally:
            pool.shutdown(cancel_futures=True)

    def _through_tiles(
        self, file: str | None, pixels: Pixels | DataError, tiling: Tiling, pool: ThreadPoolExecutor, threshold: float
    ) -> ImageResult:
        if isinstance(pixels, DataError):
            return ImageResult(file, error=pixels)
        size = pixels.shape[0], pixels.shape[1]
        places, sightings, error = places_in(*size, tiling), [], None
        try:
            for (x0, y0, x1, y1), _ in places:
                self._input_size(f"{file or 'An image'}, in a tile", y1 - y0, x1 - x0)
        except DataError as refusal:
            return ImageResult(file, error=refusal)
        crops = (np.s_[y0:y1, x0:x1] for (x0, y0, x1, y1), _ in places)
        sources = ((file or "an image", partial(pixels.__getitem__, crop)) for crop in crops)
        for place, (tile, found) in zip(places, self._in_batches(sources, pool, lambda *pair: pair), strict=True):
            sightings.append(TileResult.of(found, tile.resized.shape[1:], place, size))
            error = error or _fault(file, found)
        return ImageResult(file, size, merge(sightings, size, threshold), error)

    def _in_batches(
        self, sources: Iterator[Source], pool: ThreadPoolExecutor, finish: Callable[[ImageResult, Instances], Any]
    ) -> Iterator[Any]:
        """Yield what `finish` makes of each image and its detections, or the outcome of one that cannot be read."""
        for window in self._windows(sources, self._batch_size, pool):
            finished: dict[int, Future[Any]] = {}
            for waiting in self._same_size(window):
                while batch := waiting[: self._batch_size]:
                    if (found := self._detect_if_it_fits([window[index] for index in batch])) is None:
                        self._batch_size = len(batch) // 2
                        logger.debug("Out of memory with %d images: going on with %d.", len(batch), self._batch_size)
                        continue
                    for index, detections in zip(batch, found, strict=True):
                        finished[index] = pool.submit(finish, window[index], detections)
                    del waiting[: len(batch)]
            yield from (finished[at].result() if at in finished else unread for at, unread in enumerate(window))

    def _windows(
        self, sources: Iterator[Source], batch_size: int, pool: ThreadPoolExecutor
    ) -> Iterator[list[ImageResult]]:
        """Yield resized images, a few batches at a time, while the next are decoded."""

        def start_reading() -> list[Future[ImageResult]]:
            reading = []
            for file, read in islice(sources, WINDOW_BATCHES * batch_size):
                reading.append(pool.submit(self._load, file, read))
                if file is None:
                    wait(reading[-1:])  # its owner may close it, or reuse its buffer, as soon as we ask for another
            return reading

        if batch_size == 1:
            yield from ([self._load(*source)] for source in sources)
            return
        following = start_reading()
        while current := following:
            following = start_reading()
            yield [image.result() for image in current]

    def _load(self, file: str | None, read: Callable[[], Pixels]) -> ImageResult:
        try:
            pixels = read()
            size = pixels.shape[0], pixels.shape[1]
            input_size = self._input_size(file or "An image", *size)
        except DataError as error:
            return ImageResult(file, error=error)
        return ImageResult(file, size, resized=resize_for_model(pixels, input_size, self.antialias))

    def _input_size(self, name: str, height: int, width: int) -> tuple[int, int]:
        try:
            return self.model.input_size(height, width)
        except DataError as error:  # an export of fixed shape refuses other proportions
            raise DataError(f"{name}: {error}") from None

    def _same_size(self, images: Sequence[ImageResult]) -> Iterable[list[int]]:
        """Group the images that can share a pass without changing each other's result."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, image in enumerate(images):
            if image.resized is not None:
                groups[self.model.batch_key(Sample(image.resized, NO_OBJECTS))].append(index)
        return groups.values()

    def _detect_if_it_fits(self, batch: Sequence[ImageResult]) -> list[Instances] | None:
        """Return None if memory ran out, and a smaller batch is left to try."""
        try:
            with self._capped():
                return self._detect([image.resized for image in batch if image.resized is not None])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) > 1:
                return None
            error.args = (f"while evaluating {batch[0].file or 'an image'}: {error}",)
            error.file_name = batch[0].file  # type: ignore[attr-defined]
            raise

    def _capped(self) -> AbstractContextManager[None]:
        return nullcontext() if self._limit_bytes is None else capped(self.model.device.index, self._limit_bytes)

    def _detect(self, images: Sequence[Tensor]) -> list[Instances]:
        target = self.execution.target
        with torch.no_grad(), target.autocast(self.model.device):
            found = self.model.detect(images, self.execution)
        found = _to_host(found)
        if target.precision == "fp32" or not self._retry_in_fp32 or all(map(Instances.is_finite, found)):
            return found
        logger.warning("The model's outputs hold NaN in %s, so prediction goes on in fp32.", target.precision)
        exact = replace(target, precision="fp32", attention="folded")  # the Triton kernel is for half precision
        self.execution = replace(self.execution, target=self.model.checked_target(exact))
        return self._detect(images)


def record_sources(records: Iterable[Mapping[str, Any]]) -> Iterator[Source]:
    return ((record["file_name"], partial(read_record_image, record)) for record in records)


def predict_records(
    model: DetectionModel,
    records: Sequence[Mapping[str, Any]],
    execution: Execution,
    *,
    on_image: Callable[[ImageResult], object] = lambda outcome: None,
    batch_size: int | None = None,
    tiling: Tiling | None = None,
) -> list[Instances | None]:
    """Predict for validation; None for an image that cannot be read. The model keeps its mode and its precision."""
    modes = {module: module.training for module in model.modules()}
    # Its memory is planned for this precision.
    predictor = Predictor(model.eval(), execution, retry_in_fp32=False, tiling=tiling)
    predictions, faults = [], 0
    try:
        for outcome in predictor.run(record_sources(records), batch_size):
            predictions.append(outcome.prediction)
            faults += isinstance(outcome.error, NotFiniteError)
            on_image(outcome)
    finally:
        for module, training in modes.items():
            module.training = training
    if faults:
        advice = "The run is diverging (lower optimizer.lr), or half precision fails here (train.amp.enabled=False)."
        logger.warning(
            "The outputs hold NaN on %d of %d images, which lowers the scores. %s", faults, len(records), advice
        )
    return predictions


def _decoded(sources: Iterator[Source], pool: ThreadPoolExecutor, ahead: bool) -> Iterator[tuple[str | None, Any]]:
    """Yield each image in a list: taken out, it can be freed. With `ahead`, the next file decodes meanwhile."""

    def decode(read: Callable[[], Pixels]) -> list[Pixels | DataError]:
        try:
            return [read()]
        except DataError as error:
            return [error]

    started = ((file, pool.submit(decode, read)) for file, read in sources)
    current = next(started, None)
    while current:
        file, pixels = current[0], current[1].result()
        following = next(started, None) if ahead and file else None
        yield file, pixels
        current = following or next(started, None)


def _to_host(batch: Sequence[Instances]) -> list[Instances]:
    """Return a batch's detections as NumPy arrays, best first.

    The whole batch is fetched in one copy, since each copy waits for the card.
    """
    for found in batch:
        _require_detections(found)
    tensors = [array for found in batch for array in found.arrays() if isinstance(array, Tensor)]
    pieces: Iterator[Tensor] = iter(())
    if tensors:
        joined = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu()  # exact for classes under 2²⁴
        pieces = iter(joined.split([tensor.numel() for tensor in tensors]))

    def fetch(array: Array) -> Array:
        if isinstance(array, Tensor):
            return next(pieces).view(array.shape).numpy()
        return np.asarray(array, np.float32)

    on_host = []
    for found in batch:
        found = found.map_arrays(fetch)
        found = replace(found, classes=found.classes.astype(np.int64))
        on_host.append(found[np.argsort(-found.scores, kind="stable")])
    return on_host


def _require_detections(found: Instances) -> None:
    """Refuse what a user's own `detect` may get wrong, before it becomes an obscure error further on."""
    if not isinstance(found, Instances) or found.scores is None:
        raise InputError("The model's detect must return Instances(boxes=..., classes=..., scores=...) for each image.")
    count = len(found)
    shapes = {"boxes": (count, 4), "classes": (count,), "scores": (count,), "corners": (count, 4, 2)}
    for name, column in found.columns().items():
        if name in shapes and np.shape(column) != shapes[name]:
            raise InputError(
                f"The model's detect returned {name} of shape {tuple(np.shape(column))}, not {shapes[name]}."
            )
    if found.masks is None:
        return
    if not isinstance(found.masks, BoxMasks | ImageMasks) or len(found.masks) != count:
        raise InputError(
            f"The model's detect must return BoxMasks or ImageMasks with one mask for each of its {count} boxes."
        )


def _finish(image: ImageResult, found: Instances, threshold: float) -> ImageResult:
    assert image.resized is not None
    prediction = to_original_pixels(found, (image.resized.shape[1], image.resized.shape[2]), image.size, threshold)
    return ImageResult(image.file, image.size, prediction, _fault(image.file, found))


def _fault(file: str | None, found: Instances) -> NotFiniteError | None:
    cause = f"{file or 'An image'}: the model's outputs hold NaN or infinite values."
    return None if found.is_finite() else NotFiniteError(cause)
