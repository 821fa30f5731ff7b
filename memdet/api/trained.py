"""What `evaluate` and `audit` share: opening a trained model, and predicting labelled images under a progress bar."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from rich.console import Console
from rich.progress import Progress

from memdet.config.files import run_registration
from memdet.config.overrides import parse_overrides
from memdet.config.selection import PathOrName
from memdet.data.options import PREFIX, DatasetOptions
from memdet.errors import InputError
from memdet.evaluation.evaluate import OnImage
from memdet.inference.detector import Detector
from memdet.inference.opening import Overrides
from memdet.inference.predictor import ImageResult
from memdet.jobs.detectron2.catalog import know_catalog_names

logger = logging.getLogger(__name__)


def open_detector(
    run: PathOrName | Detector,
    *,
    val_data: PathOrName | Sequence[PathOrName] | None,
    weights: str | None,
    device: str,
    overrides: Overrides,
    tile_size: int | None,
    register: PathOrName | None,
) -> tuple[Detector, dict[str, Any]]:
    """Return the detector, and those keys of `dataloader.dataset` that the caller has changed."""
    know_catalog_names()
    if register is not None:
        run_registration(register)
    overrides = parse_overrides(overrides)
    dataset_keys = {}
    for field in fields(DatasetOptions):
        if PREFIX + field.name in overrides:
            dataset_keys[field.name] = overrides.pop(PREFIX + field.name)
    if val_data:
        dataset_keys["val_data"] = val_data

    if not isinstance(run, Detector):
        run = Detector.load(run, weights=weights, device=device, overrides=overrides, tile_size=tile_size)
    elif weights or overrides or device != "auto" or tile_size is not None:
        raise InputError("This detector is loaded already. Give weights, device, overrides and tile_size to its load.")
    return run, dataset_keys


@contextmanager
def watching(description: str, total: int, skipped: list[str]) -> Iterator[OnImage]:
    """Yield a function to call for each image. It moves a progress bar, and adds any error to `skipped`."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(description, total=total)

        def on_image(index: int, result: ImageResult) -> None:
            progress.advance(task)
            if result.error is not None:
                skipped.append(str(result.error))
                logger.warning("memdet: skipped %s", result.error)

        yield on_image
