"""A trained model, ready to use on images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from memdet.data.images import as_rgb, read_image
from memdet.errors import DataError, InputError, MemdetError
from memdet.execution import Execution
from memdet.models.protocol import DetectionModel
from memdet.results.hardware import choose_device, target_for
from memdet.results.image_files import image_files
from memdet.results.prediction import predict_image
from memdet.results.result import Result
from memdet.results.run import Choice, Run
from memdet.results.summary import DEFAULT_THRESHOLD, Summary, read_summaries

ImageSource = str | os.PathLike[str] | Image.Image | NDArray[np.generic]


class Detector:
    """Finds objects in files, Pillow images and arrays, and answers in each image's own pixels."""

    def __init__(
        self, model: DetectionModel, classes: Sequence[str], *, device: str = "auto", run: Run | None = None
    ) -> None:
        place = choose_device(device)
        self.model = model.eval().to(place)
        self.classes = list(classes)
        self.run = run
        self.summary: Summary | None = read_summaries(run.folder).get(run.choice or "") if run else None
        self.threshold = self.summary.threshold if self.summary else DEFAULT_THRESHOLD
        self.execution = Execution(model.checked_target(target_for(place, run.setting("train", "amp") if run else {})))

    @classmethod
    def load(cls, run: str | os.PathLike[str], *, weights: Choice | None = None, device: str = "auto") -> "Detector":
        """Load a run folder, a weights file in one, or by a preset's name its published COCO weights.

        `weights` is `best` or `final`; by default the best if the run has them. `device` is `auto`, `cpu` or `cuda:N`.
        """
        choose_device(device)  # before the weights, which can take minutes to arrive
        if isinstance(run, str) and not os.path.exists(run):
            # Presets are configs, which sit above this package.
            from memdet.config.presets import PRESETS
            from memdet.engine.pretrained import coco_detector

            if run in PRESETS:
                if weights is not None:
                    raise InputError(f"{run} is a preset with one set of COCO weights. Only a run has {weights} ones.")
                return cls(*coco_detector(run), device=device)
        opened = Run.open(run, weights)
        return cls(opened.load_model(), opened.classes, device=device, run=opened)

    def predict(self, image: ImageSource, threshold: float | None = None) -> Result:
        """Return the detections that score at least `threshold`, which defaults to `self.threshold`.

        An array is (height, width) or (height, width, channels), in RGB order.
        """
        threshold = self._checked(threshold)
        file = os.fspath(image) if isinstance(image, str | os.PathLike) else None
        if file is not None and os.path.isdir(file):
            raise InputError(f"{file} is a folder. Use predict_all for folders and lists.")
        if file is None and not isinstance(image, Image.Image | np.ndarray):
            raise InputError(
                f"predict takes a path, a Pillow image or a NumPy array, not a {type(image).__name__}. "
                "Use predict_all for folders and lists."
            )
        pixels = as_rgb(image) if file is None else read_image(file)
        try:
            prediction = predict_image(self.model, pixels, self.execution, threshold)
        except torch.OutOfMemoryError as error:
            raise MemdetError(f"The GPU ran out of memory on {file or 'an image'}. Free it, or use the CPU.") from error
        return Result.of(file, pixels.shape[:2], prediction, self.classes)

    __call__ = predict

    def predict_all(
        self, images: ImageSource | Iterable[ImageSource], threshold: float | None = None
    ) -> Iterator[Result]:
        """Yield a result for each image, as it is ready. Folders are searched to any depth.

        An image that cannot be read gives a result with an `error`, and the rest go on.
        """
        threshold = self._checked(threshold)
        single = isinstance(images, str | os.PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4
        )
        for source in [images] if single else images:  # type: ignore[union-attr]
            is_path = isinstance(source, str | os.PathLike)
            for image in image_files(Path(source)) if is_path else [source]:  # type: ignore[arg-type]
                try:
                    yield self.predict(image, threshold)  # type: ignore[arg-type]
                except DataError as error:
                    yield Result(str(image) if is_path else None, error=str(error))

    def describe(self) -> str:
        """Say which weights these are."""
        if self.run is None:
            return "the published COCO weights"
        return f"{self.run.weights_path}" + (f" (step {self.summary.step})" if self.summary else "")

    def _checked(self, threshold: float | None) -> float:
        threshold = self.threshold if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise InputError(f"The threshold is {threshold}, but scores lie between 0 and 1.")
        return threshold
