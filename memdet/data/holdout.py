"""Setting a share of the training images aside for validation."""

import hashlib
import os
import re
from collections import defaultdict

import numpy as np

from memdet.data.formats.tree import folded, stem_of
from memdet.data.records import Records, starts_of

SEED = b"memdet hold-out 1"  # changing it changes every user's validation set
ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9a-z]+$")  # augmented copies of one photo differ only in this


def hold_out(records: Records, fraction: float) -> tuple[Records, Records] | None:
    """Return training and validation records, or None if no labelled image can be spared.

    Images are taken in the order of a hash of their names. So the choice does not depend on the folder, the format or
    the run's seed, and it changes little as images are added. A class's last training image is never taken.
    """
    usable = records.with_objects(records.trainable)
    class_ids, starts = usable.class_ids, starts_of(usable.object_counts)
    remaining = np.bincount(class_ids)
    held = np.zeros(len(records), bool)
    groups = _groups(records.file_names)
    for labelled in (True, False):  # background images are shared out in the same proportion
        kind = [group for group in groups if any(starts[at + 1] > starts[at] for at in group) == labelled]
        wanted = max(round(fraction * sum(map(len, kind))), labelled)
        for group in kind:
            if wanted <= 0:
                break
            taken = np.concatenate([class_ids[starts[at] : starts[at + 1]] for at in group])
            classes, counts = np.unique(taken, return_counts=True)
            if (remaining[classes] > counts).all():
                remaining[classes] -= counts
                held[group] = True
                wanted -= len(group)
    if not usable.object_counts[held].any():
        return None
    return records.select(np.flatnonzero(~held)), records.select(np.flatnonzero(held))


def _groups(paths: list[str]) -> list[list[int]]:
    """Return the images that belong on one side together, in the order in which to take them."""
    groups = defaultdict(list)
    for index, path in enumerate(paths):
        name = folded(ROBOFLOW_COPY.sub("", stem_of(path))).encode("utf-8", "surrogatepass")
        groups[hashlib.sha256(SEED + name).digest(), os.path.dirname(path)].append(index)
    return [groups[key] for key in sorted(groups)]
