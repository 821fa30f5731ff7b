"""Pairing each mask with its photo, by their names and folders."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping

from memdet.data.formats.shared.folder_search import shared_length
from memdet.data.formats.shared.mask_names import IMAGE_WORD, MASK_ENDING, MASK_WORD, NEGATIONS
from memdet.data.formats.shared.split_names import SPLIT_WORDS, split_in, words_of
from memdet.data.formats.shared.tree import MaskFile, Tree, folded, stem_of
from memdet.data.formats.shared.uploads import UPLOAD_PREFIX

Namesakes = dict[str, str]  # the paths of the photos that have one name, by folder

GLUED_SPLIT = re.compile(r"^(train|val|test)(?=annot|mask|label|gt)", re.IGNORECASE)  # as in `trainannot`
SEPARATORS = re.compile(r"[\s_.-]+")


def folder_names(folder: str, tree: Tree) -> list[str]:
    """Return the names on the way to a folder from the dataset's root, or from where their paths part."""
    names = folder.split(os.sep)
    own_names = names[shared_length(names, tree.root.split(os.sep)) :]
    return [GLUED_SPLIT.sub(r"\1_", name) for name in own_names]


def is_named_as_mask(name: str) -> bool:
    """Whether a file's name is like `a_mask.png`, `a_mask_2.png`, `mask_a.png`, `mask001.png` or `a_L.png`."""
    tokens = SEPARATORS.split(stem_of(name.lower()))
    if len(tokens) == 1:
        tokens = re.split(r"(?<=[a-z])(?=\d)", tokens[0], maxsplit=1)
    if any(map(MASK_WORD.fullmatch, (tokens[0], *tokens[-2:]))):
        return True
    return len(tokens) > 1 and MASK_ENDING.fullmatch(tokens[-1]) is not None


def name_key(name: str) -> tuple[str, ...]:
    """Return what `img_001.jpg`, `001_mask.png` and `mask001.png` have in common."""
    tokens: list[str] = []
    for token in SEPARATORS.split(stem_of(folded(name))):
        if word_and_number := re.fullmatch(r"([a-z]+)(\d+)", token):
            tokens += word_and_number.groups()
        else:
            tokens.append(token)
    return tuple(_without_kind_words(tokens))


