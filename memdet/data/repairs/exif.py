"""Deciding which way up the labels of a photo are, when its EXIF tag turns it sideways.

Such a photo has two *frames*: its pixels as they are "stored", and the "upright" photo that a viewer shows. One has
the other's width as its height, so an image's size in the collector says which frame its labels are for. This module
corrects that size, before any box is clipped to it. The checks later turn the labels of the stored frame upright.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from memdet.data.annotations.records import Flags, Floats, Indices
from memdet.data.formats.shared.collector import Collector, ImageEntry
from memdet.data.images.reading import ImageError, fits, read_header, upright_size

# A box that is drawn by hand may overshoot its image by this share of its side plus this many pixels.
SLACK_SHARE = 0.02
SLACK_PIXELS = 2
IN_WORDS = {"upright": "the upright photo", "stored": "the pixels as stored"}
OTHER_FRAME = {"upright": "stored", "stored": "upright"}


@dataclass(frozen=True)
class _Evidence:
    """What the boxes of each image say about its size. Each array is (images,)."""

    confirms: Flags  # they fit the size, and would not fit it with width and height swapped
    contradicts: Flags  # they fit only the swapped size
    is_certain: Flags  # they fit the swapped size, and even the centre of one lies outside the size


def either_reading(taken: str) -> str:
    """Return the sentences that say which frame was taken, and how to choose the other."""
    other = OTHER_FRAME[taken]
    return (
        f"The labels are taken as drawn on {IN_WORDS[taken]} (dataloader.dataset.orientation={taken}). If they were "
        f"drawn on {IN_WORDS[other]}, set it to {other}. `memdet check` draws them."
    )


def settle_frames(collector: Collector, format: str) -> None:
    """Swap the width and height of the images whose labels are for the other frame.

    An image's header is read only where there is cause to doubt.
    """
    images = collector.images

    @cache
    def frame_of(index: int) -> str | None:
        return _frame_with_size_of(images[index])

    def images_in(frame: str) -> list[int]:
        return [index for index in range(len(images)) if frame_of(index) == frame]

    chosen = collector.options.orientation
    if chosen != "auto":
        swapped = images_in(OTHER_FRAME[chosen])
    elif format == "labelstudio":  # it runs in a browser, which shows a photo upright
        swapped = images_in("stored")
        for index in swapped:
            _report(collector, "orientation-from-labels", index, "its labels state its stored size", "upright")
    elif collector.in_fractions:  # fractions fit either frame
        swapped = []
    else:
        swapped = _contradicted_images(collector, frame_of)

    if chosen == "auto":
        _report_images_without_size(collector, set(swapped))
    scales = _swap_sizes(collector, swapped)
    if swapped and collector.in_fractions:
        _scale_labels(collector, scales, keeps_angles=format == "labelstudio")


def _frame_with_size_of(image: ImageEntry) -> str | None:
    """Return the frame that has the image's size, or None if both or neither have it."""
    size = image.width, image.height
    if image.orientation:  # the size was read from the image, as that of the upright photo
        is_sideways = upright_size(size, image.orientation) != size
        return "upright" if is_sideways else None
    try:
        upright_fit, stored_fit = fits(size, *read_header(image.path))
    except ImageError:
        return None  # the checks report the image
    if upright_fit > stored_fit:
        return "upright"
    if stored_fit > upright_fit:
        return "stored"
    return None


def _owners(collector: Collector) -> Indices:
    return collector.object_rows()["image"].astype(np.int64)


def _evidence(collector: Collector) -> _Evidence:
    owners = _owners(collector)
    boxes = collector.object_rows()["box"]
    sizes = np.array([(image.width, image.height) for image in collector.images], np.float64).reshape(-1, 2)
    farthest_edges = np.zeros_like(sizes)  # (images, 2), x and y
    farthest_centres = np.zeros_like(sizes)
    np.fmax.at(farthest_edges, owners, np.fmax(boxes[:, :2], boxes[:, 2:]))
    np.fmax.at(farthest_centres, owners, (boxes[:, :2] + boxes[:, 2:]) / 2)
    rles = collector.rle_rows()
    for farthest in (farthest_edges, farthest_centres):  # an RLE has the size of the image that it was drawn on
        np.fmax.at(farthest, owners[rles["object"]], rles["size"][:, ::-1])

    room = sizes * (1 + SLACK_SHARE) + SLACK_PIXELS
    fit: Any = (farthest_edges <= room).all(axis=1)
    fit_swapped: Any = (farthest_edges <= room[:, ::-1]).all(axis=1)
    return _Evidence(
        confirms=fit & ~fit_swapped,
        contradicts=fit_swapped & ~fit,
        is_certain=fit_swapped & (farthest_centres > room).any(axis=1),
    )


