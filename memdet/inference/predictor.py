"""Running images through a model in batches, in order, and in memory that does not grow with their number.

Threads read and resize the coming images, and paste the masks of the last, while the model works on the current ones.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from memdet.data.images.reading import Pixels, read_record_image
from memdet.data.loading.tiles import Tiling, Window
from memdet.errors import DataError, InputError, MemdetError
from memdet.execution import Execution
from memdet.inference.merging import TileResult, merge
from memdet.inference.onnx_model import OnnxModel
from memdet.inference.prediction import resize_for_model, to_host, to_original_pixels
from memdet.inference.tiles import places_in
from memdet.memory.limit import capped, is_out_of_memory
from memdet.models.protocol import DetectionModel
from memdet.structures import Instances, Sample, Size

Source = tuple[str | None, Callable[[], Pixels]]  # the file, or None for an image in memory, and how to read it

# On a card, the default batch has about so many pixels, within these limits on its images.
BATCH_PIXELS = 4 * 1024**2
SMALLEST_GPU_BATCH, LARGEST_GPU_BATCH = 2, 16
WINDOW_BATCHES = 4  # so many batches of images are sorted by size at a time
THREADS = 4  # they decode, resize and paste masks; Pillow and NumPy release the GIL for that
NO_OBJECTS = Instances(torch.empty(0, 4), torch.empty(0, dtype=torch.int64))

logger = logging.getLogger(__name__)


class NotFiniteError(MemdetError):
    """The model's outputs for an image hold NaN or infinity."""


@dataclass(frozen=True)
class ImageResult:
    file: str | None
    size: Size = (0, 0)
    prediction: Instances | None = None  # in the image's own pixels; None if the image cannot be read
    error: MemdetError | None = None


