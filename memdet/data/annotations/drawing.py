"""Drawing boxes, masks and class names on an image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from memdet.data.annotations.masks import clipped
from memdet.data.images.reading import Pixels
from memdet.structures import MaskCrop

Color = tuple[int, int, int]
MASK_OPACITY = 96  # of 255
GOLDEN_TURN = 0.381966  # successive hues stay far apart, however many there are
MOST_CAPTIONS = 60  # beyond this they would hide the image, so each class is named once
LONGEST_CAPTION = 48
MOST_OBJECTS_ACROSS, PLAIN_SIDE = 40, 1024


def class_color(class_id: int) -> Color:
    hue = (0.58 + class_id * GOLDEN_TURN) % 1
    is_pale_hue = 0.13 < hue < 0.53  # yellow to cyan, which vanish on a light image at full brightness
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.75 if class_id % 2 else 0.9, 0.72 if is_pale_hue else 0.98)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_objects(
    image_array: Pixels, boxes: Any, labels: Sequence[str], class_ids: Any, masks: Sequence[MaskCrop | None] = ()
) -> Image.Image:
    """Return a copy of a (height, width, 3) image with (N, 4) boxes drawn on it. Earlier objects lie on top."""
    image = Image.fromarray(image_array).copy()
    corners = np.sort(np.asarray(boxes, np.float64).reshape(-1, 2, 2), axis=1).reshape(-1, 4).tolist()
    classes = [int(class_id) for class_id in class_ids]
    for index in reversed(range(len(masks))):  # one at a time, as the sequence may decode them on demand
        if crop := masks[index]:
            _draw_mask(image, clipped(crop, image.height, image.width), class_color(classes[index]))
    draw = ImageDraw.Draw(image)
    crowded = len(corners) > MOST_CAPTIONS
    # Lines and type follow the image's size, as far as they then do not hide its objects.
    lengths = [max(x1 - x0, y1 - y0) for x0, y0, x1, y1 in corners]
    reference = min(max(image.size), max(MOST_OBJECTS_ACROSS * np.median(lengths or [0]), PLAIN_SIDE))
    thickness = max(round(reference / (800 if crowded else 320)), 1)
    for box, class_id in reversed(list(zip(corners, classes, strict=True))):
        draw.rectangle(box, outline=class_color(class_id), width=thickness)
    captioned = sorted(map(classes.index, set(classes))) if crowded else range(len(corners))
    size = max(round(reference / 48), 10)
    tabs: list[tuple[Image.Image, int, int]] = []
    for index in captioned:
        if labels[index].strip():
            tab = caption(labels[index], class_color(classes[index]), size)
            tabs.append((tab, *free_place(tab, corners[index], image, tabs)))
    for tab, left, top in reversed(tabs):
        image.paste(tab, (left, top))
    return image


def free_place(
    tab: Image.Image, box: list[float], image: Image.Image, taken: list[tuple[Image.Image, int, int]]
) -> tuple[int, int]:
    """Put a caption above its box, or else along the box's top or bottom edge, wherever it hides no other."""
    left = max(min(round(box[0]), image.width - tab.width), 0)
    tops = (box[1] - tab.height, box[1], box[3] - tab.height, box[3])
    places = [(left, max(min(round(top), image.height - tab.height), 0)) for top in tops]

    def hidden(place: tuple[int, int]) -> int:
        return sum(-tab.width < place[0] - x < other.width and abs(place[1] - y) < tab.height for other, x, y in taken)

    return min(places, key=hidden)


def _draw_mask(image: Image.Image, crop: MaskCrop, color: Color) -> None:
    if not crop.pixels.size:
        return
    shape = Image.fromarray(crop.pixels.astype(np.uint8) * 255)
    padded = np.pad(crop.pixels, 1)
    inner = crop.pixels & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    shape.paste(MASK_OPACITY, mask=Image.fromarray(inner))  # the outline stays solid
    image.paste(color, (crop.left, crop.top, crop.left + shape.width, crop.top + shape.height), shape)


def caption(text: str, color: Color, size: int) -> Image.Image:
    """Return one line of text, in any script, on a tab of `color`."""
    path, text = font_for(text)
    font, padding = _font(path, size), max(size // 4, 2)
    tab = Image.new("RGB", (round(font.getlength(text)) + 2 * padding, size + padding + 2), color)
    is_light = 0.299 * color[0] + 0.587 * color[1] + 0.114 * color[2] > 150
    ImageDraw.Draw(tab).text((padding, tab.height / 2), text, "black" if is_light else "white", font, anchor="lm")
    return tab


@lru_cache(maxsize=32)
def _font(path: str | None, size: int) -> Any:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@lru_cache(maxsize=1024)
def font_for(text: str) -> tuple[str | None, str]:
    """Return an installed font that has all of `text`, and the text as one short line.

    With no such font, spell out what is missing.
    """
    text = " ".join(text.split())
    text = text if len(text) <= LONGEST_CAPTION else f"{text[: LONGEST_CAPTION - 3]}..."
    if text.isascii():
        return None, text
    from matplotlib import font_manager

    bundled = str(font_manager.findfont("DejaVu Sans"))
    needed = set(map(ord, text))
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.style != "normal", font.weight != 400))
    for path in (bundled, *(font.fname for font in fonts if "Last Resort" not in font.name)):
        if needed <= _characters(path):
            return path, text
    return bundled, "".join(c if ord(c) in _characters(bundled) else f"[U+{ord(c):04X}]" for c in text)


@lru_cache(maxsize=512)
def _characters(path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(font.get_charmap()) if font.scalable else frozenset()
