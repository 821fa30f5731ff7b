"""What videos and animations share: frames in order, each with its number and its time."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from memdet.data.images.levels import DEFAULT_RULE, PixelRule, Pixels
from memdet.errors import DataError

USUAL_RATE = Fraction(25)  # frames a second, for a file that states none


class Frame(NamedTuple):
    """One frame, decoded but not yet converted to RGB, so that a thread can do that."""

    video: "Clip"
    number: int  # from 0
    time: float  # seconds since the first frame
    decoded: Any  # PyAV's frame, or Pillow's image

    def pixels(self, rule: PixelRule = DEFAULT_RULE) -> Pixels:
        """Return the frame as players show it, in the rule's bands."""
        return self.video.shown(self.decoded, rule)


class Clip(ABC):
    """A file's frames. It holds none but the last that `pixels_of` gave."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self.rate = USUAL_RATE  # the file's, once a frame has been read
        self._cursor: Iterator[Frame] = iter(())
        self._current: Frame | None = None

    @abstractmethod
    def __iter__(self) -> Iterator[Frame]:
        """Yield every frame that can be decoded. After them, raise a DataError if the file is damaged or cut short."""

    @abstractmethod
    def shown(self, decoded: Any, rule: PixelRule) -> Pixels:
        """Convert what a Frame holds. This may run in another thread, after later frames were decoded."""

    def pixels_of(self, number: int, rule: PixelRule = DEFAULT_RULE) -> Pixels:
        """Read a frame again. In rising order, each frame is decoded once."""
        if self._current is None or self._current.number > number:
            # The cursor is over a second Clip. Over this one it would make a cycle, which would keep the file open.
            self._cursor = iter(type(self)(self.path))
            self._current = None
        while self._current is None or self._current.number < number:
            self._current = None  # in case reading fails
            frame = next(self._cursor, None)
            if frame is None:
                raise DataError(f"{self.path} has no frame {number} any more.")
            self._current = frame
        return self._current.pixels(rule)
