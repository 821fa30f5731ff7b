"""What a dataset's class names say about mirror images: whether a flip is safe, and which classes it exchanges.

Names can prove that a flip changes a class, but an unknown name proves nothing: `6` and `9`, or left and right in
a language that is not listed here. So a flip is called safe only for names that are known to have no side.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product

from memdet.data.augmentation.class_words import (
    HORIZONTAL_LETTERS,
    HORIZONTAL_WORDS,
    SIDELESS_WORDS,
    UNSURE_VERTICAL_WORDS,
    VERTICAL_LETTERS,
    VERTICAL_WORDS,
)

# A class and its mirror image, each pair once. None: the mirror image is no known class, so it must not be shown.
Pairs = dict[str, str | None]

NUMBER_OF_ONLY_CLASS = ("0", "1")
MOST_SIDES_IN_A_NAME = 4


@dataclass(frozen=True)
class _Axis:
    """The words that a flip along one axis exchanges, each with its opposites."""

    words: dict[str, set[str]]
    letters: dict[str, set[str]]  # these mean a side only when they stand in no alphabet


def _opposites(pairs: str) -> dict[str, set[str]]:
    """Read a list such as "left/right port/starboard" into each word's opposites."""
    opposites = defaultdict(set)
    for pair in pairs.split():
        one, other = (_plain(word) for word in pair.split("/"))
        opposites[one].add(other)
        opposites[other].add(one)
    return dict(opposites)


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


HORIZONTAL = _Axis(_opposites(HORIZONTAL_WORDS), _opposites(HORIZONTAL_LETTERS))
VERTICAL = _Axis(_opposites(VERTICAL_WORDS), _opposites(VERTICAL_LETTERS))
UNSURE_VERTICAL = _opposites(UNSURE_VERTICAL_WORDS)
SIDE_LETTERS = {*HORIZONTAL.letters, *VERTICAL.letters}
SIDELESS = frozenset(SIDELESS_WORDS.split())

# Chinese and Japanese have no spaces, so each of their characters is a word. So is each sign, such as an arrow.
_IDEOGRAPHS = "\u3400-\u9fff"
_WORD = re.compile(rf"[{_IDEOGRAPHS}]|[^\W\d_{_IDEOGRAPHS}]+|\d+|[^\w\s.,:;'\"-]")
_CAMEL_CASE_GAP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# Wordings that are one word here: counter-clockwise, and the side in lefthand, turnright, Linksabbieger or 왼손.
_COUNTER_CLOCKWISE = re.compile(r"(counter|anti)[\W_]*clock[\W_]*wise")
_JOINED_SIDES = "left|right|links|rechts|linker|rechter|왼|오른"


def unsafe_class(classes: Sequence[str], vertical: bool = False) -> str | None:
    """Return a class that a flip might turn into something else, or None if there is none."""
    if len(classes) == 1:
        # With no other class to be taken for, only a name with a side is at risk.
        if _may_have_a_side(classes[0], vertical):
            return classes[0]
        return None
    sided = vertical_pairs(classes) if vertical else horizontal_pairs(classes)
    unknown = [name for name in classes if not _is_sideless(name)]
    return next(iter([*sided, *unknown]), None)


def horizontal_pairs(classes: Sequence[str]) -> Pairs:
    """Return the classes that a horizontal flip changes, as far as their names tell."""
    return _pairs(classes, HORIZONTAL)


def vertical_pairs(classes: Sequence[str], horizontal: Pairs | None = None) -> Pairs:
    """Return the classes that a vertical flip changes. `horizontal` gives pairs that the names do not show."""
    pairs = _pairs(classes, VERTICAL)
    # Upside down, a left hand is a right hand, but a left arrow stays a left arrow. No name tells which it is.
    unsure = {*_named_in(horizontal_pairs(classes)), *_named_in(horizontal or {})}
    # A `top` and a `bottom` may be two ends of one thing, or a shirt and trousers.
    unsure |= {name for name in classes if UNSURE_VERTICAL.keys() & set(_words(name))}

    sure: Pairs = {one: other for one, other in pairs.items() if other and _flips_surely(one)}
    never_flipped = (unsure | _named_in(pairs)) - _named_in(sure)
    return sure | {name: None for name in classes if name in never_flipped}


