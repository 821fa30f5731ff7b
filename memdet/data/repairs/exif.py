"""Whether the labels of a photo with a sideways EXIF tag are for its pixels as stored, or for the upright photo.

An image's size stands for the answer from here on, so it is put right before any box is clipped to it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.formats.shared.collector import Collector, ImageEntry
from memdet.data.images.reading import ImageError, fits, read_header, upright_size

FRACTION_FORMATS = ("yolo", "labelstudio")  # whose boxes are shares of the image's size
SLACK_SHARE, SLACK_PIXELS = 0.02, 2  # a box drawn by hand may overshoot its image by both together
SHOWN = {"upright": "the upright photo", "stored": "the pixels as stored"}
OTHER = {"upright": "stored", "stored": "upright"}


def either_reading(taken: str) -> str:
    """Name both readings, and the key that settles it."""
    return (
        f"The labels are taken as drawn on {SHOWN[taken]} (dataloader.dataset.orientation={taken}). If they were "
        f"drawn on {SHOWN[OTHER[taken]]}, set it to {OTHER[taken]}. `memdet check` draws them."
    )


def settle_frames(collector: Collector, format: str) -> None:
    """Swap the width and height of images whose labels are for the other frame.

    Headers are read only where there is cause to doubt.
    """
    images, choice = collector.images, collector.options.orientation
    fractions = collector.in_fractions or format in FRACTION_FORMATS
    frame = cache(lambda index: _frame_of(images[index]))
    if choice != "auto":
        swapped = [index for index in range(len(images)) if frame(index) == OTHER[choice]]
    elif format == "labelstudio":  # it runs in a browser, which shows a photo upright
        swapped = [index for index in range(len(images)) if frame(index) == "stored"]
        for index in swapped:
            _report(collector, "orientation-from-labels", index, "its labels state its stored size", "upright")
    else:
        swapped = [] if fractions else _contradicted(collector, frame)
    if choice == "auto":
        _report_unsized(collector, set(swapped), fractions)
    _swap(collector, swapped, fractions)


def _frame_of(image: ImageEntry) -> str | None:
    """Return the frame that has the image's size; None where both or neither have."""
    size = image.width, image.height
    if image.orientation:
        return "upright" if upright_size(size, image.orientation) != size else None
    try:
        upright_fit, stored_fit = fits(size, *read_header(image.path))
    except ImageError:
        return None  # the checks name the image
    return None if upright_fit == stored_fit else "upright" if upright_fit > stored_fit else "stored"


def _objects(collector: Collector) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return each object's image, and a view of the boxes."""
    table = np.frombuffer(collector.objects).reshape(-1, 9)
    return table[:, 0].astype(np.int64), table[:, 5:]


def _evidence(collector: Collector) -> tuple[Any, Any, Any]:
    """Say of each image whether its labels fit only its size, only that size turned, and the latter beyond doubt."""
    owners, boxes = _objects(collector)
    sizes = np.array([(image.width, image.height) for image in collector.images], np.float64).reshape(-1, 2)
    reach, middle = np.zeros_like(sizes), np.zeros_like(sizes)
    np.fmax.at(reach, owners, np.fmax(boxes[:, :2], boxes[:, 2:]))
    np.fmax.at(middle, owners, (boxes[:, :2] + boxes[:, 2:]) / 2)
    rles = np.frombuffer(collector.rle_places, np.int64).reshape(-1, 3)
    for extent in (reach, middle):  # an RLE has the size of the image that it was drawn on
        np.fmax.at(extent, owners[rles[:, 0]], rles[:, :0:-1])
    room = sizes * (1 + SLACK_SHARE) + SLACK_PIXELS
    fit, fit_turned = (reach <= room).all(1), (reach <= room[:, ::-1]).all(1)
    return fit & ~fit_turned, fit_turned & ~fit, fit_turned & (middle > room).any(1)


def _contradicted(collector: Collector, frame: Callable[[int], str | None]) -> list[int]:
    """Return the images whose boxes fit only the other frame, and with them those that the same tool will have made."""
    confirmed, contrary, certain = _evidence(collector)
    swapped = []
    for stated in sorted({frame(index) or "" for index in np.flatnonzero(contrary).tolist()} - {""}):
        peers = np.array([index for index in range(len(collector.images)) if frame(index) == stated])
        is_usual, is_mixed = contrary[peers].sum() > confirmed[peers].sum(), confirmed[peers].any()
        for index in peers[~confirmed[peers]].tolist():
            taken = OTHER[stated] if is_usual or certain[index] else stated
            whose = "its" if contrary[index] else "other photos'"
            finding = f"its size is that of {SHOWN[stated]}, but {whose} boxes fit only {SHOWN[OTHER[stated]]}"
            is_sure = certain[index] or not is_mixed
            if is_sure or is_usual or contrary[index] or stated == "stored":
                _report(
                    collector, "orientation-from-labels" if is_sure else "unclear-orientation", index, finding, taken
                )
            swapped += [index] * (taken != stated)
    return swapped


def _report_unsized(collector: Collector, swapped: set[int], fractions: bool) -> None:
    """Labels that state no size may be for either frame, unless boxes show which."""
    images = collector.images
    unsized = [index for index, image in enumerate(images) if image.orientation and _frame_of(image)]
    if not unsized or swapped.intersection(unsized) or (not fractions and _evidence(collector)[0][unsized].any()):
        return
    for index in np.intersect1d(unsized, _objects(collector)[0]).tolist():
        _report(collector, "unclear-orientation", index, "its labels state no size", "upright")


def _report(collector: Collector, kind: str, index: int, finding: str, taken: str) -> None:
    message = f"its EXIF tag turns it sideways, and {finding}. {either_reading(taken)}"
    collector.report(kind, collector.images[index].path, message)


def _swap(collector: Collector, indices: list[int], fractions: bool) -> None:
    factors = np.ones((len(collector.images), 2))
    for index in indices:
        image = collector.images[index]
        factors[index] = image.height / image.width, image.width / image.height
        image.width, image.height = image.height, image.width
    if indices and fractions:
        owners, boxes = _objects(collector)
        boxes *= np.tile(factors[owners], 2)
        polygon_owners, lengths = np.frombuffer(collector.polygons, np.int64).reshape(-1, 2).T
        points = np.frombuffer(collector.coordinates).reshape(-1, 2)
        points *= np.repeat(factors[owners[polygon_owners]], lengths // 2, axis=0)
