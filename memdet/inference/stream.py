"""Cameras and network streams, a frame at a time, through PyAV.

A live source does not wait for the model. Frames that arrive while the model is busy are skipped, so that each result
is for the newest frame, and memory stays level.
"""

import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from itertools import islice
from typing import Any

from memdet.data.images.levels import DEFAULT_RULE, PixelRule, Pixels
from memdet.errors import DataError
from memdet.inference.clip import Frame
from memdet.inference.video import NO_PYAV, Video, has_pyav

ADDRESS = re.compile(r"(rtsps?|rtmps?|https?|tcp|udp)://", re.IGNORECASE)
CAMERA = re.compile(r"(?:camera:|/dev/video)?(?P<number>\d{1,2})|camera")
# Not `file`, so that a playlist from a server cannot make FFmpeg open this machine's files.
PROTOCOLS = "rtsp,rtsps,rtp,rtmp,rtmps,http,https,httpproxy,tls,tcp,udp,crypto"
PATIENCE_SECONDS = 15  # for the connection, and for each frame
KEPT_FRAMES = 8  # a stream cannot be read again, so the last few frames are kept for drawing


def is_stream(source: object) -> bool:
    """Whether this names a camera (`0`, `camera:1`) or an address. A file or folder of the same name goes first."""
    if isinstance(source, int) and not isinstance(source, bool):
        return True
    if not isinstance(source, str):
        return False
    if ADDRESS.match(source):
        return True
    return CAMERA.fullmatch(source) is not None and not os.path.isfile(source) and not os.path.isdir(source)


class Stream(Video):
    """A camera or an address. Its `path` is only a name, since an address may hold a password or a key."""

    def __init__(self, source: str | int) -> None:
        self._address: str | None = None
        self._camera = 0
        camera = CAMERA.fullmatch(str(source))
        if camera:
            self._camera = int(camera["number"] or 0)
            name = f"camera:{self._camera}"
        else:
            self._address = str(source)
            name = _without_secrets(self._address)
        super().__init__(name)
        if not has_pyav():
            raise DataError(f"{name}: {NO_PYAV}")
        self._started_at = datetime.now()
        # These two are known once it is open.
        self._is_live = True
        self._has_clock = True
        self._recent: deque[Frame] = deque(maxlen=KEPT_FRAMES)

    @property
    def stem(self) -> str:
        """A name for the files that are made of it: `camera_0-20260102-153000`.

        It holds the time, because a recording cannot be made again, and so the next must not replace it.
        """
        name = re.sub(r"\W+", "_", str(self.path))
        return f"{name}-{self._started_at:%Y%m%d-%H%M%S}"

    def __iter__(self) -> Iterator[Frame]:
        for frame in self._frames():
            self._recent.append(frame)
            yield frame

    def pixels_of(self, number: int, rule: PixelRule = DEFAULT_RULE) -> Pixels:
        for frame in self._recent:
            if frame.number == number:
                return frame.pixels(rule)
        raise DataError(
            f"Frame {number} of {self.path} is gone: only a stream's last {KEPT_FRAMES} frames are kept. "
            "Call result.draw() or result.image() as each result arrives."
        )

    def _frames(self) -> Iterator[Frame]:
        every_frame = self._every_frame()
        yield from islice(every_frame, 1)  # this opens the source
        if self._is_live:
            yield from _newest_of(every_frame)
        else:
            yield from every_frame

    def _every_frame(self) -> Iterator[Frame]:
        first_arrival = None
        waiting_since = 0.0
        longest_wait = 0.0  # the last wait would not do: after a timeout, the decoder gives up the frames that it holds
        try:
            for frame in super().__iter__():
                arrival = time.monotonic()
                if first_arrival is None:
                    first_arrival = arrival
                else:
                    longest_wait = max(longest_wait, arrival - waiting_since)
                if not self._has_clock:
                    frame = frame._replace(time=round(arrival - first_arrival, 3))
                yield frame
                waiting_since = time.monotonic()
        except DataError:
            if first_arrival is None or not self._is_live:
                raise
            # A live stream is joined and left in mid-frame, which in a file would be damage. Only silence is a fault.
            if max(longest_wait, time.monotonic() - waiting_since) >= PATIENCE_SECONDS:
                raise DataError(f"{self.path} has sent no frame for {PATIENCE_SECONDS} seconds.") from None

    def _open(self) -> Any:
        import av

        try:
            if self._address is None:
                return _open_camera(self._camera)
            # Over UDP, which is RTSP's default, a busy machine loses packets, and the frames smear.
            options = {"protocol_whitelist": PROTOCOLS, "rtsp_transport": "tcp"}
            container = av.open(self._address, options=options, timeout=PATIENCE_SECONDS)
        except av.error.ExitError:
            raise DataError(f"{self.path} did not answer within {PATIENCE_SECONDS} seconds.") from None
        except (av.FFmpegError, OSError) as error:  # its own text, and so the chain of errors, holds the whole address
            raise DataError(f"{self.path} cannot be opened: {error.strerror}.") from None
        # A recording that a server hands out has an end, and waits for us. Every frame of it is predicted.
        self._is_live = container.duration is None and (container.size or 0) <= 0
        self._has_clock = container.format.name != "mpjpeg"  # a web camera's JPEGs, which FFmpeg takes for 25 a second
        return container


