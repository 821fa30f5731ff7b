"""Keeping the classes true when an image is flipped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memdet.data.augmentation.views import View
from memdet.errors import ConfigError

# By a class's index, the index of its mirror image, or None if that is no class. A class that is absent stays itself.
MirrorImages = dict[int, int | None]


@dataclass(frozen=True)
class Mirrors:
    """What each flip does to the classes."""

    horizontal: MirrorImages = field(hash=False)
    vertical: MirrorImages = field(hash=False)

    def apply(self, record: Mapping[str, Any], view: View) -> tuple[Mapping[str, Any], View]:
        """Return the record with the classes that its flipped objects have, or the view without that flip."""
        record, flip_x = _flipped_if_possible(record, view.flip_x, self.horizontal)
        record, flip_y = _flipped_if_possible(record, view.flip_y, self.vertical)
        view = replace(view, flip_x=flip_x, flip_y=flip_y)
        return record, view


NO_MIRRORS = Mirrors({}, {})


def mirror_images(pairs: Any, classes: Sequence[str], key: str) -> MirrorImages:
    """Turn a config's map of names, which gives each pair once, into indices that go both ways."""
    if not isinstance(pairs, Mapping):
        raise ConfigError(f"{key} is {pairs!r}, but takes auto, or a map such as {{left_hand: right_hand}}.")
    indices = {name: index for index, name in enumerate(classes)}

    def index_of(name: object) -> int:
        if str(name) not in indices:
            raise ConfigError(f"{key} names '{name}', and the data has no such class. It has {', '.join(classes)}.")
        return indices[str(name)]

    images: MirrorImages = {}

    def add(index: int, image: int | None) -> None:
        if images.setdefault(index, image) != image:
            raise ConfigError(f"{key} gives '{classes[index]}' two different mirror images. Name each class only once.")

    for name, partner in pairs.items():
        if partner is None:
            add(index_of(name), None)
        else:
            add(index_of(name), index_of(partner))
            add(index_of(partner), index_of(name))
    return images


def _flipped_if_possible(record: Mapping[str, Any], flip: bool, images: MirrorImages) -> tuple[Mapping[str, Any], bool]:
    """Return the record with its classes after a flip, and whether to flip: not if an object would have no class."""
    if not flip or not images:
        return record, flip
    annotations = []
    for entry in record["annotations"]:
        image = images.get(entry["category_id"], entry["category_id"])
        if image is None:
            return record, False
        annotations.append({**entry, "category_id": image})
    return {**record, "annotations": annotations}, True
