"""Images that are to be scored, although the model has seen them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.records import Records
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
    looks, paths = Looks.of([records, seen], thumbnails), [*records.file_names, *seen.file_names]
    ours, theirs = np.arange(len(records)), np.arange(len(records), len(looks))
    pixel_ids = looks.pixel_ids.tolist()
    seen_pixels = {pixel_ids[at]: at for at in theirs.tolist()}
    twins = {at: seen_pixels[pixel_ids[at]] for at in ours.tolist() if pixel_ids[at] in seen_pixels}

    whole_digest = cache(_whole_digest)
    look_alikes: dict[int, int] = {}
    for image, other in find_look_alikes(looks, np.setdiff1d(ours, list(twins)), theirs).tolist():
        look_alikes.setdefault(image, other)
        first, second = thumbnails[paths[image]], thumbnails[paths[other]]
        # A JPEG was decoded smaller than the PNG that was made of it, so their digests say nothing.
        if first.reduction != second.reduction and first.short_side == second.short_side:
            rule = records.columns.pixel_rule
            if whole_digest(paths[image], rule) == whole_digest(paths[other], rule):
                twins[image] = other

    # Roboflow's copies are cropped, mirrored and turned, so only their names show them.
    exported = [at for at, path in enumerate(paths) if ROBOFLOW_COPY.search(stem_of(path))]
    seen_photos = {photo_name(paths[at]): at for at in exported if at >= len(records)}
    for image in exported:
        if image < len(records) and (photo := photo_name(paths[image])) in seen_photos:
            look_alikes.setdefault(image, seen_photos[photo])

    problems = []
    for image, other in sorted((look_alikes | twins).items()):
        if image in twins:
            relation = "also" if paths[other] == paths[image] else f"identical to {paths[other]}"
        else:
            relation = f"looks like {paths[other]}"
        kind = "in-two-splits" if image in twins else "look-alike"
        problems.append(Problem(kind, paths[image], f"it is in {split}, and {relation} in {seen_in}."))
    return Leaks(np.isin(ours, list(twins)), problems)


def shared_videos(split: str, records: Records, seen_in: str, seen: Records) -> Iterator[Problem]:
    """Name one pair of frames for each video that is in both splits."""
    ours, theirs = ({video_name(path): path for path in each.file_names} for each in (records, seen))
    for video, path in ours.items():
        if video and video in theirs:
            yield Problem(
                "look-alike", path, f"it is in {split}, and from the same video as {theirs[video]} in {seen_in}."
            )


def _whole_digest(path: str, rule: PixelRule) -> bytes | str:
    try:
        with open_image(path, rule) as source:
            return thumbnail_of(source.decode(rule.bands), source.size, source.orientation, 1).digest
    except ImageError:
        return path  # it was sound a moment ago. Whoever needs the image will say what is wrong.
