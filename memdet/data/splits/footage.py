"""Which images are frames of one video. Numbered names make a series, and the name or the pixels make it a video."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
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
# Unrelated images have an unlikeness of about 1. In a video, that of neighbours is below both of these.
MOST_UNLIKENESS = 0.3
MOST_SHARE_OF_USUAL = 0.3  # of the unlikeness to the dataset's other images, which is low too with a fixed camera


def photo_name(path: str) -> str:
    """Return a file's name without what differs among Roboflow's augmented copies of one photo."""
    return folded(ROBOFLOW_COPY.sub("", stem_of(path)))


def _frame_name(path: str) -> str:
    """Label Studio gives each upload a prefix of its own."""
    return UPLOAD_PREFIX.sub("", photo_name(path))


def video_name(path: str) -> str | None:
    """Return the video that a frame's name gives. It holds in any folder, unlike a bare `frame_000012`."""
    match = NAMED_VIDEO.match(_frame_name(path))
    return match[1] if match else None


def find_videos(paths: Sequence[str], looks: Looks) -> list[Indices]:
    """Return the images of each video, in the order of their frames."""
    names = [_frame_name(path) for path in paths]
    by_name = np.array(sorted(range(len(paths)), key=lambda at: (names[at], paths[at])))
    others = by_name[looks.is_seen[by_name]]
    videos, left = [], by_name.tolist()
    # At first one number alone may differ. Then also those after it, as the time in `clip_0012_0.48s` does.
    for later_ones_differ, from_end in product((False, True), range(1, NUMBERS_TRIED + 1)):
        series = defaultdict(list)
        for at in left:
            numbers = list(NUMBER.finditer(names[at]))
            if len(numbers) >= from_end:
                number = numbers[-from_end]
                before, after = names[at][: number.start()], names[at][number.end() :]
                if later_ones_differ:
                    after = NUMBER.sub("0", after)
                series[os.path.dirname(paths[at]), before, after].append((int(number[0]), at))
        taken = set()
        for (_, before, _), members in series.items():
            frames = [at for _, at in sorted(members)]
            one_of_each = [at for _, at in sorted(dict(members).items())]  # augmented copies share a number
            is_named = len(one_of_each) > 1 and BEFORE_A_FRAME_NUMBER.search(before)
            if is_named or _is_continuous(looks, one_of_each, others):
                videos.append(np.array(frames))
                taken.update(frames)
        left = [at for at in left if at not in taken]
    return videos


def _is_continuous(looks: Looks, series: list[int], others: Indices) -> bool:
    """Say whether each image mostly resembles the next, and far more than it does the dataset's `others`."""
    frames = np.array([at for at in series if looks.is_seen[at]])
    if len(frames) < FEWEST_FRAMES:
        return False
    draws = np.random.RandomState(0)
    places = draws.permutation(len(frames) - 1)[:PAIRS_SAMPLED]
    to_next = np.median(_unlikeness(looks, frames[places], frames[places + 1]))
    if to_next > MOST_UNLIKENESS:
        return False
    ours, theirs = draws.choice(frames, PAIRS_SAMPLED), draws.choice(others, PAIRS_SAMPLED)
    to_others = _unlikeness(looks, ours, theirs)[ours != theirs].mean()
    return bool(to_next < MOST_SHARE_OF_USUAL * to_others)


def _unlikeness(looks: Looks, first: Indices, second: Indices) -> NDArray[np.float64]:
    """Return one minus the correlation of each pair's thumbnails, which a change of exposure leaves as it is."""

    def standardised(images: Indices) -> NDArray[np.float64]:
        grey = looks.grey[images].reshape(len(images), -1).astype(np.float64)
        grey -= grey.mean(1, keepdims=True)
        return grey / np.maximum(np.linalg.norm(grey, axis=1, keepdims=True), 1)

    return 1 - (standardised(first) * standardised(second)).sum(1)
