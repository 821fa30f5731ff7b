"""What can be predicted on: files, folders, videos and images in memory, taken a few at a time."""

import glob
import logging
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from memdet.data.images.decoding import images_among
from memdet.data.images.levels import PixelRule
from memdet.data.images.reading import Pixels, as_rgb, read_pixels
from memdet.errors import DataError, InputError
from memdet.inference.animation import ANIMATION_SUFFIXES, Animation, is_animation
from memdet.inference.clip import Clip
from memdet.inference.video import NO_PYAV, VIDEO_SUFFIXES, Video, has_pyav, is_video

ImageSource = str | os.PathLike[str] | Image.Image | NDArray[np.generic] | Tensor

OVERSHOOT = 0.25  # how far outside 0 to 1 bicubic resizing may carry a tensor's values

logger = logging.getLogger(__name__)


class Input(NamedTuple):
    file: str | None
    read: Callable[[], Pixels]
    origin: Any = None  # the video's Frame, or a weak reference to the image in memory


def input_of(image: Any, rule: PixelRule) -> Input:
    if isinstance(image, Tensor) and image.ndim == 4:
        if len(image) == 1:
            return input_of(image[0], rule)
        given = f"a batch of {len(image)}"
    elif isinstance(image, Image.Image | np.ndarray | Tensor):
        return Input(None, partial(in_memory, image, rule), weakref.ref(image))
    elif not isinstance(image, str | os.PathLike):
        given = f"a {type(image).__name__}"
    elif os.path.isdir(image) or is_video(image):
        given = "a folder" if os.path.isdir(image) else "a video"
    else:
        return Input(os.fspath(image), partial(read_pixels, image, rule))
    raise InputError(
        f"predict takes one image file, Pillow image, array or tensor, not {given}. "
        "predict_all takes folders, videos, lists and batches."
    )


def inputs_of(images: Any, rule: PixelRule) -> Iterator[Input]:
    if isinstance(images, str | os.PathLike):
        for file in files_in(Path(images)):
            if is_clip(file):
                yield from _frames(open_clip(file), rule)
            else:
                yield Input(str(file), partial(read_pixels, file, rule))
    elif isinstance(images, Iterable) and getattr(images, "ndim", 4) == 4:
        for item in images:
            yield from inputs_of(item, rule)
    else:
        yield input_of(images, rule)


def is_clip(path: str | os.PathLike[str]) -> bool:
    return is_video(path) or is_animation(path)


def open_clip(path: str | os.PathLike[str]) -> Clip:
    return Video(path) if is_video(path) else Animation(path)


def files_in(path: Path, skip: Path | None = None) -> Iterator[Path]:
    """Yield a file as it is, or a folder's images and videos by name, but not hidden ones or the folder `skip`."""
    if not path.is_dir():
        yield path
        return
    skipped, closed, unread = skip and skip.resolve(), list[OSError](), 0
    for folder, folders, names in os.walk(path, onerror=closed.append):
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(folder, name).resolve() != skipped)
        names = [name for name in names if name[0] != "."]
        if (videos := list(filter(is_video, names))) and not has_pyav():
            videos, unread = [], unread + len(videos)
        animations = [name for name in names if name.lower().endswith(".apng")]  # the others have an image's suffix
        yield from (Path(folder, name) for name in sorted(images_among(names) + videos + animations))
    if unread:
        logger.warning("%d videos in %s are left out: %s", unread, path, NO_PYAV)
    yield from (Path(error.filename) for error in closed)  # reading fails too, and says why


def expanded(paths: Sequence[Path]) -> list[Path]:
    """Expand wildcards, which Windows' shells leave to the program."""
    matches = ([] if path.exists() else sorted(map(Path, glob.glob(str(path)))) for path in paths)
    return [each for path, found in zip(paths, matches, strict=True) for each in found or [path]]


def input_files(paths: Sequence[Path], drawings: Path | None = None, labels: Path | None = None) -> Iterator[Path]:
    """Return the files that a command line names. Fail at once if there is none, or one lies where drawings go."""
    for path in paths:
        if drawings is not None and path.resolve().is_relative_to(drawings.resolve()):
            raise InputError(f"{path} lies in {drawings}, where drawings would replace it. Choose another --output.")
        if is_video(path) and path.is_file() and not has_pyav():
            raise InputError(f"{path}: {NO_PYAV}")

    def files() -> Iterator[Path]:
        for path in paths:
            found = files_in(path, drawings)
            if labels and path.resolve() in labels.resolve().parents:
                found = (file for file in found if not _is_saved_frame(file, labels))
            yield from found

    if not any(file.exists() for file in files()):
        cause = "holds no images" if paths[0].is_dir() else "does not exist"
        raise DataError(f"{paths[0]} {cause}" + (", and no other path names an image." if len(paths) > 1 else "."))
    return files()


def _is_saved_frame(file: Path, labels: Path) -> bool:
    """Say whether --labels took this image from a video. The user's own images may lie in that folder too."""
    name = re.search(r"_([^_]+)_\d{6,}\.jpg$", file.name)
    if name is None or f".{name[1].lower()}" not in (*VIDEO_SUFFIXES, *ANIMATION_SUFFIXES):
        return False
    return file.resolve().is_relative_to(labels.resolve())


def in_memory(image: Image.Image | NDArray[Any] | Tensor, rule: PixelRule) -> Pixels:
    try:
        return as_rgb(_as_array(image, rule) if isinstance(image, Tensor) else image, rule)
    except OSError as error:  # Pillow decodes a file only now
        raise DataError(f"{getattr(image, 'filename', '') or 'The image'} cannot be read: {error}.") from error


def _as_array(image: Tensor, rule: PixelRule) -> NDArray[Any]:
    """Put the channels last. Floats run from 0 to 1, as in torchvision, unless the run has its own levels."""
    image = image.detach().cpu()
    if image.ndim == 3 and not image.shape[2] <= 4 < image.shape[0]:
        image = image.permute(1, 2, 0)
    if not image.is_floating_point():
        return image.numpy()
    image = image.float()
    if rule.levels in ("auto", "legacy") and not rule.bands and image.numel():
        if (low := float(image.min())) < -OVERSHOOT:
            raise DataError(f"The tensor goes down to {low:.3g}. Is it normalised? Give it from 0 to 1, or as uint8.")
        if image.max() <= 1 + OVERSHOOT:
            return (image.clamp(0, 1) * 255).round().to(torch.uint8).numpy()
    return image.numpy()


def _frames(clip: Clip, rule: PixelRule) -> Iterator[Input]:
    """A clip that is damaged gives the frames that it has, and then an input that cannot be read."""
    try:
        for frame in clip:
            yield Input(str(clip.path), partial(frame.pixels, rule), frame._replace(decoded=None))
    except DataError as error:
        yield Input(str(clip.path), partial(_raise, error))


def _raise(error: DataError) -> Pixels:
    raise error
