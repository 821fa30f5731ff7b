"""What a Detector returns."""

import base64
import html
import io
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.data.annotations.drawing import draw_objects
from memdet.data.annotations.masks import segmentation_to_crop
from memdet.data.images.levels import DEFAULT_RULE, PixelRule
from memdet.data.images.reading import Pixels, read_pixels
from memdet.errors import InputError, MemdetError
from memdet.inference.clip import Clip, Frame
from memdet.inference.inputs import in_memory, open_clip
from memdet.inference.prediction import Rle
from memdet.inference.predictor import ImageResult
from memdet.models.pretrained.coco import COCO_CLASSES_BY_ID, NO_CLASS
from memdet.structures import EncodedMasks, Instances, MaskCrop

SHOWN_SIDE, SHOWN_ROWS = 800, 20  # in a notebook


@dataclass(frozen=True)
class Detection:
    """One object that was found. Coordinates are the original image's pixels."""

    label: str
    class_id: int
    score: float
    box: tuple[float, float, float, float]  # x0, y0, x1, y1. For an oriented box, its upright hull within the image.
    mask: Rle | None = field(default=None, repr=False)
    corners: tuple[tuple[float, float], ...] | None = None  # an oriented box's four x and y, clockwise

    def mask_pixels(self) -> NDArray[np.bool_] | None:
        """Return the mask at the image's size, (height, width)."""
        if self.mask is None:
            return None
        pixels = np.zeros(self.mask["size"], np.bool_)
        crop = segmentation_to_crop(self.mask, *self.mask["size"])
        if crop is not None:
            left, top, right, bottom = crop.box
            pixels[top:bottom, left:right] = crop.pixels
        return pixels

    def to_json(self) -> dict[str, Any]:
        plain: dict[str, Any] = {"label": self.label, "score": self.score, "box": list(self.box)}
        if self.corners is not None:
            plain["corners"] = [list(point) for point in self.corners]
        if self.mask is not None:
            plain["mask"] = self.mask
        return plain


