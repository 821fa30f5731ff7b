"""Finding the images that are frames of one video, so that they can stay on one side of a split.

Images whose names differ only in a number form a series. A series is a video if its names say so, or if each image
resembles the next.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.records import Indices
from memdet.data.formats.shared.tree import folded, stem_of
from memdet.data.formats.shared.uploads import UPLOAD_PREFIX
from memdet.data.splits.lookalikes import Looks

ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9a-z]+$")  # augmented copies of one photo differ only in this
NUMBER = re.compile(r"(?<![0-9])[0-9]{1,18}(?![0-9])")
# As in `clip_mp4_000012` from `memdet predict --labels`, Roboflow's `clip_mp4-0012`, and CVAT's `frame_000012`.
VIDEO_SUFFIX = r"[\W_](?:mp4|m4v|mov|avi|mkv|webm|wmv|flv|mpe?g|m2?ts|ts|3gp|ogv|gif)[\W_]+"
BEFORE_A_FRAME_NUMBER = re.compile(rf"({VIDEO_SUFFIX}|(?<![a-z])frames?[\W_]*)$")
NAMED_VIDEO = re.compile(rf"(.+{VIDEO_SUFFIX})[0-9]")
NUMBERS_TRIED = 3  # from the end of a name, as the frame's number may stand before a camera's or a size
FEWEST_FRAMES = 3  # for pixels to show that a series is a video
PAIRS_SAMPLED = 64
# Unrelated images lie at a distance of about 1. In a video, the distance between neighbours is below both of these.
MOST_DISTANCE = 0.3
MOST_SHARE_OF_USUAL = 0.3  # of the distance to the dataset's other images, which is low too with a fixed camera


@dataclass(frozen=True)
class _Pattern:
    """What the paths of a series have in common: their folder, and the text on either side of the number."""

    folder: str
    before: str
    after: str


def photo_name(path: str) -> str:
    """Return a file's name without what differs among Roboflow's augmented copies of one photo."""
    return folded(ROBOFLOW_COPY.sub("", stem_of(path)))


def _frame_name(path: str) -> str:
    """Return the photo's name without the prefix that Label Studio gives each upload."""
    return UPLOAD_PREFIX.sub("", photo_name(path))


def video_name(path: str) -> str | None:
    """Return the video that a frame's name gives. It holds in any folder, unlike a bare `frame_000012`."""
    match = NAMED_VIDEO.match(_frame_name(path))
    return match[1] if match else None


def find_videos(paths: Sequence[str], looks: Looks) -> list[Indices]:
    """Return the images of each video, in the order of their frames."""
    names = [_frame_name(path) for path in paths]
    by_name = np.array(sorted(range(len(paths)), key=lambda image: (names[image], paths[image])))
    decoded_images = by_name[looks.is_seen[by_name]]
    videos = []
    remaining = by_name.tolist()
    # At first one number alone may differ. Then also those after it, as the time in `clip_0012_0.48s` does.
    for later_numbers_differ, place_from_end in product((False, True), range(1, NUMBERS_TRIED + 1)):
        series = defaultdict(list)  # for each pattern, the frames' numbers and images
        for image in remaining:
            name = names[image]
            numbers = list(NUMBER.finditer(name))
            if len(numbers) < place_from_end:
                continue
            number = numbers[-place_from_end]
            after = name[number.end() :]
            if later_numbers_differ:
                after = NUMBER.sub("0", after)
            pattern = _Pattern(os.path.dirname(paths[image]), name[: number.start()], after)
            series[pattern].append((int(number[0]), image))

        taken = set()
        for pattern, members in series.items():
            image_by_number = dict(members)  # augmented copies share a number, and one of them stands for all
            one_of_each = [image_by_number[number] for number in sorted(image_by_number)]
            is_named_as_frames = len(one_of_each) > 1 and BEFORE_A_FRAME_NUMBER.search(pattern.before)
            if is_named_as_frames or _is_continuous(looks, one_of_each, decoded_images):
                frames = [image for _, image in sorted(members)]
                videos.append(np.array(frames))
                taken.update(frames)
        remaining = [image for image in remaining if image not in taken]
    return videos


def _is_continuous(looks: Looks, series: list[int], others: Indices) -> bool:
    """Say whether each image mostly resembles the next, and far more than it does the dataset's `others`."""
    frames = np.array([image for image in series if looks.is_seen[image]])
    if len(frames) < FEWEST_FRAMES:
        return False
    rng = np.random.RandomState(0)  # its draws are the same in every release of NumPy
    places = rng.permutation(len(frames) - 1)[:PAIRS_SAMPLED]
    to_next = np.median(_correlation_distance(looks, frames[places], frames[places + 1]))
    if to_next > MOST_DISTANCE:
        return False
    some_frames = rng.choice(frames, PAIRS_SAMPLED)
    some_others = rng.choice(others, PAIRS_SAMPLED)
    to_others = _correlation_distance(looks, some_frames, some_others)[some_frames != some_others].mean()
    return bool(to_next < MOST_SHARE_OF_USUAL * to_others)


def _correlation_distance(looks: Looks, first: Indices, second: Indices) -> NDArray[np.float64]:
    """Return one minus the correlation of each pair's thumbnails, which a change of exposure leaves as it is."""

    def standardised(images: Indices) -> NDArray[np.float64]:
        grey = looks.grey[images].reshape(len(images), -1).astype(np.float64)  # (pairs, cells)
        grey -= grey.mean(axis=1, keepdims=True)
        return grey / np.maximum(np.linalg.norm(grey, axis=1, keepdims=True), 1)

    return 1 - (standardised(first) * standardised(second)).sum(axis=1)
