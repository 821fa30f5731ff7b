"""`memdet.export`: write beside the destination, check, and only then move into place."""

import logging
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memdet.config.files import run_registration
from memdet.config.selection import PathOrName
from memdet.data.datasets.catalog import Sources
from memdet.data.images.reading import Pixels, read_image, read_pixels
from memdet.errors import DataError, InputError
from memdet.evaluation.labelled import choose_images
from memdet.exporters import to_detectron2, to_onnx, to_transformers
from memdet.exporters.int8 import Int8Data, quantise, require_small_enough
from memdet.exporters.progress import stage
from memdet.exporters.staging import staging
from memdet.files import put_in_place
from memdet.inference.detector import Detector
from memdet.inference.onnx_model import OnnxModel, require_packages
from memdet.manifest import Manifest
from memdet.models.exporting import Exporter, exporter_for, onnx_exporter_for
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
    int8: bool = False,
    data: Sources | None = None,
    overwrite: bool = False,
    register: PathOrName | None = None,
) -> Exported:
    """Do what `memdet export` does, and check the result on `image`.

    `output` defaults to model.onnx, or to a folder named after the format. `data` is for `int8`, if the run's own
    dataset has moved.
    """
    if register is not None:
        run_registration(register)
    detector = _open(run, weights)
    exporter = _exporter_of(detector, format)
    options = to_onnx.Options(fixed_shape, dynamic_batch, fp16, int8)
    _check_options(exporter, format, options, data)

    if format == "onnx":
        require_packages(*to_onnx.PACKAGES)
        path = Path(output or ".").expanduser()
        if path.is_dir():
            path = path / "model.onnx"
        manifest = Manifest(path.parent, "export", overwrite)
        manifest.require_free(to_onnx.files_of(path))
    else:
        path = Path(output or format).expanduser()
        manifest = Manifest(path, "export", overwrite)
        manifest.require_free(LIBRARIES[format].files_of(path))

    logger.info("Exporting %s.", detector.describe())
    pixels = _image_to_check_on(detector, image, format)
    int8_data = _int8_data(detector, exporter, data) if int8 else None
    with staging(manifest.folder) as staged:
        if format == "onnx":
            notes = to_onnx.write(exporter, staged / path.name, _metadata(detector), pixels, options)
        else:
            with stage(f"Writing and checking the files for {format}"):
                notes = LIBRARIES[format].write(exporter, staged, detector.classes, pixels)
        if int8_data:
            notes += quantise(staged / path.name, int8_data)
        files = _move_into_place(staged, manifest)

    rule = detector.pixel_rule
    if rule.bands or not isinstance(rule.levels, str):
        keys = ", ".join(f"{key}={value!r}" for key, value in rule.keys().items())
        notes.append(f"It takes 8-bit RGB. Convert your images as training did: memdet.read_image(path, {keys})")
    return Exported(files, notes)


def _open(run: PathOrName | Detector, weights: str | None) -> Detector:
    if not isinstance(run, Detector):
        return Detector.load(run, weights=weights, device="cpu")
    if weights is not None:
        raise InputError("This detector is loaded already. Give weights to its load.")
    return run


def _exporter_of(detector: Detector, format: str) -> Exporter:
    model = detector.model
    if isinstance(model, OnnxModel):
        raise InputError(f"{model.path} is an export already. Give the run's folder.")
    if model.device.type != "cpu":
        model = deepcopy(model).cpu()  # the caller's detector stays on its card
    if format == "onnx":
        return onnx_exporter_for(model)
    return exporter_for(model)


def _check_options(exporter: Exporter, format: str, options: to_onnx.Options, data: Sources | None) -> None:
    if options.fp16 and options.int8:
        raise InputError("Give either --fp16, which suits a card, or --int8, which suits a CPU.")
    if data and not options.int8:
        raise InputError("--data gives the images on which --int8 calibrates. Give both, or neither.")
    if format == "onnx":
        return
    if format != exporter.library:
        formats = " or ".join(filter(None, ("onnx", exporter.library)))
        name = exporter.model.family or type(exporter.model).__name__
        raise InputError(f"A {name} model cannot be exported for {format}. Use --format {formats}.")
    for name, is_given in vars(options).items():
        if is_given:
            raise InputError(f"--{name.replace('_', '-')} goes only with --format onnx.")


def _image_to_check_on(detector: Detector, image: PathOrName | None, format: str) -> Pixels:
    if image:
        pixels = read_pixels(image, detector.pixel_rule)
    else:
        pixels = read_image(_example_image(detector))
    tiling = detector.predictor.tiling
    if format != "onnx" or not tiling:
        return pixels

    # A graph of fixed shape takes this image's shape, and will be shown tiles.
    side = tiling.size if image else min(pixels.shape[:2])  # the run's example may have been shrunk
    top = max(pixels.shape[0] - side, 0) // 2
    left = max(pixels.shape[1] - side, 0) // 2
    return pixels[top : top + side, left : left + side]


def _example_image(detector: Detector) -> Path:
    if detector.run is not None:
        kept = detector.run.folder / EXAMPLE_FILE
        if kept.is_file():
            return kept
    from matplotlib.cbook import get_sample_data

    return Path(get_sample_data("grace_hopper.jpg", asfileobj=False))  # a photograph of a person, as COCO has


def _int8_data(detector: Detector, exporter: Exporter, data: Sources | None) -> Int8Data:
    """Find the images before the slow trace, so that a dataset that has moved is noticed at once."""
    require_small_enough(exporter.model)
    scoring = choose_images(detector, data)
    try:
        calibration = choose_images(detector, data, "train")
    except DataError:  # other data need not have a training split
        calibration = scoring
    return Int8Data(calibration, scoring)


def _metadata(detector: Detector) -> dict[str, Any]:
    """Return what `OnnxModel` needs to predict and score as the run does."""
    arguments = detector.model.arguments
    tiling = detector.predictor.tiling
    tiles = {"size": tiling.size if tiling else None, "image_side": None, "longest_object": None}
    dataset = {}
    if detector.run:
        tiles["image_side"] = detector.run.description.image_side
        tiles["longest_object"] = detector.run.description.longest_object
        dataset = detector.run.setting("dataloader", "dataset")
    return {
        "classes": detector.classes,
        "threshold": detector.threshold,
        "pixels": detector.pixel_rule.keys(),
        "tiles": tiles,
        "scoring": {
            "arguments": {name: arguments[name] for name in ("score_threshold", "max_detections") if name in arguments},
            "dataset": {key: value for key, value in dataset.items() if key not in PATH_KEYS},
            "fingerprint": detector.fingerprint,
        },
        "format_version": FORMAT_VERSION,
    }


def _move_into_place(staged: Path, manifest: Manifest) -> list[Path]:
    """Move the finished files into the manifest's folder, and return their new paths."""
    manifest.folder.mkdir(parents=True, exist_ok=True)
    files = [manifest.folder / file.name for file in sorted(staged.iterdir()) if file.is_file()]
    for file in files:  # all are listed before the first is moved, so that a full disk leaves no mix of old and new
        manifest.record(file, staged / file.name)
    for file in files:
        put_in_place(staged / file.name, file)
    return files
