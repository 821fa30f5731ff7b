"""Video files, a frame at a time, through PyAV."""

import os
from collections.abc import Iterator
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version
from PIL import Image

from memdet.data.images.hdr import BT709, Encoding, to_srgb
from memdet.data.images.levels import PixelRule
from memdet.data.images.reading import Pixels, as_rgb
from memdet.data.images.transparency import apply_alpha
from memdet.errors import DataError
from memdet.inference.clip import USUAL_RATE, Clip, Frame

# FFmpeg goes by a file's content. These of its formats hold their own frames, where a playlist would open other files.
FORMATS = {
    "mov": ".mp4 .m4v .mov .3gp",
    "matroska": ".mkv .webm",
    "avi": ".avi",
    "mpegts": ".ts .mts .m2ts",
    "mpeg": ".mpg .mpeg",
    "asf": ".wmv",
    "flv": ".flv",
    "ogg": ".ogv",
    "h264": ".h264",
    "hevc": ".h265",
}
VIDEO_SUFFIXES = tuple(" ".join(FORMATS.values()).split())
NO_PYAV = "videos need PyAV (memdet's extra `video`): pip install av"
DAMAGED = "damaged or cut short"
EARLY_SECONDS = 0.5  # a file that ends so long before its stated length was cut short
TICKS_PER_SECOND = 90_000  # MPEG's clock, which the usual rates divide
MOST_STRETCH = 4  # a pixel that is stated to be wider or narrower than this is a writer's mistake
NO_TURN: tuple[int, ...] = (1, 0, 0, 1)
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders leave out a WebM's alpha


def is_video(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(VIDEO_SUFFIXES)


def has_pyav() -> bool:
    return find_spec("av") is not None


class Video(Clip):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        # These are the file's, once a frame has been read.
        self._pixel_shape = Fraction(1)  # a stored pixel's width over its height
        self._turn = NO_TURN

    def __iter__(self) -> Iterator[Frame]:
        with self._open() as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise DataError(f"{self.path}: the file holds no video that can be decoded.")
            stream.codec_context.thread_type = "AUTO"
            self.rate = _fraction(stream.guessed_rate or stream.average_rate or USUAL_RATE)

            decoder = _Decoder(container, stream)
            frame = None
            start = 0.0  # the file's own time of our 0
            for decoded in decoder:
                stated_time = decoded.time or 0.0
                if frame is None:
                    self._pixel_shape = _fraction(stream.sample_aspect_ratio or 1)
                    self._turn = _turn(decoded)
                    start = stated_time
                    frame = Frame(self, 0, 0.0, decoded)
                else:
                    time = stated_time - start
                    if time <= frame.time:  # the file has no clock, or that has started again
                        time = frame.time + float(1 / self.rate)
                        start = stated_time - time
                    frame = Frame(self, frame.number + 1, round(time, 6), decoded)
                yield frame

        if frame is None:
            raise DataError(f"{self.path}: the video is {decoder.fault or 'empty'}. It has no frame.")
        if decoder.fault:
            raise DataError(
                f"{self.path}: the video is {decoder.fault}. "
                f"{frame.number + 1} frames could be read, up to {frame.time:.2f} s."
            )

    def _open(self) -> Any:
        """Return PyAV's container."""
        return _open_file(self.path)

    def shown(self, decoded: Any, rule: PixelRule) -> Pixels:
        pixels = _in_srgb(decoded)
        height, width = pixels.shape[:2]
        shown_width = max(round(width * self._pixel_shape), 1)
        if shown_width != width and 1 / MOST_STRETCH <= self._pixel_shape <= MOST_STRETCH:
            pixels = np.asarray(Image.fromarray(pixels).resize((shown_width, height), Image.Resampling.BICUBIC))
        return as_rgb(_upright(pixels, self._turn), PixelRule(bands=rule.bands))  # with 8 bits it needs no levels


class VideoWriter:
    """Writes H.264 in MP4, which browsers and the systems' own players play. Each frame keeps its time.

    `size` is a width and a height, and `like` gives the frame rate.
    """

    def __init__(self, path: Path, like: Clip, size: tuple[int, int]) -> None:
        import av

        self._size = size
        self._last_tick = -1
        self._frame_ticks = round(TICKS_PER_SECOND / like.rate)
        self._container = av.open(str(path.absolute()), "w", "mp4", options={"movflags": "+faststart"})
        self._stream: Any = self._container.add_stream("h264", like.rate, options={"preset": "veryfast", "crf": "20"})
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)  # 4:2:0 has no odd sides
        codec.pix_fmt = "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.time_base = self._stream.time_base = Fraction(1, TICKS_PER_SECOND)
        codec.max_b_frames = 0  # reordered frames of uneven length give the file a wrong duration

    def write(self, image: Image.Image, time: float) -> None:
        import av

        width, height = self._size
        pixels = np.asarray(image.resize(self._size))  # a stream may change its size midway
        pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", dst_colorspace="ITU709")
        self._last_tick = max(round(time * TICKS_PER_SECOND), self._last_tick + 1)
        frame.pts = self._last_tick
        frame.time_base = Fraction(1, TICKS_PER_SECOND)
        self._encode(frame)

    def close(self) -> None:
        with self._container:
            self._encode(None)  # which drains the encoder

    def _encode(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._frame_ticks  # MP4 takes it for the last frame alone
            self._container.mux(packet)


def _open_file(path: str | os.PathLike[str]) -> Any:
    if not has_pyav():
        raise DataError(f"{path}: {NO_PYAV}")
    import av

    options: dict[str, Any] = {"container_options": {"format_whitelist": ",".join(FORMATS)}}
    if Version(av.__version__).major < 19:  # which by default fail on a title that is not UTF-8
        options["metadata_errors"] = "ignore"
    try:  # by its absolute path, since FFmpeg takes a name such as 12:30.mp4 for a URL
        return av.open(os.path.abspath(path), **options)
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}.") from error
    except av.FFmpegError as error:
        cause = "this is no video that memdet reads, or it was cut short before its index was written"
        raise DataError(f"{path}: {cause}.") from error


