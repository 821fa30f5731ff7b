"""Finding the pictures that are masks.

A mask has a telling name, looks like a mask, and has an image. No one of these is enough, since a folder called
`masks` may hold photos of face masks.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from memdet.data.formats.masks.pairing import Photos, folder_names, is_named_as_mask, name_key
from memdet.data.formats.masks.pixels import looks_like_masks
from memdet.data.formats.shared.mask_names import DRAWING_WORD, IMAGE_WORD, names_masks
from memdet.data.formats.shared.split_names import words_of
from memdet.data.formats.shared.tree import MaskFile, Tree, folded, is_within, stem_of

WORDS_FOR_EITHER = frozenset({"png", "raw", "rgb"})  # `masks/png` still holds masks


@dataclass(frozen=True)
class _Candidates:
    """Pictures of one folder whose names may be those of masks."""

    folder: str
    names: list[str]
    only_suffix_tells: bool = False  # as with `a.png` beside `a.jpg`

    @property
    def paths(self) -> list[str]:
        return [os.path.join(self.folder, name) for name in self.names]

    def look_like_masks(self) -> bool:
        paths = [os.path.join(self.folder, name) for name in self.names if not _is_drawing(name)]
        return looks_like_masks(paths, strictly=self.only_suffix_tells)


def set_masks_apart(tree: Tree, mask_folder: str | None) -> None:
    """Move the masks from `tree.images` to `tree.masks`.

    `mask_folder` is a name that a config gives to their folder. With None, as a last resort, any name will do.
    """
    for folder in tree.mask_folders:
        tree.add(folder)
    groups = []
    for folder in sorted(tree.images):
        groups += [group for group in _candidates_in(folder, tree, mask_folder) if group.look_like_masks()]
    if groups:
        _move_masks(groups, tree)
    for folder in tree.mask_folders:
        tree.images = {path: names for path, names in tree.images.items() if not is_within(path, folder)}


def expected_image(mask: str, root: str) -> str:
    """Return where a mask's missing image should be, for the checks to report."""
    folder = root
    if is_within(mask, root):
        for name in os.path.relpath(os.path.dirname(mask), root).split(os.sep):
            folder = os.path.join(folder, "images" if names_masks(name) else name)
    path = os.path.normpath(os.path.join(folder, f"{stem_of(mask)}.jpg"))
    if path == mask:
        return f"{path}.jpg"
    return path


def _candidates_in(folder: str, tree: Tree, mask_folder: str | None) -> Iterator[_Candidates]:
    names = sorted(tree.images[folder])
    is_for_masks = _is_named_for_masks(folder, tree, mask_folder)
    marked = [name for name in names if is_named_as_mask(name)]
    if marked and len(marked) == len(names):
        is_for_masks = True
    elif marked:
        yield _Candidates(folder, marked)
        names = sorted(set(names).difference(marked))
        others_are_their_photos = not set(map(name_key, marked)).isdisjoint(map(name_key, names))
        is_for_masks = is_for_masks and not others_are_their_photos

    jpeg_stems = {stem_of(name) for name in names if name.lower().endswith((".jpg", ".jpeg"))}
    png_twins = [name for name in names if name.lower().endswith(".png") and stem_of(name) in jpeg_stems]
    if png_twins:
        yield _Candidates(folder, png_twins, only_suffix_tells=True)
    elif is_for_masks:
        yield _Candidates(folder, names)


def _is_named_for_masks(folder: str, tree: Tree, mask_folder: str | None) -> bool:
    """The last name on the way from the root that speaks of masks or of images counts."""
    for name in reversed(folder_names(folder, tree)):
        if mask_folder is None or names_masks(name) or name == os.path.basename(mask_folder):
            return True
        words = words_of(name)
        if any(map(IMAGE_WORD.fullmatch, words)) and not WORDS_FOR_EITHER.issuperset(words):
            return False
    return False


def _move_masks(groups: list[_Candidates], tree: Tree) -> None:
    candidate_names = defaultdict(set)
    for group in groups:
        candidate_names[group.folder].update(group.names)
    photos = Photos(tree, candidate_names)
    labelled_stems = set(map(stem_of, tree.files(".txt", ".xml", ".json")))

    for group in groups:
        masks = photos.pair(group.paths)
        if any(_has_labels_of_its_own(mask, labelled_stems) for mask in masks):
            continue
        if any(mask.image for mask in masks) or _is_surely_for_masks(group.folder, tree, photos.exist):
            tree.masks += [mask for mask in masks if not any(map(_is_drawing, mask.words))]
            moved = set(group.names)
            tree.images[group.folder] = [name for name in tree.images[group.folder] if name not in moved]
    tree.images = {folder: names for folder, names in tree.images.items() if names}


def _has_labels_of_its_own(mask: MaskFile, labelled_stems: set[str]) -> bool:
    """A scan called `label_1.png` is as flat as a mask, but it has a label file that `photo_1.png` does not share."""
    stem = stem_of(mask.path)
    return mask.image is not None and stem != stem_of(mask.image) and stem in labelled_stems


def _is_surely_for_masks(folder: str, tree: Tree, has_photos: bool) -> bool:
    """Whether pictures are masks although none has an image, as in an export that was made without the images."""
    if any(is_within(folder, other) for other in tree.mask_folders):
        return True
    top = folded(next(iter(folder_names(folder, tree)), ""))
    if os.path.isdir(os.path.join(tree.root, "images")):
        return top in ("masks", "labels", "annotations")
    return top == "masks" and not has_photos


def _is_drawing(name: str) -> bool:
    """Whether a name is that of a mask that is drawn over its photo, for people to look at."""
    return any(map(DRAWING_WORD.fullmatch, words_of(name)))
