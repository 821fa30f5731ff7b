"""Setting a share of the training images aside for validation, so that the model has seen nothing like them."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.records import Indices, Records, starts_of
from memdet.data.formats.shared.tree import stem_of
from memdet.data.splits.footage import ROBOFLOW_COPY, find_videos, photo_name
from memdet.data.splits.lookalikes import Looks, Pairs, group_look_alikes, joined

SEED = b"memdet hold-out 1"  # changing it changes every user's validation set
# A video's share is held out in this many blocks, or in fewer if they would be short: a block's ends resemble training.
BLOCKS_HELD, SHORT_BLOCK = 3, 50

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class HoldOut:
    is_held: Mask  # (images,)
    whole_videos: int = 0  # those whose frames stay on one side
    cut_videos: int = 0  # those that are divided in blocks of frames
    copies: int = 0  # the images that stay with an earlier copy of theirs


def hold_out(records: Records, fraction: float, looks: Looks) -> HoldOut | None:
    """Choose the validation images, or return None if no labelled image can be spared.

    Copies stay together, and so do a video's frames. These groups are taken in the order of a hash of their names. So
    the choice does not depend on the format or the run's seed, and it changes little as images are added.
    """
    paths = records.file_names
    videos = find_videos(paths, looks)
    namesakes = _namesakes(paths)
    look_alikes = joined(group_look_alikes(looks), namesakes)
    identical = joined(looks.pixel_ids, namesakes)
    must_be_cut = [True] if len(videos) == 1 else _have_own_classes(records, videos)

    # In slow footage each frame looks like the next, and all become one group. Then less is kept together.
    attempts = [(look_alikes, must_be_cut), (identical, must_be_cut), (identical, [True] * len(videos))]
    for copies, is_cut in attempts:
        groups = joined(copies, _frames_together(videos, is_cut, copies, fraction))
        can_cut_finer = any(is_cut) and copies is look_alikes
        is_held = _take(records, fraction, _in_order(paths, groups), keep_to_share=True, may_top_up=not can_cut_finer)
        if is_held is None:
            continue
        is_too_few = is_held.mean() < fraction / 2
        if is_too_few and can_cut_finer:
            continue
        return HoldOut(is_held, is_cut.count(False), is_cut.count(True), len(paths) - len(np.unique(copies)))
    return None


def hold_out_by_name(records: Records, fraction: float) -> HoldOut | None:
    """Choose without a look at the images, as `dataloader.dataset.group_copies=False` asks."""
    groups = defaultdict(list)
    for index, path in enumerate(records.file_names):
        groups[_place_in_order(path)].append(index)
    is_held = _take(records, fraction, [groups[key] for key in sorted(groups)], keep_to_share=False)
    return None if is_held is None else HoldOut(is_held)


def _take(
    records: Records, fraction: float, groups: list[list[int]], keep_to_share: bool, may_top_up: bool = False
) -> Mask | None:
    """Take groups in their order, but never a class's last training image.

    With `keep_to_share`, pass over a group that would overshoot the share by more than is still missing.
    With `may_top_up`, take one of those after all if under half of the share is reached.
    """
    usable = records.with_objects(records.trainable)
    class_ids, counts = usable.class_ids, usable.object_counts
    starts, remaining = starts_of(counts), np.bincount(class_ids)
    is_held = np.zeros(len(records), bool)

    def take_if_spare(group: list[int]) -> bool:
        taken = np.concatenate([class_ids[starts[at] : starts[at + 1]] for at in group])
        classes, class_counts = np.unique(taken, return_counts=True)
        is_spare = bool((remaining[classes] > class_counts).all())
        if is_spare:
            remaining[classes] -= class_counts
            is_held[group] = True
        return is_spare

    labelled = [group for group in groups if any(counts[at] for at in group)]
    background = [group for group in groups if not any(counts[at] for at in group)]
    for kind, least in ((labelled, 1), (background, 0)):  # background images are shared out in the same proportion
        wanted = max(round(fraction * sum(map(len, kind))), least)
        for group in kind:
            if wanted <= 0:
                break
            overshoots = keep_to_share and len(group) > 2 * wanted
            if not overshoots and take_if_spare(group):
                wanted -= len(group)
    if not counts[is_held].any():  # every group overshoots, as each of two videos does
        return is_held if any(map(take_if_spare, sorted(labelled, key=len))) else None
    # A few photos beside a few long videos are too little to judge by, so the shortest video joins them.
    if may_top_up and is_held[counts > 0].mean() < fraction / 2:
        left = [group for group in labelled if not is_held[group[0]] and len(group) <= len(records) / 2]
        for group in sorted(left, key=len):
            if take_if_spare(group):
                break
    return is_held


def _in_order(paths: Sequence[str], groups: Indices) -> list[list[int]]:
    """Return the images of each group, with the groups in the order in which to take them."""
    members = defaultdict(list)
    for index, group in enumerate(groups.tolist()):
        members[group].append(index)
    # By one name, and not by the least of all its names' hashes, with which the largest groups would come first.
    return sorted(members.values(), key=lambda images: _place_in_order(min(paths[at] for at in images)))


def _place_in_order(path: str) -> tuple[bytes, str]:
    name = photo_name(path).encode("utf-8", "surrogatepass")
    return hashlib.sha256(SEED + name).digest(), os.path.dirname(path)


def _namesakes(paths: Sequence[str]) -> Pairs:
    """Pair Roboflow's copies of a photo wherever they lie, and the files of a folder that differ only in suffix."""
    firsts: dict[tuple[str, str], int] = {}
    pairs = []
    for index, path in enumerate(paths):
        folder = "" if ROBOFLOW_COPY.search(stem_of(path)) else os.path.dirname(path)
        pairs.append((firsts.setdefault((folder, photo_name(path)), index), index))
    return np.array(pairs)


