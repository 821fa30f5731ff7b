"""Finding the pictures that are masks, and the image of each.

A mask has a telling name, looks like one, and has an image. No one of these is enough: a folder called `masks` may
hold photos of face masks.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from memdet.data.formats.masks.pixels import looks_like_masks
from memdet.data.formats.shared.split_names import SPLIT_WORDS, split_in, words_of
from memdet.data.formats.shared.tree import MaskFile, Tree, folded, is_within, stem_of
from memdet.data.formats.shared.uploads import UPLOAD_PREFIX

MASK_WORD = re.compile(
    r"(mask|label|annot|anno|ann|annotation|gt|groundtruth|truth|seg|segm|segmentation|segmap|semantic"
    r"|semseg|instance|inst|trimap|target|matte|labelmap|labelid|instanceid|labeltrainid|gtfine|gtcoarse|manual)s?"
    r"|segmentation(class|object)\w*"
)
MASK_ENDING = re.compile(r"l|m|lab|lbl|colou?r|id|ids|class|classes|object|objects|binary")  # only after a name
IMAGE_WORD = re.compile(
    r"(image|img|jpegimage|photo|picture|frame|input|original|source|leftimg8bit)s?|rgb|sat|raw|jpe?g|png|tiff?|bmp"
)
DRAWING_WORD = re.compile(r"vis|viz|visuali[sz]ations?|visuali[sz]ed|overlays?|previews?")
NEGATION = frozenset({"no", "non", "not", "with", "without", "incorrect", "wearing"})  # as in `without_mask`
GLUED_SPLIT = re.compile(r"^(train|val|test)(?=annot|mask|label|gt)", re.IGNORECASE)  # as in `trainannot`
SEPARATORS = re.compile(r"[\s_.-]+")


def set_masks_apart(tree: Tree, mask_folder: str | None) -> None:
    """Move the masks from `tree.images` to `tree.masks`.

    `mask_folder` is a name that a config gives their folder. With None, as a last resort, any name will do.
    """
    for folder in tree.mask_folders:
        tree.add(folder)
    groups = [
        (folder, names)
        for folder in sorted(tree.images)
        for names, is_beside in _candidates(folder, tree, mask_folder)
        if looks_like_masks([os.path.join(folder, name) for name in names if not _is_drawing(name)], is_beside)
    ]
    if groups:
        _move_masks(groups, tree)
    for folder in tree.mask_folders:
        tree.images = {path: names for path, names in tree.images.items() if not is_within(path, folder)}


def _move_masks(groups: list[tuple[str, list[str]]], tree: Tree) -> None:
    taken = defaultdict(set)
    for folder, names in groups:
        taken[folder].update(names)
    images = _Images(tree, taken)
    labelled = set(map(stem_of, tree.files(".txt", ".xml", ".json")))
    for folder, names in groups:
        masks = images.pair([os.path.join(folder, name) for name in names])
        # A scan called `label_1.png` is as flat as a mask, but has a label file that `photo_1.png` does not share.
        paired = [(stem_of(mask.path), stem_of(mask.image)) for mask in masks if mask.image]
        if any(own != other and own in labelled for own, other in paired):
            continue
        if paired or _is_surely_for_masks(folder, tree, has_images=bool(images.by_stem)):
            tree.masks += [mask for mask in masks if not any(map(_is_drawing, mask.words))]
            moved = set(names)
            tree.images[folder] = [name for name in tree.images[folder] if name not in moved]
    tree.images = {folder: names for folder, names in tree.images.items() if names}


def _is_drawing(name: str) -> bool:
    """Whether a name is that of a mask drawn over its photo, for people to look at."""
    return any(map(DRAWING_WORD.fullmatch, words_of(name)))


def names_masks(name: str) -> bool:
    """Whether a folder's name, such as `masks`, `train_gt` or `SegmentationClass`, is one for masks."""
    words = words_of(name)
    return any(map(MASK_WORD.fullmatch, words)) and NEGATION.isdisjoint(words)