def _contradicted_images(collector: Collector, frame_of: Callable[[int], str | None]) -> list[int]:
    """Return the images whose boxes fit only the other frame, and those that the same tool will have labelled."""
    evidence = _evidence(collector)
    doubted_frames = {frame_of(index) for index in np.flatnonzero(evidence.contradicts).tolist()}
    swapped = []
    for stated in ("stored", "upright"):
        if stated in doubted_frames:
            peers = np.array([index for index in range(len(collector.images)) if frame_of(index) == stated])
            swapped += _judge_together(peers, stated, evidence, collector)
    return swapped


def _judge_together(peers: Indices, stated: str, evidence: _Evidence, collector: Collector) -> list[int]:
    """Of the images whose size is that of the frame `stated`, return those whose labels are for the other."""
    other = OTHER_FRAME[stated]
    most_contradict = evidence.contradicts[peers].sum() > evidence.confirms[peers].sum()
    none_confirms = not evidence.confirms[peers].any()
    swapped = []
    for index in peers[~evidence.confirms[peers]].tolist():
        taken = stated
        if most_contradict or evidence.is_certain[index]:
            taken = other
            swapped.append(index)
        whose = "its" if evidence.contradicts[index] else "other photos'"
        finding = f"its size is that of {IN_WORDS[stated]}, but {whose} boxes fit only {IN_WORDS[other]}"
        if evidence.is_certain[index] or none_confirms:
            _report(collector, "orientation-from-labels", index, finding, taken)
        elif most_contradict or evidence.contradicts[index] or stated == "stored":
            _report(collector, "unclear-orientation", index, finding, taken)
    return swapped


def _report_images_without_size(collector: Collector, swapped: set[int]) -> None:
    """Labels that state no size may be for either frame, unless the boxes of some image show which."""
    sideways = []
    for index, image in enumerate(collector.images):
        if image.orientation and _frame_with_size_of(image):
            sideways.append(index)
    if not sideways or swapped.intersection(sideways):
        return
    if not collector.in_fractions and _evidence(collector).confirms[sideways].any():
        return
    for index in np.intersect1d(sideways, _owners(collector)).tolist():  # those that have objects
        _report(collector, "unclear-orientation", index, "its labels state no size", "upright")


def _report(collector: Collector, kind: str, index: int, finding: str, taken: str) -> None:
    message = f"its EXIF tag turns it sideways, and {finding}. {either_reading(taken)}"
    collector.report(kind, collector.images[index].path, message)


def _swap_sizes(collector: Collector, indices: list[int]) -> Floats:
    """Return the factors, (images, 2), by which each image's width and height have changed."""
    scales = np.ones((len(collector.images), 2))
    for index in indices:
        image = collector.images[index]
        scales[index] = image.height / image.width, image.width / image.height
        image.width, image.height = image.height, image.width
    return scales


def _scale_labels(collector: Collector, image_scales: Floats, keeps_angles: bool) -> None:
    """Labels in fractions became pixels by the wrong size, so scale them to the right one."""
    scales = image_scales[_owners(collector)]  # (objects, 2)
    collector.object_rows()["box"] *= np.tile(scales, 2)

    polygons = collector.polygon_rows()
    points = np.frombuffer(collector.coordinates).reshape(-1, 2)
    points *= np.repeat(scales[polygons["object"]], polygons["length"] // 2, axis=0)

    rows = collector.corner_rows()
    corner_scales = scales[rows["object"].astype(np.int64)]  # (oriented boxes, 2)
    if keeps_angles:
        rows["corners"] = _with_scaled_sides(rows["corners"], corner_scales)
    else:
        rows["corners"] *= corner_scales[:, None]


def _with_scaled_sides(corners: Floats, scales: Floats) -> Floats:
    """Label Studio gives a box's first corner, width and height in percent, but its angle as it is on the screen."""
    first = corners[:, 0] * scales  # (N, 2)
    along_width = (corners[:, 1] - corners[:, 0]) * scales[:, :1]
    along_height = (corners[:, 3] - corners[:, 0]) * scales[:, 1:]
    return np.stack([first, first + along_width, first + along_width + along_height, first + along_height], axis=1)
