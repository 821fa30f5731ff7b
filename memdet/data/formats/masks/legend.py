"""What the values in a dataset's masks stand for.

The masks are judged together, since one file cannot tell whether its 255 is an object or *void*, a region to ignore.
Each value is looked up by a *key*, which is either its colour or its number, for all masks alike.
"""

from collections.abc import Sequence

from memdet.data.formats.masks.label_maps import LabelMap
from memdet.data.formats.masks.pixels import BLACK, GREY_STEP, WHITE, MaskValues
from memdet.data.formats.shared.values import key_of
from memdet.data.problems import LabelError

# The meanings that are no class of a label map.
BACKGROUND = ""
VOID = "__ignore__"
UNNAMED = "object"

BACKGROUND_NAMES = frozenset({"background", "backgrounds", "bg", "none", "背景", "фон"})
VOID_NAMES = frozenset({"void", "ignore", "ignored", "ignorelabel", "unlabeled", "unlabelled", "unknown", "dontcare"})
VOID_NUMBERS = (255, 65535, -1)
LARGEST_CLASS_BESIDE_VOID = 32  # greys that were chosen to be seen, such as 128 and 255, start higher


def voc_colour(number: int) -> int:
    """Pascal VOC deals a number's bits out to red, green and blue, filling each from its highest bit down."""
    colour = 0
    for place in range(3):
        for channel in range(3):
            bit = number >> (3 * place + channel) & 1
            colour |= bit << (23 - 8 * channel - place)
    return colour


VOC_NUMBERS = {voc_colour(number): number for number in range(256)}
VOC_VOID_COLOUR = voc_colour(255)


