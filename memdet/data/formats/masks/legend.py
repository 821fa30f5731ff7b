"""What the values in a dataset's masks stand for. One file cannot tell whether its 255 is an object or void."""

from collections import Counter
from collections.abc import Sequence

from memdet.data.formats.masks.label_maps import LabelMap
from memdet.data.formats.masks.pixels import BLACK, GREY_STEP, WHITE, MaskValues
from memdet.data.formats.table.columns import key_of
from memdet.data.problems import LabelError

BACKGROUND, VOID, UNNAMED = "", "__ignore__", "object"
BACKGROUND_NAMES = frozenset({"background", "backgrounds", "bg", "none", "背景", "фон"})
VOID_NAMES = frozenset({"void", "ignore", "ignored", "ignorelabel", "unlabeled", "unlabelled", "unknown", "dontcare"})
VOID_NUMBERS = (255, 65535, -1)
LARGEST_CLASS_BESIDE_VOID = 32  # greys that were chosen to be seen, such as 128 and 255, start higher


def _voc_colour(number: int) -> int:
    """Pascal VOC deals a number's bits out to red, green and blue, from their highest bit down."""
    bits = [(place, channel) for place in range(3) for channel in range(3) if number >> (3 * place + channel) & 1]
    return sum(1 << (23 - 8 * channel - place) for place, channel in bits)


VOC_NUMBERS = {_voc_colour(number): number for number in range(256)}


def _have_shuffled_palettes(masks: Sequence[MaskValues]) -> bool:
    """A tool that shrinks PNGs orders a palette as it likes. That shows where a black ground is not its first entry."""
    with_palette = [mask for mask in masks if mask.kind == "palette"]
    entries = [(value, mask.colours[value], count) for mask in with_palette for value, count in mask.counts.items()]
    black_pixels = sum(count for _, colour, count in entries if colour == BLACK)
    is_ground_black = 2 * black_pixels > sum(count for _, _, count in entries)
    # Two entries of one colour are told apart by their numbers alone, as where a short palette is filled with black.
    are_distinct = all(len(set(mask.colours.values())) == len(mask.colours) for mask in with_palette)
    return is_ground_black and are_distinct and any(colour == BLACK and value != 0 for value, colour, _ in entries)