def _have_own_classes(records: Records, videos: list[Indices]) -> list[bool]:
    """Say which videos mostly show classes that nothing else does, as when each product was filmed by itself.

    Held out whole, those classes would not be learned, and otherwise they would not be scored.
    """
    usable = records.with_objects(records.trainable)
    video_of = np.full(len(records), len(videos))  # the last number stands for all other images
    for number, frames in enumerate(videos):
        video_of[frames] = number
    sources, class_ids = video_of[usable.owners], usable.class_ids  # (objects,)
    shown = np.unique(np.column_stack([class_ids, sources]), axis=0)
    has_one_source = np.bincount(shown[:, 0]) == 1  # (classes,)
    own = np.bincount(sources, has_one_source[class_ids], minlength=len(videos) + 1)
    total = np.bincount(sources, minlength=len(videos) + 1)
    return (2 * own > total)[:-1].tolist()


def _frames_together(videos: list[Indices], is_cut: list[bool], copies: Indices, fraction: float) -> Pairs:
    pairs: list[tuple[int, int]] = []
    for frames, cut in zip(videos, is_cut, strict=True):
        for piece in _blocks(frames, copies, fraction) if cut else [frames]:
            pairs += [(piece[0], frame) for frame in piece[1:]]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _blocks(frames: Indices, copies: Indices, fraction: float) -> Iterator[Indices]:
    """Yield runs of frames. Of copies only the first is in one, so that they do not tie two runs together."""
    wanted = max(fraction * len(frames), 1)
    blocks_held = min(max(int(wanted // SHORT_BLOCK), 1), BLOCKS_HELD)
    count = max(round(len(frames) / wanted * blocks_held), 2)
    is_first = np.zeros(len(frames), bool)
    is_first[np.unique(copies[frames], return_index=True)[1]] = True
    for places in np.array_split(np.arange(len(frames)), count):
        yield frames[places[is_first[places]]]