def _is_surely_for_masks(folder: str, tree: Tree, has_images: bool) -> bool:
    """Whether pictures are masks though none has an image, as in an export without them."""
    if any(is_within(folder, other) for other in tree.mask_folders):
        return True
    top = folded(next(iter(_parts(folder, tree)), ""))
    if os.path.isdir(os.path.join(tree.root, "images")):
        return top in ("masks", "labels", "annotations")
    return top == "masks" and not has_images


def expected_image(mask: str, tree_root: str) -> str:
    """Return where a mask's missing image should be, for the checks to name."""
    parts = os.path.relpath(os.path.dirname(mask), tree_root).split(os.sep) if is_within(mask, tree_root) else []
    folder = os.path.join(tree_root, *("images" if names_masks(part) else part for part in parts))
    path = os.path.normpath(os.path.join(folder, f"{stem_of(mask)}.jpg"))
    return f"{path}.jpg" if path == mask else path


def _parts(folder: str, tree: Tree) -> list[str]:
    """Return the names on the way to a folder from the dataset's root, or from where their paths part."""
    parts = folder.split(os.sep)
    shared = sum(takewhile(bool, map(str.__eq__, parts, tree.root.split(os.sep))))
    return [GLUED_SPLIT.sub(r"\1_", part) for part in parts[shared:]]


def _candidates(folder: str, tree: Tree, mask_folder: str | None) -> Iterable[tuple[list[str], bool]]:
    """Yield groups of a folder's pictures whose names may be those of masks, and whether only their suffix says so."""
    names = sorted(tree.images[folder])
    is_for_masks = False
    for part in _parts(folder, tree):  # the last name that says either counts
        if mask_folder is None or names_masks(part) or part == os.path.basename(mask_folder):
            is_for_masks = True
        elif any(map(IMAGE_WORD.fullmatch, words_of(part))) and not set(words_of(part)) <= {"png", "raw", "rgb"}:
            is_for_masks = False
    marked = [name for name in names if _is_marked(name)]
    if marked and len(marked) < len(names):
        yield marked, False
        names = sorted(set(names).difference(marked))
        keys = {_key(name) for name in marked}
        is_for_masks = is_for_masks and keys.isdisjoint(map(_key, names))
    elif marked:
        is_for_masks = True
    photos = {stem_of(name) for name in names if name.lower().endswith((".jpg", ".jpeg"))}
    twins = [name for name in names if name.lower().endswith(".png") and stem_of(name) in photos]
    if twins:
        yield twins, True
    elif is_for_masks:
        yield names, False


def _tokens(name: str) -> list[str]:
    return SEPARATORS.split(stem_of(name))


def _is_marked(name: str) -> bool:
    """Whether a name is like `a_mask.png`, `a_mask_2.png`, `mask_a.png` or `a_L.png`."""
    tokens = _tokens(name.lower())
    if len(tokens) == 1:
        tokens = re.split(r"(?<=[a-z])(?=\d)", tokens[0], maxsplit=1)
    return any(map(MASK_WORD.fullmatch, (tokens[0], *tokens[-2:]))) or (
        len(tokens) > 1 and bool(MASK_ENDING.fullmatch(tokens[-1]))
    )


def _key(name: str) -> tuple[str, ...]:
    """Return what `img_001.jpg`, `001_mask.png` and `mask001.png` have in common."""
    tokens = [part for token in _tokens(folded(name)) for part in _without_word_before_number(token)]
    tokens = [token for token in tokens if not MASK_WORD.fullmatch(token) and not IMAGE_WORD.fullmatch(token)]
    return tuple(tokens)


def _without_word_before_number(token: str) -> Sequence[str]:
    match = re.fullmatch(r"([a-z]+)(\d+)", token)
    return match.groups() if match else (token,)


def _lowered(words: Iterable[str]) -> list[str]:
    return [word for text in words for word in words_of(text)]


