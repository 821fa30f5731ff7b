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
from memdet.inference.stream import Stream
from memdet.inference.video import NO_PYAV, VIDEO_SUFFIXES, Video, has_pyav, is_video

ImageSource = str | os.PathLike[str] | Image.Image | NDArray[np.generic] | Tensor

MOST_CHANNELS = 4  # by which a tensor that has its channels last is recognised
OVERSHOOT = 0.25  # how far outside 0 to 1 bicubic resizing may carry a tensor's values

logger = logging.getLogger(__name__)


class Input(NamedTuple):
    """An image or a frame that has yet to be read."""

    file: str | None  # None for an image in memory
    read: Callable[[], Pixels]
    origin: Any = None  # the video's Frame, or a weak reference to the image in memory


def input_of(image: Any, rule: PixelRule) -> Input:
    """Take one image, and refuse what is several."""
    if isinstance(image, Tensor) and image.ndim == 4:
        if len(image) != 1:
            raise _not_one_image(f"a batch of {len(image)}")
        return input_of(image[0], rule)
    if isinstance(image, Image.Image | np.ndarray | Tensor):
        return Input(None, partial(in_memory, image, rule), weakref.ref(image))
    if not isinstance(image, str | os.PathLike):
        raise _not_one_image(f"a {type(image).__name__}")
    if os.path.isdir(image):
        raise _not_one_image("a folder")
    if is_video(image):
        raise _not_one_image("a video")
    return Input(os.fspath(image), partial(read_pixels, image, rule))


def inputs_of(images: Any, rule: PixelRule) -> Iterator[Input]:
    """Yield every image and frame of a path, a batch, one image, or any nesting of lists and generators of those."""
    if isinstance(images, Stream):
        yield from _frames(images, rule)
        return
    if isinstance(images, str | os.PathLike):
        for file in files_in(Path(images)):
            if is_clip(file):
                yield from _frames(open_clip(file), rule)
            else:
                yield Input(str(file), partial(read_pixels, file, rule))
        return
    is_one_array = getattr(images, "ndim", 4) != 4
    if isinstance(images, Iterable) and not is_one_array:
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
    skipped = skip and skip.resolve()
    closed_folders: list[OSError] = []
    videos_left_out = 0
    for folder, subfolders, names in os.walk(path, onerror=closed_folders.append):
        subfolders[:] = [name for name in _visible(subfolders) if Path(folder, name).resolve() != skipped]
        names = _visible(names)
        videos = list(filter(is_video, names))
        if videos and not has_pyav():
            videos_left_out += len(videos)
            videos = []
        animations = [name for name in names if name.lower().endswith(".apng")]  # the others have an image's suffix
        for name in sorted(images_among(names) + videos + animations):
            yield Path(folder, name)
    if videos_left_out:
        logger.warning("%d videos in %s are left out: %s", videos_left_out, path, NO_PYAV)
    for error in closed_folders:
        yield Path(error.filename)  # reading it fails too, and says why


def expanded(paths: Sequence[Path]) -> list[Path]:
    """Expand wildcards, which Windows' shells leave to the program. A pattern that matches nothing stays as it is."""
    found = []
    for path in paths:
        matches = []
        if not path.exists():
            matches = sorted(map(Path, glob.glob(str(path))))
        found += matches or [path]
    return found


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

    if any(file.exists() for file in files()):
        return files()
    cause = "holds no images" if paths[0].is_dir() else "does not exist"
    if len(paths) > 1:
        cause += ", and no other path names an image"
    raise DataError(f"{paths[0]} {cause}.")


def _visible(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _not_one_image(given: str) -> InputError:
    return InputError(
        f"predict takes one image file, Pillow image, array or tensor, not {given}. "
        "predict_all takes folders, videos, lists and batches."
    )


def _is_saved_frame(file: Path, labels: Path) -> bool:
    """Say whether --labels took this image from a video. The user's own images may lie in that folder too."""
    name = re.search(r"_([^_]+)_\d{6,}\.jpg$", file.name)
    if name is None or f".{name[1].lower()}" not in (*VIDEO_SUFFIXES, *ANIMATION_SUFFIXES):
        return False
    return file.resolve().is_relative_to(labels.resolve())


def in_memory(image: Image.Image | NDArray[Any] | Tensor, rule: PixelRule) -> Pixels:
    """Return an image that is no file as (height, width, 3) uint8 RGB."""
    if isinstance(image, Tensor):
        image = _as_array(image, rule)
    try:
        return as_rgb(image, rule)
    except OSError as error:  # Pillow decodes a file only now
        raise DataError(f"{getattr(image, 'filename', '') or 'The image'} cannot be read: {error}.") from error


def _as_array(image: Tensor, rule: PixelRule) -> NDArray[Any]:
    """Put the channels last. Floats run from 0 to 1, as in torchvision, unless the run has its own levels."""
    image = image.detach().cpu()
    if image.ndim == 3:
        has_channels_last = image.shape[2] <= MOST_CHANNELS < image.shape[0]
        if not has_channels_last:
            image = image.permute(1, 2, 0)
    if not image.is_floating_point():
        return image.numpy()
    image = image.float()
    if rule.levels in ("auto", "bit-depth") and not rule.bands and image.numel():
        low = float(image.min())
        if low < -OVERSHOOT:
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
