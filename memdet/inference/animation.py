"""Animated GIF, PNG, WebP and AVIF files, a frame at a time, through Pillow."""

import os
from collections.abc import Iterator
from fractions import Fraction

from PIL import Image, ImageSequence

from memdet.data.images.decoding import ANIMATION_FORMATS, ImageError, has_frames, opened
from memdet.data.images.levels import PixelRule, Pixels
from memdet.data.images.reading import as_rgb
from memdet.inference.clip import Clip, Frame

ANIMATION_SUFFIXES = (".gif", ".png", ".apng", ".webp", ".avif")
# Browsers show a frame that asks for this little time, or for none, for a tenth of a second.
TOO_SHORT_MS = 10
USUAL_MS = 100


def is_animation(path: str | os.PathLike[str]) -> bool:
    try:
        with opened(path, ANIMATION_FORMATS) as image:
            return has_frames(image)
    except ImageError:
        return False  # reading it as an image says what is wrong


class Animation(Clip):
    def __iter__(self) -> Iterator[Frame]:
        count = 0
        elapsed_ms = 0.0
        try:
            with opened(self.path) as image:
                # A PNG may begin with a still picture, for viewers that cannot play it.
                posters = int(image.info.get("default_image", False))
                for index, current in enumerate(ImageSequence.Iterator(image)):
                    picture = current.copy()  # this loads it, which is when a WebP tells the frame's duration
                    if index < posters:
                        continue
                    duration_ms = _duration_ms(picture)
                    if count == 0:
                        self.rate = Fraction(1000, round(duration_ms))
                    yield Frame(self, count, round(elapsed_ms / 1000, 6), picture)
                    count += 1
                    elapsed_ms += duration_ms
                is_whole = posters + count == getattr(image, "n_frames", 1)
        except ImageError:
            if count == 0:
                raise
            is_whole = False
        if not is_whole:
            raise ImageError(self.path, f"the animation is damaged or cut short. {count} frames could be read.")

    def shown(self, decoded: Image.Image, rule: PixelRule) -> Pixels:
        return as_rgb(decoded, rule)


def _duration_ms(frame: Image.Image) -> float:
    stated = frame.info.get("duration", 0)
    if stated <= TOO_SHORT_MS:
        return USUAL_MS
    return stated