def _flips_surely(name: str) -> bool:
    """A card that lies `face_up` does so in any view from above."""
    return not {"face", "side"} & set(_words(name))


def _pairs(classes: Sequence[str], axis: _Axis) -> Pairs:
    """Pair each name that has a side with the one name that has the opposite side, and otherwise the same words."""
    words_of = {name: _words(name) for name in classes}
    names_of = defaultdict(list)
    for name, words in words_of.items():
        names_of[words].append(name)
    single_letters = set(filter(_is_letter, chain.from_iterable(names_of)))
    is_alphabet = bool(single_letters - SIDE_LETTERS)  # beside `a` and `c`, `b` and `d` are only letters
    opposites = axis.words | axis.letters

    pairs: Pairs = {}
    paired: set[str] = set()
    for name, words in words_of.items():
        if name in paired or not opposites.keys() & set(words):
            continue
        partners = []
        for mirrored in _mirror_images(words, opposites):
            partners += [other for other in names_of.get(mirrored, ()) if other != name]
        is_by_letter = not axis.words.keys() & set(words)
        is_certain = len(partners) == len(names_of[words]) == 1 and partners[0] not in paired
        if is_by_letter and is_certain:
            is_certain = not is_alphabet and _are_mirrored_letters(name, partners[0])
        if is_certain:
            pairs[name] = partners[0]
            paired.add(partners[0])
        elif partners or not is_by_letter or _has_lone_side_letter(words, axis, single_letters):
            pairs[name] = None
    return pairs


def _has_lone_side_letter(words: tuple[str, ...], axis: _Axis, single_letters: set[str]) -> bool:
    """`hand_L` has a side. `size_L` beside `size_M` has none."""
    return single_letters <= SIDE_LETTERS and bool(axis.letters.keys() & set(words))


def _are_mirrored_letters(name: str, other: str) -> bool:
    """`L` and `R` stand for sides in either case, but only the small `b` has the shape of a mirrored `d`."""
    return not re.search(r"(?<![A-Za-z])[BPQ](?![A-Za-z])", f"{name} {other}")


def _mirror_images(words: tuple[str, ...], opposites: dict[str, set[str]]) -> list[tuple[str, ...]]:
    """Return every reading of the name with each side exchanged."""
    if sum(word in opposites for word in words) > MOST_SIDES_IN_A_NAME:
        return []
    return list(product(*(sorted(opposites.get(word, {word})) for word in words)))


def _may_have_a_side(name: str, vertical: bool) -> bool:
    words = _words(name)
    if name.strip() in NUMBER_OF_ONLY_CLASS or _is_sideless(name):
        return False
    is_one_sign = len(name.strip()) == 1
    is_in_another_language = not name.isascii()
    sides = {*HORIZONTAL.words, *HORIZONTAL.letters}
    if vertical:
        sides |= {*VERTICAL.words, *VERTICAL.letters, *UNSURE_VERTICAL}
    return is_one_sign or is_in_another_language or not sides.isdisjoint(words)


def _is_sideless(name: str) -> bool:
    """Whether each of the name's words, or its singular, is known to have no side."""
    words = _words(name)
    for word in words:
        forms = {word, word.removesuffix("s"), word.removesuffix("es")}
        if SIDELESS.isdisjoint(forms):
            return False
    return bool(words)


def _words(name: str) -> tuple[str, ...]:
    """Split a name into words in lower case: `LeftHand`, `left_hand` and `lefthand` all give left and hand."""
    text = _plain(_CAMEL_CASE_GAP.sub(" ", unicodedata.normalize("NFKC", name)))
    text = _COUNTER_CLOCKWISE.sub("counterclockwise", text)
    text = re.sub(rf"(?<!\w)({_JOINED_SIDES})", r"\1 ", text.replace("_", " "))
    text = re.sub(rf"(?<=\w{{3}})({_JOINED_SIDES})(?!\w)", r" \1", text)  # after three letters, which spares `bright`
    return tuple(_WORD.findall(text))


def _is_letter(word: str) -> bool:
    return len(word) == 1 and word.isascii() and word.isalpha()


def _named_in(pairs: Pairs) -> set[str]:
    partners = {name for name in pairs.values() if name is not None}
    return {*pairs, *partners}