class Legend:
    """The meaning of each value in the masks that share a label map, or that have none."""

    def __init__(self, masks: Sequence[MaskValues], label_map: LabelMap | None) -> None:
        self.label_map = label_map
        self.is_shuffled = _have_shuffled_palettes(masks)
        colours = {colour for mask in masks for colour in mask.colours.values()}
        self.by_grey = self.is_shuffled and all(colour % GREY_STEP == 0 for colour in colours)
        self.by_colour = self._goes_by_colour(masks)
        files = [{self._key(mask, value) for value in mask.counts} for mask in masks]
        keys = set().union(*files)
        self.background_key = WHITE if self.by_colour and BLACK not in keys and WHITE in keys else 0
        self.voids = set() if self.by_colour else self._voids(files)
        self.keys = sorted(keys - self.voids - {self.background_key})  # of the objects
        # Some tools write an object as 1 and others as 255, and a dataset may have files from both.
        self.is_binary = len(self.keys) <= 1 or (not self.by_colour and set(self.keys) <= {1, *VOID_NUMBERS})
        self.names = self._names() if label_map else {}

    @property
    def classes(self) -> list[str]:
        """Return the label map's classes, in its order."""
        meanings = (self._plain_meaning(name, key) for key, name in self.names.items())
        return list(dict.fromkeys(name for name in meanings if name not in (BACKGROUND, VOID)))

    def meaning(self, mask: MaskValues, value: int) -> str:
        """Return the name of a value's class, BACKGROUND or VOID."""
        return self.name_of(self._key(mask, value))

    def name_of(self, key: int) -> str:
        if key in self.names:
            return self._plain_meaning(self.names[key], key)
        if key == self.background_key:
            return BACKGROUND
        if key in self.voids or (self.by_colour and key == _voc_colour(255)):
            return VOID
        if self.is_binary and not self.label_map:
            return UNNAMED
        if self.is_binary and len(self.classes) == 1:
            return self.classes[0]
        if not self.label_map:
            return f"#{key:06x}" if self.by_colour else str(key)
        found = "the colour {}, {}, {}".format(*key.to_bytes(3, "big")) if self.by_colour else f"the value {key}"
        raise LabelError(f"the mask has {found}, which {self.label_map.path} does not name. Add it there.")

    def is_object(self, mask: MaskValues, value: int) -> bool:
        """For masks that number objects, and not classes."""
        key = self._key(mask, value)
        return key != self.background_key and key not in self.voids

    def background_share(self, masks: Sequence[MaskValues]) -> float:
        pixels: Counter[bool] = Counter()
        for mask in masks:
            for value, count in mask.counts.items():
                pixels[self._key(mask, value) == self.background_key] += count
        return pixels[True] / max(pixels.total(), 1)

    def _key(self, mask: MaskValues, value: int) -> int:
        """Return what a value is looked up by: its colour, or its number."""
        if self.by_colour:
            return mask.colours.get(value, value)
        if self.by_grey and mask.kind == "palette":
            return mask.colours[value] // GREY_STEP
        return VOC_NUMBERS.get(value, value // GREY_STEP) if mask.kind == "colour" else value

    def _goes_by_colour(self, masks: Sequence[MaskValues]) -> bool:
        in_colour = {colour for mask in masks if mask.kind == "colour" for colour in mask.counts}
        if self.label_map and self.label_map.by_colour:
            colours = {colour for mask in masks for colour in mask.colours.values()}
            fit = colours <= {*self.label_map.by_colour, BLACK, _voc_colour(255)}
            return bool(in_colour) or (fit and not any(mask.kind == "deep" for mask in masks))
        if not in_colour <= VOC_NUMBERS.keys():
            return True
        # A tool that shrinks PNGs gives each file a palette of its own.
        entries = {entry for mask in masks if mask.kind == "palette" for entry in mask.colours.items()}
        differ = len(entries) > len(dict(entries))
        return (differ or self.is_shuffled) and not self.by_grey and not self.label_map

    def _voids(self, files: list[set[int]]) -> set[int]:
        """255 is void where it stands beside class numbers."""
        numbers = set().union(*files) - {0, *VOID_NUMBERS}
        is_beside = any(keys & numbers and keys.intersection(VOID_NUMBERS) for keys in files)
        if not numbers or (numbers == {1} and not is_beside):
            return {-1}
        if max(numbers) >= 254:  # then 255 is one number among its neighbours
            return {-1, 65535}
        return set(VOID_NUMBERS) if min(numbers) <= LARGEST_CLASS_BESIDE_VOID else {-1}

    def _names(self) -> dict[int, str]:
        assert self.label_map is not None
        names = self.label_map.by_number
        if self.by_colour and self.label_map.by_colour:
            return self.label_map.by_colour
        # A list of the objects' classes alone leaves 0 to the background, which shows when a number is too high for it.
        has_ground = key_of(names.get(0, "")) in BACKGROUND_NAMES | VOID_NAMES
        starts_at_one = len(names) == 1 or max(self.keys, default=0) >= len(names)
        if not self.label_map.has_own_numbers and not has_ground and starts_at_one:
            return {number + 1: name for number, name in names.items()}
        return names

    def _plain_meaning(self, name: str, key: int) -> str:
        if key_of(name) in VOID_NAMES:
            has_ground = any(key_of(other) in BACKGROUND_NAMES for other in self.names.values())
            return BACKGROUND if key == 0 and not has_ground else VOID
        return BACKGROUND if key_of(name) in BACKGROUND_NAMES else name
