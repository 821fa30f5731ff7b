"""Drawing boxes, masks and class names on an image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from memdet.data.images.reading import Pixels
from memdet.structures import MaskCrop

Color = tuple[int, int, int]

MASK_OPACITY = 96  # of 255
GOLDEN_TURN = 0.381966  # successive hues stay far apart, however many there are
MOST_CAPTIONS = 60  # beyond this they would hide the image, so each class is named once
LONGEST_CAPTION = 48  # characters
# Lines and type grow with the image. Beyond PLAIN_SIDE pixels, they grow only as far as the objects are large.
PLAIN_SIDE = 1024
MOST_OBJECTS_ACROSS = 40


class PlacedCaption(NamedTuple):
    tab: Image.Image
    left: int
    top: int


def class_color(class_id: int) -> Color:
    hue = (0.58 + class_id * GOLDEN_TURN) % 1
    is_pale_hue = 0.13 < hue < 0.53  # yellow to cyan, which vanish on a light image at full brightness
    saturation = 0.75 if class_id % 2 else 0.9
    brightness = 0.72 if is_pale_hue else 0.98
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, brightness)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_objects(
    image_array: Pixels,
    boxes: Any,
    labels: Sequence[str],
    class_ids: Any,
    masks: Sequence[MaskCrop | None] = (),
    corners: Any = None,
) -> Image.Image:
    """Return a copy of a (height, width, 3) image with (N, 4) boxes drawn on it. Earlier objects lie on top.

    Given (N, 4, 2) `corners`, those oriented boxes are drawn in the place of the upright ones.
    """
    image = Image.fromarray(image_array).copy()
    boxes = np.sort(np.asarray(boxes, np.float64).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    classes = [int(class_id) for class_id in class_ids]
    for index in reversed(range(len(masks))):  # one at a time, as the sequence may decode them on demand
        crop = masks[index]
        if crop is not None:
            _draw_mask(image, crop.clipped(image.height, image.width), class_color(classes[index]))

    is_crowded = len(boxes) > MOST_CAPTIONS
    reference = _reference_side(image, boxes)
    thickness = max(round(reference / (800 if is_crowded else 320)), 1)
    draw = ImageDraw.Draw(image)
    for index in reversed(range(len(boxes))):
        color = class_color(classes[index])
        if corners is None:
            draw.rectangle(boxes[index].tolist(), outline=color, width=thickness)
        else:
            draw_outline(draw, np.asarray(corners[index]), color, thickness)

    captioned: Sequence[int] = range(len(boxes))
    if is_crowded:
        captioned = sorted(classes.index(class_id) for class_id in set(classes))
    text_size = max(round(reference / 48), 10)
    placed: list[PlacedCaption] = []
    for index in captioned:
        if labels[index].strip():
            tab = caption(labels[index], class_color(classes[index]), text_size)
            placed.append(PlacedCaption(tab, *free_place(tab, boxes[index].tolist(), image, placed)))
    for tab, left, top in reversed(placed):
        image.paste(tab, (left, top))
    return image


def draw_outline(draw: ImageDraw.ImageDraw, corners: NDArray[np.floating], color: Color | str, width: int) -> None:
    """Draw a closed line through (4, 2) corners."""
    # Not `polygon`, which for a thick line makes a mask of the whole image. Going on to the second corner again
    # closes the last joint.
    points = [(x, y) for x, y in corners[[0, 1, 2, 3, 0, 1]].tolist()]
    draw.line(points, fill=color, width=width, joint="curve")


def free_place(
    tab: Image.Image, box: list[float], image: Image.Image, taken: Sequence[tuple[Image.Image, int, int]]
) -> tuple[int, int]:
    """Put a caption above its box, or else along the box's top or bottom edge, wherever it hides the fewest others."""
    x0, y0, _, y1 = box
    left = max(min(round(x0), image.width - tab.width), 0)
    wanted_tops = (y0 - tab.height, y0, y1 - tab.height, y1)
    tops = [max(min(round(top), image.height - tab.height), 0) for top in wanted_tops]

    def count_hidden(top: int) -> int:
        return sum(-tab.width < left - x < other.width and abs(top - y) < tab.height for other, x, y in taken)

    return left, min(tops, key=count_hidden)


def caption(text: str, color: Color, size: int) -> Image.Image:
    """Return one line of text, in any script, on a tab of `color`."""
    path, text = font_for(text)
    font = _font(path, size)
    padding = max(size // 4, 2)
    tab = Image.new("RGB", (round(font.getlength(text)) + 2 * padding, size + padding + 2), color)
    is_light = 0.299 * color[0] + 0.587 * color[1] + 0.114 * color[2] > 150
    ink = "black" if is_light else "white"
    ImageDraw.Draw(tab).text((padding, tab.height / 2), text, ink, font, anchor="lm")
    return tab


@lru_cache(maxsize=1024)
def font_for(text: str) -> tuple[str | None, str]:
    """Return an installed font that has all of `text`, or None for Pillow's own, and the text as one short line.

    If no font has them all, the missing characters are spelled out as their code points.
    """
    text = " ".join(text.split())
    if len(text) > LONGEST_CAPTION:
        text = f"{text[: LONGEST_CAPTION - 3]}..."
    if text.isascii():
        return None, text
    from matplotlib import font_manager

    bundled = str(font_manager.findfont("DejaVu Sans"))
    plain_first = sorted(
        font_manager.fontManager.ttflist, key=lambda font: (font.style != "normal", font.weight != 400)
    )
    installed = [font.fname for font in plain_first if "Last Resort" not in font.name]  # that one has only placeholders
    needed = set(map(ord, text))
    for path in (bundled, *installed):
        if needed <= _characters(path):
            return path, text
    spelled_out = {point: f"[U+{point:04X}]" for point in needed - _characters(bundled)}
    return bundled, text.translate(spelled_out)


def _reference_side(image: Image.Image, boxes: NDArray[np.float64]) -> float:
    """Return the length in pixels from which the lines' thickness and the type's size follow."""
    typical_length = 0.0
    if len(boxes):
        typical_length = float(np.median((boxes[:, 2:] - boxes[:, :2]).max(1)))
    return min(max(image.size), max(MOST_OBJECTS_ACROSS * typical_length, PLAIN_SIDE))


def _draw_mask(image: Image.Image, crop: MaskCrop, color: Color) -> None:
    if not crop.pixels.size:
        return
    opacity = Image.fromarray(crop.pixels.astype(np.uint8) * 255)
    padded = np.pad(crop.pixels, 1)
    inner = crop.pixels & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    opacity.paste(MASK_OPACITY, mask=Image.fromarray(inner))  # the outline stays solid
    image.paste(color, crop.box, opacity)


@lru_cache(maxsize=32)
def _font(path: str | None, size: int) -> Any:
    if path is None:
        return ImageFont.load_default(size)
    return ImageFont.truetype(path, size)


@lru_cache(maxsize=512)
def _characters(path: str) -> frozenset[int]:
    """Return the code points that a font file can draw at any size."""
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return frozenset()
    if not font.scalable:
        return frozenset()
    return frozenset(font.get_charmap())