def _open_camera(number: int) -> Any:
    import av
    import av.device

    if sys.platform == "linux":
        return av.open(f"/dev/video{number}", format="v4l2", timeout=PATIENCE_SECONDS)
    if sys.platform != "win32":
        raise DataError("memdet reads cameras on Windows and Linux. Elsewhere, give predict_all a generator of images.")

    # DirectShow opens a camera by its name, and lists microphones among the devices too.
    cameras = [device for device in av.device.enumerate_input_devices("dshow") if "video" in device.media_types]
    if number >= len(cameras):
        raise DataError(f"There is no camera:{number}. Windows lists {len(cameras)} cameras, which count from 0.")
    return av.open(f"video={cameras[number].name}", format="dshow", timeout=PATIENCE_SECONDS)


def _without_secrets(address: str) -> str:
    """Keep an address's scheme, host and port. Cameras take passwords before the host, in the path and in the query."""
    scheme, _, rest = address.partition("://")
    authority = re.split(r"[/?#]", rest)[0]
    if "@" in rest.removeprefix(authority):
        # Either a password before the host holds a slash, or one after it holds an @. So any part may be a secret.
        return f"{scheme}://..."
    _, _, host = authority.rpartition("@")
    return f"{scheme}://{host}"


def _newest_of(frames: Any) -> Iterator[Frame]:
    """Read a generator of frames in a thread, and yield whichever is the newest each time that one is asked for."""
    newest: deque[Frame] = deque(maxlen=1)
    ending: list[Exception | None] = []  # gets one item: the reader's error, or None
    has_news = threading.Condition()
    is_unwanted = threading.Event()

    def read() -> None:
        failure = None
        try:
            with closing(frames):
                for frame in frames:
                    if is_unwanted.is_set():
                        break
                    with has_news:
                        newest.append(frame)
                        has_news.notify()
        except Exception as error:  # raised again below, in the caller's thread
            failure = error
        with has_news:
            ending.append(failure)
            has_news.notify()

    reader = threading.Thread(target=read, name="memdet-stream", daemon=True)
    reader.start()
    try:
        while True:
            with has_news:
                while not newest and not ending:
                    has_news.wait(timeout=0.5)  # on Windows, Ctrl-C cannot end a wait that has no timeout
                if not newest:
                    break
                frame = newest.pop()
            yield frame
    finally:
        is_unwanted.set()
        reader.join(timeout=1)  # so that the camera is free for the caller's next use
    if ending[0] is not None:
        raise ending[0]
