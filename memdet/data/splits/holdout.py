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
BLOCKS_HELD = 3
SHORT_BLOCK_FRAMES = 50

Mask = NDArray[np.bool_]
Group = list[int]  # images that stay on one side


@dataclass(frozen=True)
class HoldOut:
    """Which images validate, and how many videos and copies had to be kept together for that."""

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
    # Both give each image the number of its group of copies, (images,).
    look_alikes = joined(group_look_alikes(looks), namesakes)
    identical = joined(looks.pixel_ids, namesakes)
    if len(videos) == 1:
        must_be_cut = [True]
    else:
        must_be_cut = _have_own_classes(records, videos)

    # In slow footage each frame looks like the next, and all become one group. So each attempt keeps less together.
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
        copy_count = len(paths) - len(np.unique(copies))
        return HoldOut(is_held, whole_videos=is_cut.count(False), cut_videos=is_cut.count(True), copies=copy_count)
    return None


def hold_out_by_name(records: Records, fraction: float) -> HoldOut | None:
    """Choose without a look at the images, as `dataloader.dataset.group_copies=False` asks."""
    groups = defaultdict(list)
    for index, path in enumerate(records.file_names):
        groups[_place_in_order(path)].append(index)
    is_held = _take(records, fraction, [groups[key] for key in sorted(groups)], keep_to_share=False)
    if is_held is None:
        return None
    return HoldOut(is_held)


class _Selection:
    """The images that are held out so far. It never gives up a class's last training image."""

    def __init__(self, records: Records) -> None:
        trainable = records.with_objects(records.trainable)
        self.is_held = np.zeros(len(records), bool)
        self.has_objects = trainable.object_counts > 0  # (images,)
        self._class_ids = trainable.class_ids  # (objects,)
        self._starts = starts_of(trainable.object_counts)
        self._left_to_train = np.bincount(self._class_ids)  # (classes,) objects

    def take_if_spare(self, group: Group) -> bool:
        """Hold a group out if training can spare it, and return whether it can."""
        class_ids = np.concatenate([self._class_ids[self._starts[image] : self._starts[image + 1]] for image in group])
        classes, counts = np.unique(class_ids, return_counts=True)
        if (self._left_to_train[classes] <= counts).any():
            return False
        self._left_to_train[classes] -= counts
        self.is_held[group] = True
        return True

    def take_images(self, wanted: int, groups: list[Group], keep_to_share: bool) -> None:
        """Take groups in their order until `wanted` images are held."""
        for group in groups:
            if wanted <= 0:
                return
            if keep_to_share and len(group) > 2 * wanted:  # it would overshoot by more than is still missing
                continue
            if self.take_if_spare(group):
                wanted -= len(group)

    def take_smallest(self, groups: list[Group]) -> bool:
        """Take the smallest group that can be spared, and return whether there is one."""
        return any(self.take_if_spare(group) for group in sorted(groups, key=len))


def _take(
    records: Records, fraction: float, groups: list[Group], keep_to_share: bool, may_top_up: bool = False
) -> Mask | None:
    """Take groups in their order until `fraction` of the images are held. Return None if none can be spared.

    With `keep_to_share`, a group that would overshoot the share by too much is passed over. With `may_top_up`, one of
    those is taken after all if under half of the share is reached.
    """
    selection = _Selection(records)
    labelled, background = [], []
    for group in groups:
        if selection.has_objects[group].any():
            labelled.append(group)
        else:
            background.append(group)

    # Images without objects are shared out in the same proportion as the others.
    labelled_wanted = max(round(fraction * sum(map(len, labelled))), 1)
    background_wanted = round(fraction * sum(map(len, background)))
    selection.take_images(labelled_wanted, labelled, keep_to_share)
    selection.take_images(background_wanted, background, keep_to_share)

    held_share = selection.is_held[selection.has_objects].mean()
    if held_share == 0:  # every group overshoots, as each of two videos does
        if not selection.take_smallest(labelled):
            return None
    elif may_top_up and held_share < fraction / 2:
        # A few photos beside a few long videos are too little to judge by, so the shortest video joins them.
        not_held = [group for group in labelled if not selection.is_held[group[0]]]
        selection.take_smallest([group for group in not_held if len(group) <= len(records) / 2])
    return selection.is_held