@dataclass(frozen=True)
class _Loaded:
    """An image that is ready for the model."""

    file: str | None
    size: Size  # before resizing
    pixels: Tensor  # (3, height, width), resized

    @property
    def input_size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[2]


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
        limit_bytes: int | None = None,
    ) -> None:
        self.model = model
        self.execution = execution
        self.tiling = tiling
        self._retry_in_fp32 = retry_in_fp32
        self._limit_bytes = limit_bytes
        self._batch_size = 1  # of the current run, which halves it when memory runs out

    @property
    def default_batch_size(self) -> int:
        if self.execution.target.device == "cpu":
            return 1  # one image already fills a CPU's cores, and more would only overflow its caches
        height, width = self.model.largest_input()
        return min(max(BATCH_PIXELS // (height * width), SMALLEST_GPU_BATCH), LARGEST_GPU_BATCH)

    def run(
        self, sources: Iterable[Source], batch_size: int | None = None, threshold: float = 0.0, *, masks: bool = True
    ) -> Iterator[ImageResult]:
        """Yield a result for each image. With a batch of 1, an image is taken only when its result is asked for.

        Without `masks`, the model's masks are dropped before they are pasted, which saves time and memory.
        """
        if batch_size is None:
            batch_size = self.default_batch_size
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"The batch size is {batch_size!r}, but must be a whole number of at least 1.")
        self._batch_size = batch_size
        pool = ThreadPoolExecutor(THREADS, "memdet-predict")
        try:
            if self.tiling:
                for file, holder in _decoded(iter(sources), pool, ahead=batch_size > 1):
                    yield self._through_tiles(file, holder.pop(), self.tiling, pool, threshold, masks)
            else:
                yield from self._in_batches(iter(sources), pool, partial(_finish, threshold=threshold), masks)
        finally:
            pool.shutdown(cancel_futures=True)

    def _through_tiles(
        self,
        file: str | None,
        pixels: Pixels | DataError,
        tiling: Tiling,
        pool: ThreadPoolExecutor,
        threshold: float,
        masks: bool,
    ) -> ImageResult:
        """Predict on each window of one image, and merge what they find."""
        if isinstance(pixels, DataError):
            return ImageResult(file, error=pixels)
        size = pixels.shape[0], pixels.shape[1]
        places = places_in(*size, tiling)
        try:
            for (x0, y0, x1, y1), _ in places:
                self._input_size(f"{file or 'An image'}, in a tile", y1 - y0, x1 - x0)
        except DataError as refusal:
            return ImageResult(file, error=refusal)

        # A source that has a name may be read ahead, which is safe here, as the pixels are ours.
        sources = ((file or "an image", partial(_crop, pixels, place.window)) for place in places)
        detected = self._in_batches(sources, pool, lambda tile, found: (tile.input_size, found), masks)
        tiles = []
        error = None
        for place, (input_size, found) in zip(places, detected, strict=True):
            tiles.append(TileResult.of(found, input_size, place, size, threshold))
            error = error or _fault(file, found)
        return ImageResult(file, size, merge(tiles, size, threshold), error)

    def _in_batches(
        self,
        sources: Iterator[Source],
        pool: ThreadPoolExecutor,
        finish: Callable[[_Loaded, Instances], Any],
        masks: bool,
    ) -> Iterator[Any]:
        """Yield what `finish` makes of each image and its detections, or the result of one that cannot be read."""
        for window in self._windows(sources, self._batch_size, pool):
            readable = {index: image for index, image in enumerate(window) if isinstance(image, _Loaded)}
            finishing: dict[int, Future[Any]] = {}
            for group in self._by_batch_key(readable):
                detected = self._detect_all([readable[index] for index in group])
                for index, found in zip(group, detected, strict=True):
                    if not masks:
                        found = replace(found, masks=None)
                    finishing[index] = pool.submit(finish, readable[index], found)
            for index, image in enumerate(window):
                yield finishing[index].result() if index in finishing else image

    def _windows(
        self, sources: Iterator[Source], batch_size: int, pool: ThreadPoolExecutor
    ) -> Iterator[list[_Loaded | ImageResult]]:
        """Yield the images, a few batches at a time, while the next are read."""
        if batch_size == 1:
            for file, read in sources:
                yield [self._load(file, read)]
            return

        def start_reading() -> list[Future[_Loaded | ImageResult]]:
            reading = []
            for file, read in islice(sources, WINDOW_BATCHES * batch_size):
                reading.append(pool.submit(self._load, file, read))
                if file is None:
                    wait(reading[-1:])  # its owner may close it, or reuse its buffer, as soon as we ask for another
            return reading

        current = start_reading()
        while current:
            following = start_reading()
            yield [image.result() for image in current]
            current = following

    def _load(self, file: str | None, read: Callable[[], Pixels]) -> _Loaded | ImageResult:
        try:
            pixels = read()
            size = pixels.shape[0], pixels.shape[1]
            input_size = self._input_size(file or "An image", *size)
        except DataError as error:
            return ImageResult(file, error=error)
        return _Loaded(file, size, resize_for_model(pixels, input_size, self.model.antialias))

    def _input_size(self, name: str, height: int, width: int) -> Size:
        try:
            return self.model.input_size(height, width)
        except DataError as error:  # an export of fixed shape refuses other proportions
            raise DataError(f"{name}: {error}") from None

    def _by_batch_key(self, images: Mapping[int, _Loaded]) -> Iterable[list[int]]:
        """Group the indices of the images that can share a pass without changing each other's result."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, image in images.items():
            groups[self.model.batch_key(Sample(image.pixels, NO_OBJECTS))].append(index)
        return groups.values()

    def _detect_all(self, images: Sequence[_Loaded]) -> Iterator[Instances]:
        """Yield each image's detections, in as large batches as memory allows."""
        while images:
            batch = images[: self._batch_size]
            found = self._detect_if_it_fits(batch)
            if found is None:
                self._batch_size = len(batch) // 2
                logger.debug("Out of memory with %d images: going on with %d.", len(batch), self._batch_size)
                continue
            yield from found
            images = images[len(batch) :]

    def _detect_if_it_fits(self, batch: Sequence[_Loaded]) -> list[Instances] | None:
        """Return None if memory ran out, and a smaller batch is left to try."""
        try:
            with self._capped():
                return self._detect([image.pixels for image in batch])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) > 1:
                return None
            error.args = (f"while evaluating {batch[0].file or 'an image'}: {error}",)
            error.file_name = batch[0].file  # type: ignore[attr-defined]
            raise

    def _capped(self) -> AbstractContextManager[None]:
        if self._limit_bytes is None:
            return nullcontext()
        return capped(self.model.device.index, self._limit_bytes)

    def _detect(self, images: Sequence[Tensor]) -> list[Instances]:
        target = self.execution.target
        with torch.no_grad(), target.autocast(self.model.device):
            found = self.model.detect(images, self.execution)
        if isinstance(found, Instances) or len(found) != len(images):
            raise InputError("The model's detect must return a list with one Instances for each image.")
        found = to_host(found)
        if isinstance(self.model, DetectionModel) and self.model.has_outside_code:
            _require_known_classes(found, self.model.arguments["num_classes"])
        can_retry = self._retry_in_fp32 and target.precision != "fp32"
        if not can_retry or all(instances.is_finite() for instances in found):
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
    on_image: Callable[[ImageResult], object] = lambda result: None,
    batch_size: int | None = None,
    tiling: Tiling | None = None,
) -> list[Instances | None]:
    """Predict for validation, with None for an image that cannot be read. The model keeps its mode."""
    modes = {module: module.training for module in model.modules()}
    # No retry in fp32, since memory is planned for the run's own precision.
    predictor = Predictor(model.eval(), execution, retry_in_fp32=False, tiling=tiling)
    predictions = []
    images_with_nan = 0
    try:
        for result in predictor.run(record_sources(records), batch_size):
            predictions.append(result.prediction)
            images_with_nan += isinstance(result.error, NotFiniteError)
            on_image(result)
    finally:
        for module, training in modes.items():
            module.training = training
    if images_with_nan:
        logger.warning(
            f"The outputs hold NaN on {images_with_nan} of {len(records)} images, which lowers the scores. "
            "If the run is diverging, lower optimizer.lr. If half precision fails here, set train.amp.enabled=False."
        )
    return predictions