class Photos:
    """The pictures that cannot be masks, with indexes to find them by a mask's name."""

    def __init__(self, tree: Tree, candidates: Mapping[str, set[str]]) -> None:
        """`candidates` has the names of the pictures that may be masks, by folder."""
        self._tree = tree
        self._by_stem: dict[str, Namesakes] = defaultdict(dict)
        self._by_key: dict[tuple[str, ...], Namesakes] = defaultdict(dict)
        self._roles: dict[str, frozenset[str]] = {}
        self._folders_by_role: dict[frozenset[str], list[str]] = defaultdict(list)
        for folder, names in sorted(tree.images.items()):
            if not NEGATIONS.isdisjoint(words_of(os.path.basename(folder))):
                continue  # the photos in `with_mask` are not the masks of those in `without_mask`
            photos = sorted(set(names) - candidates.get(folder, set()))
            if photos:
                self._folders_by_role[self._role(folder)].append(folder)
            for name in photos:
                path = os.path.join(folder, name)
                self._by_stem[folded(stem_of(name))].setdefault(folder, path)
                self._by_key[name_key(name)].setdefault(folder, path)

    @property
    def exist(self) -> bool:
        return bool(self._by_stem)

    def pair(self, masks: list[str]) -> list[MaskFile]:
        """Pair the masks of one folder, by the first way of naming that fits any of them."""
        photo_of_folder = None
        if not self._twins(os.path.dirname(masks[0])):
            photo_of_folder = self._named_by_folder(masks[0])
        photos = {mask: photo_of_folder or self._named_alike(mask) for mask in masks}
        if not any(photos.values()):
            photos = {mask: self._named_by_folder(mask) for mask in masks}
        # `a_cat.png` and `a_mask_2.png` belong to `a.jpg`. But where masks have their photos' own names, `a_2.png`
        # is the mask of a photo that is missing.
        have_their_photos_names = any(photo and not is_named_as_mask(mask) for mask, photo in photos.items())
        if not have_their_photos_names:
            photos = {mask: photo or self._named_with_less(mask) for mask, photo in photos.items()}
        return [MaskFile(mask, photo, self._own_words(mask, photo)) for mask, photo in photos.items()]

    def _named_alike(self, mask: str) -> str | None:
        name = os.path.basename(mask)
        for spelling in dict.fromkeys([name, UPLOAD_PREFIX.sub("", name)]):
            for namesakes in (self._by_stem.get(folded(stem_of(spelling))), self._by_key.get(name_key(spelling))):
                if photo := self._nearest(mask, namesakes):
                    return photo
        return None

    def _named_by_folder(self, mask: str) -> str | None:
        """A photo may have a folder with a mask for each object: `masks/a/1.png`, or `a/masks/1.png`."""
        last_two = folder_names(os.path.dirname(mask), self._tree)[-2:]
        for name in reversed(last_two):
            if photo := self._nearest(mask, self._by_stem.get(folded(name))):
                return photo
        return None

    def _named_with_less(self, mask: str) -> str | None:
        """Return the photo whose name is the longest start of the mask's."""
        key = name_key(os.path.basename(mask))
        for length in range(len(key) - 1, 0, -1):
            if photo := self._nearest(mask, self._by_key.get(key[:length])):
                return photo
        return None

    def _nearest(self, mask: str, namesakes: Namesakes | None) -> str | None:
        """Of the photos with a fitting name, return the one whose folder belongs to the mask's."""
        if not namesakes:
            return None
        folder = os.path.dirname(mask)
        if folder in namesakes:
            return namesakes[folder]

        role = self._role(folder)
        twins = self._twins(folder)
        if twins and role:  # with a twin, such as images/a for masks/a, a photo that is not there is missing
            fitting = [twin for twin in twins if twin in namesakes]
        else:
            fitting = list(namesakes)
        if split := self._split_of(folder):
            fitting = [other for other in fitting if self._split_of(other) in (split, None)]
        if not fitting:
            return None

        def likeness(other: str) -> tuple[int, bool]:
            words = [word for name in folder_names(other, self._tree) for word in words_of(name)]
            differing_words = role ^ self._role(other)
            return -len(differing_words), any(map(IMAGE_WORD.fullmatch, words))

        return namesakes[max(fitting, key=likeness)]

    def _split_of(self, folder: str) -> str | None:
        return split_in(os.sep.join(folder_names(folder, self._tree)))

    def _twins(self, folder: str) -> list[str]:
        return self._folders_by_role.get(self._role(folder), [])

    def _role(self, folder: str) -> frozenset[str]:
        """Return the words that a folder of masks and its folder of photos have in common."""
        if folder not in self._roles:
            words = [word for name in folder_names(folder, self._tree) for word in SEPARATORS.split(folded(name))]
            self._roles[folder] = frozenset(SPLIT_WORDS.get(word, word) for word in _without_kind_words(words))
        return self._roles[folder]

    def _own_words(self, mask: str, photo: str | None) -> tuple[str, ...]:
        """Return the words of a mask's path that its photo's path lacks."""
        photo_words = set()
        if photo:
            photo_words = set(map(folded, self._words_of_path(photo)))
        return tuple(word for word in self._words_of_path(mask) if folded(word) not in photo_words)

    def _words_of_path(self, path: str) -> list[str]:
        words = []
        for name in (*folder_names(os.path.dirname(path), self._tree), UPLOAD_PREFIX.sub("", stem_of(path))):
            words += re.findall(r"[^_.-]+", name)
        return words


def _without_kind_words(words: list[str]) -> list[str]:
    """Leave out the words that only say whether a picture is a mask or a photo."""
    return [word for word in words if not MASK_WORD.fullmatch(word) and not IMAGE_WORD.fullmatch(word)]
