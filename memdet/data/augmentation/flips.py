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
        if view.flip_x:
            flipped = _with_mirrored_classes(record, self.horizontal)
            if flipped is None:
                view = replace(view, flip_x=False)
            else:
                record = flipped
        if view.flip_y:
            flipped = _with_mirrored_classes(record, self.vertical)
            if flipped is None:
                view = replace(view, flip_y=False)
            else:
                record = flipped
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


def _with_mirrored_classes(record: Mapping[str, Any], images: MirrorImages) -> Mapping[str, Any] | None:
    """Return None if one of the objects has no class once it is mirrored."""
    if not images:
        return record
    annotations = []
    for entry in record["annotations"]:
        image = images.get(entry["category_id"], entry["category_id"])
        if image is None:
            return None
        annotations.append({**entry, "category_id": image})
    return {**record, "annotations": annotations}