class Legend:
    """The meaning of each value in the masks that share a label map, or that have none."""

    def __init__(self, masks: Sequence[MaskValues], label_map: LabelMap | None) -> None:
        self.label_map = label_map
        colours = {colour for mask in masks for colour in mask.colours.values()}
        is_shuffled = _have_shuffled_palettes(masks)
        self._by_grey_of_palette = is_shuffled and all(colour % GREY_STEP == 0 for colour in colours)
        self.by_colour = self._goes_by_colour(masks, colours, is_shuffled)

        keys_by_file = [{self._key(mask, value) for value in mask.counts} for mask in masks]
        all_keys = set().union(*keys_by_file)
        self.background_key = 0
        self.voids: set[int] = set()
        if not self.by_colour:
            self.voids = _void_numbers(keys_by_file)
        elif BLACK not in all_keys and WHITE in all_keys:
            self.background_key = WHITE
        self.keys = sorted(all_keys - self.voids - {self.background_key})  # those of objects

        # Some tools write an object as 1 and others as 255, and a dataset may have files from both.
        is_one_or_255 = not self.by_colour and set(self.keys) <= {1, *VOID_NUMBERS}
        self.is_binary = len(self.keys) <= 1 or is_one_or_255
        self.names = self._names_by_key(label_map) if label_map else {}

    @property
    def classes(self) -> list[str]:
        """The label map's classes, in its order."""
        meanings = [self._meaning_of_name(name, key) for key, name in self.names.items()]
        return list(dict.fromkeys(name for name in meanings if name not in (BACKGROUND, VOID)))

    def meaning(self, mask: MaskValues, value: int) -> str:
        """Return the name of a value's class, or BACKGROUND, or VOID."""
        return self.name_of(self._key(mask, value))

    def name_of(self, key: int) -> str:
        if key in self.names:
            return self._meaning_of_name(self.names[key], key)
        if key == self.background_key:
            return BACKGROUND
        if key in self.voids or (self.by_colour and key == VOC_VOID_COLOUR):
            return VOID
        if self.label_map is None:
            return self._made_up_name(key)
        if self.is_binary and len(self.classes) == 1:
            return self.classes[0]
        if self.by_colour:
            red, green, blue = key.to_bytes(3, "big")
            found = f"the colour {red}, {green}, {blue}"
        else:
            found = f"the value {key}"
        raise LabelError(f"the mask has {found}, which {self.label_map.path} does not name. Add it there.")

    def is_object(self, mask: MaskValues, value: int) -> bool:
        """Whether a value in a mask of instances is one of them."""
        key = self._key(mask, value)
        return key != self.background_key and key not in self.voids

    def background_share(self, masks: Sequence[MaskValues]) -> float:
        background_pixels = 0
        all_pixels = 0
        for mask in masks:
            for value, count in mask.counts.items():
                all_pixels += count
                if self._key(mask, value) == self.background_key:
                    background_pixels += count
        return background_pixels / max(all_pixels, 1)

    def _made_up_name(self, key: int) -> str:
        if self.is_binary:
            return UNNAMED
        if self.by_colour:
            return f"#{key:06x}"
        return str(key)

    def _key(self, mask: MaskValues, value: int) -> int:
        if self.by_colour:
            return mask.colours.get(value, value)
        if mask.kind == "palette" and self._by_grey_of_palette:
            return mask.colours[value] // GREY_STEP
        if mask.kind == "colour":
            return VOC_NUMBERS.get(value, value // GREY_STEP)
        return value

    def _goes_by_colour(self, masks: Sequence[MaskValues], colours: set[int], is_shuffled: bool) -> bool:
        in_colour = [mask for mask in masks if mask.kind == "colour"]
        if self.label_map and self.label_map.by_colour:
            map_has_all_colours = colours <= {*self.label_map.by_colour, BLACK, VOC_VOID_COLOUR}
            have_colours = all(mask.kind != "deep" for mask in masks)
            return bool(in_colour) or (map_has_all_colours and have_colours)
        if any(colour not in VOC_NUMBERS for mask in in_colour for colour in mask.counts):
            return True
        if self.label_map or self._by_grey_of_palette:
            return False
        return is_shuffled or _have_different_palettes(masks)

    def _names_by_key(self, label_map: LabelMap) -> dict[int, str]:
        if self.by_colour and label_map.by_colour:
            return label_map.by_colour
        names = label_map.by_number
        # A list of only the objects' classes leaves 0 to the background. That shows when a number is too high for it.
        lists_background = key_of(names.get(0, "")) in BACKGROUND_NAMES | VOID_NAMES
        starts_at_one = len(names) == 1 or max(self.keys, default=0) >= len(names)
        if starts_at_one and not lists_background and not label_map.has_own_numbers:
            return {number + 1: name for number, name in names.items()}
        return names

    def _meaning_of_name(self, name: str, key: int) -> str:
        if key_of(name) in BACKGROUND_NAMES:
            return BACKGROUND
        if key_of(name) not in VOID_NAMES:
            return name
        lists_background = any(key_of(other) in BACKGROUND_NAMES for other in self.names.values())
        if key == 0 and not lists_background:  # many datasets call their background `unlabeled`
            return BACKGROUND
        return VOID


def _void_numbers(keys_by_file: list[set[int]]) -> set[int]:
    """255 is void where it stands beside the numbers of classes. In a mask of black and white, it is the object."""
    numbers = set().union(*keys_by_file) - {0, *VOID_NUMBERS}
    stands_beside_numbers = any(keys & numbers and keys.intersection(VOID_NUMBERS) for keys in keys_by_file)
    if not numbers or (numbers == {1} and not stands_beside_numbers):
        return {-1}
    if max(numbers) >= 254:  # then 255 is one number among its neighbours
        return {-1, 65535}
    if min(numbers) > LARGEST_CLASS_BESIDE_VOID:
        return {-1}
    return set(VOID_NUMBERS)


def _have_different_palettes(masks: Sequence[MaskValues]) -> bool:
    """A tool that shrinks PNG files gives each a palette of its own, so only the colours keep their meaning."""
    colour_of_value: dict[int, int] = {}
    for mask in masks:
        if mask.kind != "palette":
            continue
        for value, colour in mask.colours.items():
            if colour_of_value.setdefault(value, colour) != colour:
                return True
    return False


def _have_shuffled_palettes(masks: Sequence[MaskValues]) -> bool:
    """Such a tool also orders a palette as it likes. That shows where a black background is not the first entry."""
    black_pixels = 0
    all_pixels = 0
    black_has_moved = False
    for mask in masks:
        if mask.kind != "palette":
            continue
        if len(set(mask.colours.values())) < len(mask.colours):
            return False  # only their numbers tell these entries apart, as where a short palette is filled with black
        for value, count in mask.counts.items():
            all_pixels += count
            if mask.colours[value] == BLACK:
                black_pixels += count
                black_has_moved |= value != 0
    return black_has_moved and black_pixels > all_pixels / 2