def _decoded(
    sources: Iterator[Source], pool: ThreadPoolExecutor, ahead: bool
) -> Iterator[tuple[str | None, list[Pixels | DataError]]]:
    """Yield each file with its whole image. With `ahead`, the next file is decoded meanwhile.

    The image comes in a list. Once the caller has taken it out, nothing here keeps its gigabytes alive.
    """

    def decode(read: Callable[[], Pixels]) -> list[Pixels | DataError]:
        try:
            return [read()]
        except DataError as error:
            return [error]

    started = ((file, pool.submit(decode, read)) for file, read in sources)
    current = next(started, None)
    while current:
        file, decoding = current
        holder = decoding.result()
        following = None
        if ahead and file:  # the owner of an image in memory may reuse its buffer as soon as we ask for another
            following = next(started, None)
        yield file, holder
        current = following or next(started, None)


def _require_known_classes(batch: Sequence[Instances], class_count: int) -> None:
    """A model that counts the background as a class would otherwise be scored under the wrong names."""
    for found in batch:
        unknown = found.classes[(found.classes < 0) | (found.classes >= class_count)]
        if len(unknown):
            raise InputError(
                f"The model's detect returned the class {unknown[0]}, but the classes run from 0 to {class_count - 1}. "
                "The background is not one of them."
            )


def _crop(pixels: Pixels, window: Window) -> Pixels:
    x0, y0, x1, y1 = window
    return pixels[y0:y1, x0:x1]


def _finish(image: _Loaded, found: Instances, threshold: float) -> ImageResult:
    prediction = to_original_pixels(found, image.input_size, image.size, threshold)
    return ImageResult(image.file, image.size, prediction, _fault(image.file, found))


def _fault(file: str | None, found: Instances) -> NotFiniteError | None:
    if found.is_finite():
        return None
    return NotFiniteError(f"{file or 'An image'}: the model's outputs hold NaN or infinite values.")
