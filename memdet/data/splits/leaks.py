"""Finding leaks: images that are to be scored, although the model has seen them or their like."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.records import Indices, Records
from memdet.data.formats.shared.tree import stem_of
from memdet.data.images.levels import PixelRule
from memdet.data.images.reading import ImageError, open_image
from memdet.data.images.thumbnails import Thumbnail, thumbnail_of
from memdet.data.problems import Problem
from memdet.data.splits.footage import ROBOFLOW_COPY, photo_name, video_name
from memdet.data.splits.lookalikes import Looks, find_look_alikes


@dataclass(frozen=True)
class Leaks:
    is_identical: NDArray[np.bool_]  # (images,) whether each has the same pixels as one that was seen
    problems: list[Problem]  # one for each such image, and one for each look-alike


def find_leaks(split: str, records: Records, seen_in: str, seen: Records, thumbnails: Mapping[str, Thumbnail]) -> Leaks:
    """Compare the `records` of a split with those `seen` in another."""
    # The images are numbered end to end: first those of `records`, and then those of `seen`.
    looks = Looks.of([records, seen], thumbnails)
    paths = [*records.file_names, *seen.file_names]
    scored_images = np.arange(len(records))
    seen_images = np.arange(len(records), len(looks))

    # Both of these map a scored image to a seen one.
    identical = _with_same_pixels(looks, scored_images, seen_images)
    look_alikes: dict[int, int] = {}
    whole_digest = cache(partial(_whole_digest, rule=records.columns.pixel_rule))
    undecided = np.setdiff1d(scored_images, list(identical))
    for image, other in find_look_alikes(looks, undecided, seen_images).tolist():
        look_alikes.setdefault(image, other)
        first, second = thumbnails[paths[image]], thumbnails[paths[other]]
        # A JPEG was decoded smaller than the PNG that was made of it, so both must be decoded whole to compare them.
        digests_say_nothing = first.reduction != second.reduction and first.short_side == second.short_side
        if digests_say_nothing and whole_digest(paths[image]) == whole_digest(paths[other]):
            identical[image] = other
    look_alikes = _roboflow_copies(paths, scored_images, seen_images) | look_alikes

    problems = []
    for image, other in sorted((look_alikes | identical).items()):
        if image not in identical:
            kind, relation = "look-alike", f"looks like {paths[other]}"
        elif paths[other] == paths[image]:
            kind, relation = "in-two-splits", "also"
        else:
            kind, relation = "in-two-splits", f"identical to {paths[other]}"
        problems.append(Problem(kind, paths[image], f"it is in {split}, and {relation} in {seen_in}."))
    return Leaks(np.isin(scored_images, list(identical)), problems)


def shared_videos(split: str, records: Records, seen_in: str, seen: Records) -> Iterator[Problem]:
    """Name one pair of frames for each video that is in both splits."""
    scored_frames = {video_name(path): path for path in records.file_names}
    seen_frames = {video_name(path): path for path in seen.file_names}
    for video, path in scored_frames.items():
        if video and video in seen_frames:
            message = f"it is in {split}, and from the same video as {seen_frames[video]} in {seen_in}."
            yield Problem("look-alike", path, message)


def _with_same_pixels(looks: Looks, scored_images: Indices, seen_images: Indices) -> dict[int, int]:
    pixel_ids = looks.pixel_ids.tolist()
    seen_by_pixels = {pixel_ids[image]: image for image in seen_images.tolist()}
    identical = {}
    for image in scored_images.tolist():
        if pixel_ids[image] in seen_by_pixels:
            identical[image] = seen_by_pixels[pixel_ids[image]]
    return identical


def _roboflow_copies(paths: list[str], scored_images: Indices, seen_images: Indices) -> dict[int, int]:
    """Roboflow's copies of a photo are cropped, mirrored and turned, so only their names show them."""

    def exported(images: Indices) -> list[int]:
        return [image for image in images.tolist() if ROBOFLOW_COPY.search(stem_of(paths[image]))]

    seen_by_photo = {photo_name(paths[image]): image for image in exported(seen_images)}
    copies = {}
    for image in exported(scored_images):
        photo = photo_name(paths[image])
        if photo in seen_by_photo:
            copies[image] = seen_by_photo[photo]
    return copies


def _whole_digest(path: str, rule: PixelRule) -> bytes | str:
    """Return the digest of an image's pixels, decoded at their full size."""
    try:
        with open_image(path, rule) as source:
            return thumbnail_of(source.decode(rule.bands), source.size, source.orientation, 1).digest
    except ImageError:
        return path  # it was sound a moment ago. Whoever needs the image will say what is wrong.