def _in_order(paths: Sequence[str], group_numbers: Indices) -> list[Group]:
    """Return the images of each group, with the groups in the order in which to take them."""
    groups = defaultdict(list)
    for image, number in enumerate(group_numbers.tolist()):
        groups[number].append(image)

    def place(group: Group) -> tuple[bytes, str]:
        # By one name, and not by the least of all its names' hashes, with which the largest groups would come first.
        return _place_in_order(min(paths[image] for image in group))

    return sorted(groups.values(), key=place)


def _place_in_order(path: str) -> tuple[bytes, str]:
    name = photo_name(path).encode("utf-8", "surrogatepass")
    return hashlib.sha256(SEED + name).digest(), os.path.dirname(path)


def _namesakes(paths: Sequence[str]) -> Pairs:
    """Pair Roboflow's copies of a photo wherever they lie, and the files of a folder that differ only in suffix."""
    first_images: dict[tuple[str, str], int] = {}
    pairs = []
    for image, path in enumerate(paths):
        is_roboflow_copy = ROBOFLOW_COPY.search(stem_of(path))
        folder = "" if is_roboflow_copy else os.path.dirname(path)
        first_image = first_images.setdefault((folder, photo_name(path)), image)
        pairs.append((first_image, image))
    return np.array(pairs)


def _have_own_classes(records: Records, videos: list[Indices]) -> list[bool]:
    """Say which videos mostly show classes that nothing else does, as when each product was filmed by itself.

    Held out whole, such a video would leave its classes unlearned. Trained on whole, it would leave them unscored.
    """
    trainable = records.with_objects(records.trainable)
    source_count = len(videos) + 1  # the last source stands for all images that are in no video
    source_of_image = np.full(len(records), len(videos))
    for number, frames in enumerate(videos):
        source_of_image[frames] = number
    sources = source_of_image[trainable.owners]  # (objects,)
    class_ids = trainable.class_ids  # (objects,)

    class_source_pairs = np.unique(np.column_stack([class_ids, sources]), axis=0)
    has_one_source = np.bincount(class_source_pairs[:, 0]) == 1  # (classes,)
    objects_of_own_classes = np.bincount(sources, weights=has_one_source[class_ids], minlength=source_count)
    all_objects = np.bincount(sources, minlength=source_count)
    is_mostly_own = 2 * objects_of_own_classes > all_objects  # (sources,)
    return is_mostly_own[:-1].tolist()


def _frames_together(videos: list[Indices], is_cut: list[bool], copies: Indices, fraction: float) -> Pairs:
    """Pair the frames that must stay on one side: those of a whole video, or of each block of a video that is cut."""
    pairs: list[tuple[int, int]] = []
    for frames, cut in zip(videos, is_cut, strict=True):
        pieces = _blocks(frames, copies, fraction) if cut else [frames]
        for piece in pieces:
            pairs += [(piece[0], frame) for frame in piece[1:]]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _blocks(frames: Indices, copies: Indices, fraction: float) -> Iterator[Indices]:
    """Yield runs of frames. Only the first of some copies is in a run, so that copies do not tie two runs together."""
    frames_wanted = max(fraction * len(frames), 1)
    blocks_held = min(max(int(frames_wanted // SHORT_BLOCK_FRAMES), 1), BLOCKS_HELD)
    block_count = max(round(len(frames) / frames_wanted * blocks_held), 2)

    _, first_places = np.unique(copies[frames], return_index=True)
    is_first = np.zeros(len(frames), bool)
    is_first[first_places] = True
    for places in np.array_split(np.arange(len(frames)), block_count):
        yield frames[places[is_first[places]]]
