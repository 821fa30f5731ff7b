"""`memdet.export`: write beside the destination, check, and only then move into place."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memdet.config.selection import PathOrName
from memdet.data.images.reading import Pixels, read_image, read_pixels
from memdet.errors import InputError
from memdet.exporters import to_detectron2, to_onnx, to_transformers
from memdet.exporters.staging import staging
from memdet.files import put_in_place
from memdet.inference.detector import Detector
from memdet.inference.onnx_model import OnnxModel, require_packages
from memdet.manifest import Manifest
from memdet.models.exporting import exporter_for
from memdet.runs.layout import EXAMPLE_FILE, FORMAT_VERSION

LIBRARIES = {"transformers": to_transformers, "detectron2": to_detectron2}
PATH_KEYS = ("source", "val_data", "class_list")  # of a dataset; they mean nothing where the file goes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    files: list[Path]
    notes: list[str]  # what the check found, first


def export(
    run: PathOrName | Detector,
    format: str = "onnx",
    output: PathOrName | None = None,
    image: PathOrName | None = None,
    *,
    weights: str | None = None,
    fixed_shape: bool = False,
    dynamic_batch: bool = False,
    fp16: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Do what `memdet export` does, and check the result on `image`. `output` defaults to model.onnx, or the format."""
    if isinstance(run, Detector) and weights is not None:
        raise InputError("This detector is loaded already. Give weights to its load.")
    detector = run if isinstance(run, Detector) else Detector.load(run, weights=weights, device="cpu")
    if isinstance(model := detector.model, OnnxModel):
        raise InputError(f"{model.path} is an export already. Give the run's folder.")
    exporter = exporter_for(model if model.device.type == "cpu" else deepcopy(model).cpu())
    is_onnx = format == "onnx"
    if not is_onnx and format != exporter.library:
        formats = " or ".join(filter(None, ("onnx", exporter.library)))
        raise InputError(f"A {model.family} model cannot be exported for {format}. Use --format {formats}.")
    options = to_onnx.Options(fixed_shape, dynamic_batch, fp16)
    if not is_onnx and (given := [name for name, value in vars(options).items() if value]):
        raise InputError(f"--{given[0].replace('_', '-')} goes only with --format onnx.")
    output = Path(output or ("." if is_onnx else format)).expanduser()
    if is_onnx:
        require_packages(*to_onnx.PACKAGES)
        output = output / "model.onnx" if output.is_dir() else output
    writer, destination = (to_onnx, output.parent) if is_onnx else (LIBRARIES[format], output)
    manifest = Manifest(destination, "export", overwrite)
    manifest.require_free(writer.files_of(output))

    logger.info("Exporting %s.", detector.describe())
    rule = detector.pixel_rule
    pixels = read_pixels(image, rule) if image else read_image(_example_image(detector))
    if is_onnx and (tiling := detector.predictor.tiling):
        # A graph of fixed shape takes the image's, and will be shown tiles. The example may have been shrunk.
        pixels = _middle(pixels, tiling.size if image else min(pixels.shape[:2]))
    with staging(destination) as staged, _quietly():
        if is_onnx:
            notes = to_onnx.write(exporter, staged / output.name, _metadata(detector), pixels, options)
        else:
            notes = writer.write(exporter, staged, detector.classes, pixels)
        destination.mkdir(parents=True, exist_ok=True)
        files = [destination / file.name for file in sorted(staged.iterdir()) if file.is_file()]
        for file in files:
            manifest.record(file, staged / file.name)
        for file in files:
            put_in_place(staged / file.name, file)
    if rule.bands or not isinstance(rule.levels, str):
        keys = ", ".join(f"{key}={value!r}" for key, value in rule.keys().items())
        notes.append(f"It takes 8-bit RGB. Convert your images as training did: memdet.read_image(path, {keys})")
    return Exported(files, notes)


def _metadata(detector: Detector) -> dict[str, Any]:
    """Return what `OnnxModel` needs to predict and score as the run does."""
    arguments, run = detector.model.arguments, detector.run
    dataset = run.setting("dataloader", "dataset") if run else {}
    scoring = {
        "arguments": {name: arguments[name] for name in ("score_threshold", "max_detections") if name in arguments},
        "dataset": {key: value for key, value in dataset.items() if key not in PATH_KEYS},
        "fingerprint": detector.fingerprint,
    }
    about = {"classes": detector.classes, "threshold": detector.threshold, "pixels": detector.pixel_rule.keys()}
    tiling, sizes = detector.predictor.tiling, ("image_side", "longest_object")
    tiles = {"size": tiling and tiling.size} | {name: run and getattr(run.description, name) for name in sizes}
    return about | {"tiles": tiles, "scoring": scoring, "format_version": FORMAT_VERSION}


def _example_image(detector: Detector) -> Path:
    if detector.run is not None and (kept := detector.run.folder / EXAMPLE_FILE).is_file():
        return kept
    from matplotlib.cbook import get_sample_data

    return Path(get_sample_data("grace_hopper.jpg", asfileobj=False))  # a photograph of a person, as COCO has


def _middle(pixels: Pixels, side: int) -> Pixels:
    top, left = (max(length - side, 0) // 2 for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the other libraries' remarks on their own internals. The check says whether the result is right."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
