"""The pictures and videos that `predict --output` saves, with the detections drawn on them."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from memdet.inference.clip import Clip
from memdet.inference.result import Result
from memdet.inference.stream import Stream
from memdet.inference.video import VideoWriter, has_pyav
from memdet.manifest import Manifest

DRAWN_FOLDER = "drawn"
JPEG_QUALITY = 90


class Drawings:
    """Saves a JPEG for each image and an MP4 for each video. A name that is taken gets a number: `a-2.jpg`."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._used_names: set[str] = set()  # in lower case, as Windows compares them
        self._last_numbers: Counter[str] = Counter()
        self._open_video = ExitStack()
        self._clip: Clip | None = None  # the one that is being drawn
        self._writer: VideoWriter | None = None
        self._video_name = ""

    def __enter__(self) -> "Drawings":
        (self._manifest.folder / DRAWN_FOLDER).mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *error: Any) -> None:
        self._open_video.__exit__(*error)

    def save(self, result: Result) -> str:
        """Draw a result, and return its file's name within the output folder."""
        if result.time is None or not has_pyav():  # an animation can be read without PyAV
            name = self._free_name(result, ".jpg")
            self._manifest.write_image(self._manifest.folder / name, result.draw(), "JPEG", quality=JPEG_QUALITY)
            return name

        if self._writer is None or result.video is not self._clip:
            self._writer = self._begin_video(result)
        self._writer.write(result.draw(), result.time)
        return self._video_name

    def _begin_video(self, result: Result) -> VideoWriter:
        self._open_video.close()  # which puts the last video in place
        self._clip = result.video
        self._video_name = self._free_name(result, ".mp4")
        partial = self._open_video.enter_context(self._manifest.replacing(self._manifest.folder / self._video_name))
        writer = VideoWriter(partial, result.video, (result.width, result.height))
        self._open_video.callback(writer.close)
        return writer

    def _free_name(self, result: Result, suffix: str) -> str:
        stem = Path(result.file or "image").stem
        if isinstance(result.video, Stream):
            stem = result.video.stem
        while True:
            self._last_numbers[stem + suffix] += 1
            number = self._last_numbers[stem + suffix]
            ending = suffix if number == 1 else f"-{number}{suffix}"
            name = f"{DRAWN_FOLDER}/{stem}{ending}"
            if name.casefold() not in self._used_names and self._manifest.is_free(self._manifest.folder / name):
                self._used_names.add(name.casefold())
                return name