class _Decoder:
    """Yields a stream's frames, and goes on past damage. Afterwards, `fault` says what was wrong, if anything."""

    def __init__(self, container: Any, stream: Any) -> None:
        import av

        self.fault: str | None = None
        self._container = container
        self._stream = stream
        self._codec = stream.codec_context
        has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
        if has_alpha and ALPHA_DECODERS.get(self._codec.name) in av.codecs_available:
            self._codec = av.CodecContext.create(ALPHA_DECODERS[self._codec.name], "r")

    def __iter__(self) -> Iterator[Any]:
        import av

        end_seconds = None
        try:
            for packet in self._container.demux():  # of every stream, as the stated length may be the sound's
                if packet.pts is not None and packet.time_base:
                    packet_end = (packet.pts + (packet.duration or 0)) * packet.time_base
                    end_seconds = max(end_seconds or 0, packet_end)
                if packet.stream.index == self._stream.index and packet.size:
                    if packet.is_corrupt:
                        self.fault = DAMAGED
                    yield from self._frames_in(packet)
        except av.FFmpegError:
            self.fault = DAMAGED
        last = av.Packet()  # an empty one drains the decoder
        last.time_base = self._stream.time_base
        yield from self._frames_in(last)

        stated_seconds = (self._container.duration or 0) / av.time_base
        if end_seconds is not None and end_seconds + EARLY_SECONDS < stated_seconds:
            self.fault = f"cut short of its {stated_seconds:.2f} s"

    def _frames_in(self, packet: Any) -> list[Any]:
        import av

        try:
            return self._codec.decode(packet)
        except av.FFmpegError:
            self.fault = DAMAGED
            return []


def _in_srgb(decoded: Any) -> Pixels:
    """FFmpeg follows a frame's range and matrix, but leaves its curve, its primaries and its alpha to the player."""
    encoding = Encoding(decoded.color_primaries, decoded.color_trc)
    if encoding.needs_conversion:
        signal = decoded.to_ndarray(format="gbrp16le")  # in RGB order. With rgb48le, PyAV 17 gives wrong colours.
        pixels = to_srgb(signal, encoding)
    else:
        pixels = decoded.to_ndarray(format="rgb24")
    if any(component.is_alpha for component in decoded.format.components):
        pixels, _ = apply_alpha(pixels, decoded.to_ndarray(format="rgba")[..., 3])
    return pixels


def _fraction(ratio: Any) -> Fraction:
    """PyAV 19 has a type of its own for ratios."""
    return Fraction(ratio.numerator, ratio.denominator)


def _turn(decoded: Any) -> tuple[int, ...]:
    """Return a, b, c and d of the display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    matrix = decoded.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return NO_TURN
    return tuple(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].tolist())  # of 3x3 numbers, row by row


def _upright(pixels: Pixels, turn: tuple[int, ...]) -> Pixels:
    """Apply the quarter turn and the flips that are nearest to a display matrix."""
    a, b, c, d = turn
    x_direction, y_direction = a, d
    if abs(b) > abs(a):
        pixels = pixels.swapaxes(0, 1)
        x_direction, y_direction = c, b
    if x_direction < 0:
        pixels = pixels[:, ::-1]
    if y_direction < 0:
        pixels = pixels[::-1]
    return pixels