class _Images:
    """The pictures that are no masks, by their names."""

    def __init__(self, tree: Tree, taken: dict[str, set[str]]) -> None:
        self.tree = tree
        self.by_stem: dict[str, dict[str, str]] = defaultdict(dict)  # the path, by name and folder
        self.by_key: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        self.roles: dict[str, frozenset[str]] = {}
        self.by_role: dict[frozenset[str], list[str]] = defaultdict(list)
        for folder, names in sorted(tree.images.items()):
            if not NEGATION.isdisjoint(words_of(os.path.basename(folder))):
                continue
            own = sorted(set(names) - taken.get(folder, set()))
            if own:
                self.by_role[self._role(folder)].append(folder)
            for name in own:
                self.by_stem[folded(stem_of(name))].setdefault(folder, os.path.join(folder, name))
                self.by_key[_key(name)].setdefault(folder, os.path.join(folder, name))

    def pair(self, paths: list[str]) -> list[MaskFile]:
        """Pair the masks of one folder, by the first way of naming that fits any of them."""
        folder = os.path.dirname(paths[0])
        image = None if self._twins(folder) else self._named_by_folder(paths[0])
        images = [image or self._named_alike(path) for path in paths]
        if not any(images):
            images = [self._named_by_folder(path) for path in paths]
        # `a_cat.png` and `a_mask_2.png` belong to `a.jpg`. But among `a_1.png` and `a_2.png`, `a.jpg` is no stand-in.
        plain = [path for path, image in zip(paths, images, strict=True) if image and not _is_marked(path)]
        if not plain:
            images = [image or self._named_with_more(path) for path, image in zip(paths, images, strict=True)]
        return [MaskFile(path, image, self._own_words(path, image)) for path, image in zip(paths, images, strict=True)]

    def _named_alike(self, path: str) -> str | None:
        name = os.path.basename(path)
        for spelling in dict.fromkeys([name, UPLOAD_PREFIX.sub("", name)]):
            for holders in (self.by_stem.get(folded(stem_of(spelling))), self.by_key.get(_key(spelling))):
                if image := self._nearest(path, holders):
                    return image
        return None

    def _named_by_folder(self, path: str) -> str | None:
        """An image may have a folder with a mask for each object: `masks/a/1.png`, or `a/masks/1.png`."""
        for part in reversed(_parts(os.path.dirname(path), self.tree)[-2:]):
            if image := self._nearest(path, self.by_stem.get(folded(part))):
                return image
        return None

    def _named_with_more(self, path: str) -> str | None:
        key = _key(os.path.basename(path))
        found = (self._nearest(path, self.by_key.get(key[:count])) for count in range(len(key) - 1, 0, -1))
        return next(filter(None, found), None)

    def _nearest(self, path: str, holders: dict[str, str] | None) -> str | None:
        """Of the images with a fitting name, by folder, return the one whose folder belongs to the mask's."""
        if not holders:
            return None
        folder = os.path.dirname(path)
        if folder in holders:
            return holders[folder]
        role = self._role(folder)
        # Beside a twin, such as images/a for masks/a, an image that is not there is missing.
        twins = self._twins(folder)
        split = split_in(os.sep.join(_parts(folder, self.tree)))
        fitting = [at for at in twins if at in holders] if twins and role else list(holders)
        fitting = [at for at in fitting if not split or split_in(os.sep.join(_parts(at, self.tree))) in (split, None)]

        def likeness(other: str) -> tuple[int, bool]:
            has_image_word = any(map(IMAGE_WORD.fullmatch, _lowered(_parts(other, self.tree))))
            return -len(role ^ self._role(other)), has_image_word

        return holders[max(fitting, key=likeness)] if fitting else None

    def _twins(self, folder: str) -> list[str]:
        return self.by_role.get(self._role(folder), [])

    def _role(self, folder: str) -> frozenset[str]:
        """Return what a folder of masks and its folder of images have in common."""
        if folder not in self.roles:
            words = [word for part in _parts(folder, self.tree) for word in SEPARATORS.split(folded(part))]
            words = [word for word in words if not MASK_WORD.fullmatch(word) and not IMAGE_WORD.fullmatch(word)]
            self.roles[folder] = frozenset(SPLIT_WORDS.get(word, word) for word in words)
        return self.roles[folder]

    def _own_words(self, path: str, image: str | None) -> tuple[str, ...]:
        def words(file: str) -> list[str]:
            parts = [*_parts(os.path.dirname(file), self.tree), UPLOAD_PREFIX.sub("", stem_of(file))]
            return [word for part in parts for word in re.split(r"[_.-]+", part) if word]

        shared = set(map(folded, words(image))) if image else set()
        return tuple(word for word in words(path) if folded(word) not in shared)