@dataclass(frozen=True)
class Result:
    """The detections in one image or frame, best first. It does not hold the image."""

    file: str | None  # None for an image that was given in memory
    height: int = 0
    width: int = 0
    detections: tuple[Detection, ...] = ()
    error: str | None = None  # why the image could not be read or predicted
    pixel_rule: PixelRule = field(default=DEFAULT_RULE, repr=False, compare=False)  # by which `draw` reads it
    frame: int | None = None  # in a video or an animation, from 0
    time: float | None = None  # seconds since the video's first frame
    oriented: bool = field(default=False, repr=False)  # whether the model gives corners, even if it found nothing
    doubt: float | None = field(default=None, repr=False)  # how unsure the model is, from 0 to 1, if that was asked

    # The frame's Clip, or a weak reference to the image in memory. It is no field, so a result stays plain data.
    _origin = None

    @classmethod
    def of(cls, outcome: ImageResult, classes: Sequence[str], pixel_rule: PixelRule = DEFAULT_RULE) -> "Result":
        found = outcome.prediction
        if found is None or outcome.error is not None:
            return cls(outcome.file, error=str(outcome.error))
        detections = [_detection(found, index, classes) for index in range(len(found))]
        if len(classes) == len(COCO_CLASSES_BY_ID):  # a published model, whose ids have gaps that are no class
            detections = [detection for detection in detections if detection.label != NO_CLASS]
        oriented = found.corners is not None
        return cls(outcome.file, *outcome.size, tuple(detections), pixel_rule=pixel_rule, oriented=oriented)

    def found_in(self, origin: Any) -> "Result":
        """Return this result as that of a video's Frame, or of a weakly referenced image in memory."""
        result = self
        if isinstance(origin, Frame):
            result = replace(self, frame=origin.number, time=origin.time)
            origin = origin.video
        object.__setattr__(result, "_origin", origin)
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __len__(self) -> int:
        return len(self.detections)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self.detections)

    @property
    def boxes(self) -> NDArray[np.float32]:
        """(N, 4): x0, y0, x1, y1."""
        return np.array([item.box for item in self], np.float32).reshape(-1, 4)

    @property
    def scores(self) -> NDArray[np.float32]:
        return np.array([item.score for item in self], np.float32)

    @property
    def classes(self) -> NDArray[np.int64]:
        """Indices into the detector's `classes`."""
        return np.array([item.class_id for item in self], np.int64)

    @property
    def labels(self) -> list[str]:
        return [item.label for item in self]

    @property
    def corners(self) -> NDArray[np.float32] | None:
        """(N, 4, 2): each oriented box's corners. None if the model predicts upright boxes."""
        points = [item.corners for item in self if item.corners is not None]
        if not points and not self.oriented:
            return None
        return np.array(points, np.float32).reshape(-1, 4, 2)

    @property
    def name(self) -> str:
        """The image or the frame, for a message."""
        name = self.file or "An image"
        if self.frame is None:
            return name
        return f"{name}, frame {self.frame} ({self.time:.2f} s)"

    @property
    def place(self) -> dict[str, Any]:
        """The keys that say where in a video this is. An image has none."""
        if self.frame is None:
            return {}
        return {"frame": self.frame, "time": self.time}

    @property
    def video(self) -> Clip:
        """The frame's video or animation. A result that was copied or pickled opens it again."""
        clip = self._origin
        if not isinstance(clip, Clip):
            clip = open_clip(str(self.file))
            object.__setattr__(self, "_origin", clip)
        return clip

    def to_json(self) -> dict[str, Any]:
        if self.error is not None:
            return {"file": self.file, **self.place, "detections": [], "error": self.error}
        detections = [detection.to_json() for detection in self]
        return {"file": self.file, **self.place, "height": self.height, "width": self.width, "detections": detections}

    def to_supervision(self) -> Any:
        """Return `supervision.Detections`, with any masks at full size.

        Its `data` has the labels as `class_name`, and any corners as `xyxyxyxy`, where its OrientedBoxAnnotator looks.
        """
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise MemdetError(f"to_supervision needs {error.name}: pip install supervision") from error
        masks = [item.mask_pixels() for item in self if item.mask is not None]
        data: dict[str, Any] = {"class_name": np.array(self.labels, str)}
        if self.corners is not None:
            data["xyxyxyxy"] = self.corners
        return supervision.Detections(
            xyxy=self.boxes,
            mask=np.array(masks) if masks else None,
            confidence=self.scores,
            class_id=self.classes,
            data=data,
        )

    def image(self) -> Image.Image:
        """Read the file or frame again, as the model saw it."""
        return Image.fromarray(self._read())

    def draw(self, image: Any = None) -> Image.Image:
        """Return the image with the detections drawn on it. One that came from a file is read again."""
        pixels = self._read() if image is None else in_memory(image, self.pixel_rule)
        height, width = pixels.shape[:2]
        if (height, width) != (self.height, self.width):
            raise InputError(
                f"The detections are for an image of {self.width}x{self.height}, and this is another size, "
                f"{width}x{height}. Pass the image that they were found in."
            )
        captions = [f"{item.label} {item.score:.2f}" for item in self]
        return draw_objects(pixels, self.boxes, captions, self.classes, _Crops(self), self.corners)

    def _read(self) -> Pixels:
        if self.file is None:
            raise InputError("This result did not come from a file, so pass the image to draw on.")
        if self.frame is None:
            return read_pixels(self.file, self.pixel_rule)
        return self.video.pixels_of(self.frame, self.pixel_rule)

    def _repr_html_(self) -> str:
        """Show a notebook the drawing, if the image is still to be had, and the best detections."""
        if self.error is not None:
            return f"<p>{html.escape(self.error)}</p>"
        picture = ""
        with suppress(ValueError):  # the file has moved, or the image is gone or closed
            picture = self._html_picture()
        return f"{picture}<p>{html.escape(self.name)}: {len(self)} found</p>{self._html_table()}"

    def _html_picture(self) -> str:
        image = self._origin() if isinstance(self._origin, weakref.ref) else None
        drawing = self.draw(image)
        drawing.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
        jpeg = io.BytesIO()
        drawing.save(jpeg, "JPEG", quality=85)
        return f'<img src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'

    def _html_table(self) -> str:
        if not self.detections:
            return ""
        rows = []
        for item in self.detections[:SHOWN_ROWS]:
            box = ", ".join(f"{side:.0f}" for side in item.box)
            rows.append(f"<tr><td>{html.escape(item.label)}<td>{item.score:.2f}<td>{box}")
        return f"<table><tr><th>label<th>score<th>box{''.join(rows)}</table>"


def _detection(found: Instances, index: int, classes: Sequence[str]) -> Detection:
    class_id = int(found.classes[index])
    if not 0 <= class_id < len(classes):
        raise InputError(f"The model's detect returned class {class_id}, but it has classes 0 to {len(classes) - 1}.")
    detection = Detection(classes[class_id], class_id, float(found.scores[index]), tuple(found.boxes[index].tolist()))
    if isinstance(found.masks, EncodedMasks):
        detection = replace(detection, mask=found.masks[index])
    if found.corners is not None:
        detection = replace(detection, corners=tuple(map(tuple, found.corners[index].tolist())))
    return detection


class _Crops(Sequence[MaskCrop | None]):
    """A result's masks, each decoded when asked for: a hundred from a large photograph take gigabytes together."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def __len__(self) -> int:
        return len(self._result.detections)

    def __getitem__(self, index: Any) -> Any:
        return segmentation_to_crop(self._result.detections[index].mask, self._result.height, self._result.width)


def doubt_of(scores_and_thresholds: Iterable[tuple[float, float]]) -> float:
    """Rate an image by its closest call: 1 if a score lies on its threshold, falling to 0 as scores reach 0 or 1."""
    doubt = 0.0
    for score, threshold in scores_and_thresholds:
        if score < threshold:
            doubt = max(doubt, score / threshold)
        elif score < 1:
            doubt = max(doubt, (1 - score) / (1 - threshold))
    return doubt
