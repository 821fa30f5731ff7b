"""What a Detector returns."""

import base64
import html
import io
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.data.annotations.drawing import draw_objects
from memdet.data.annotations.masks import crop_box, segmentation_to_crop
from memdet.data.images.levels import DEFAULT_RULE, PixelRule
from memdet.data.images.reading import Pixels, read_pixels
from memdet.errors import InputError, MemdetError
from memdet.inference.clip import Clip, Frame
from memdet.inference.inputs import in_memory, open_clip
from memdet.inference.prediction import Rle
from memdet.inference.predictor import ImageResult
from memdet.models.pretrained.coco import COCO_CLASSES_BY_ID, NO_CLASS
from memdet.structures import MaskCrop

SHOWN_SIDE, SHOWN_ROWS = 800, 20  # in a notebook


@dataclass(frozen=True)
class Detection:
    label: str
    class_id: int
    score: float
    box: tuple[float, float, float, float]  # x0, y0, x1, y1 in the original image's pixels
    mask: Rle | None = field(default=None, repr=False)

    def mask_pixels(self) -> NDArray[np.bool_] | None:
        """Return the mask at the image's size, (height, width)."""
        if self.mask is None:
            return None
        pixels = np.zeros(self.mask["size"], np.bool_)
        if crop := segmentation_to_crop(self.mask, *self.mask["size"]):
            left, top, right, bottom = crop_box(crop)
            pixels[top:bottom, left:right] = crop.pixels
        return pixels

    def to_json(self) -> dict[str, Any]:
        plain = {"label": self.label, "score": self.score, "box": list(self.box)}
        return plain if self.mask is None else plain | {"mask": self.mask}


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

    _origin = None  # no field: the frame's Clip, or a weak reference to the image in memory

    @classmethod
    def of(cls, outcome: ImageResult, classes: Sequence[str], pixel_rule: PixelRule = DEFAULT_RULE) -> "Result":
        if (prediction := outcome.prediction) is None or outcome.error is not None:
            return cls(outcome.file, error=str(outcome.error))
        masks = prediction.masks or [None] * len(prediction.boxes)
        columns = zip(
            prediction.classes.tolist(), prediction.scores.tolist(), prediction.boxes.tolist(), masks, strict=True
        )
        unused = NO_CLASS if len(classes) == len(COCO_CLASSES_BY_ID) else None  # a gap in a published model's ids
        detections = (
            Detection(classes[index], index, score, tuple(box), mask)
            for index, score, box, mask in columns
            if classes[index] != unused
        )
        return cls(outcome.file, *outcome.size, tuple(detections), pixel_rule=pixel_rule)

    def found_in(self, origin: Any) -> "Result":
        """Return this result as that of a video's Frame, or of a weakly referenced image in memory."""
        result = replace(self, frame=origin.number, time=origin.time) if isinstance(origin, Frame) else self
        vars(result)["_origin"] = origin.video if isinstance(origin, Frame) else origin
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __len__(self) -> int:
        return len(self.detections)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self.detections)

    def __bool__(self) -> bool:
        return True  # also with no detections, as in release 0.1.0, where a result had no length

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
    def name(self) -> str:
        return (self.file or "An image") + ("" if self.frame is None else f", frame {self.frame} ({self.time:.2f} s)")

    @property
    def place(self) -> dict[str, Any]:
        return {} if self.frame is None else {"frame": self.frame, "time": self.time}

    @property
    def video(self) -> Clip:
        if not isinstance(self._origin, Clip):
            vars(self)["_origin"] = open_clip(str(self.file))
        return vars(self)["_origin"]

    def to_json(self) -> dict[str, Any]:
        if self.error is not None:
            return {"file": self.file, **self.place, "detections": [], "error": self.error}
        detections = [detection.to_json() for detection in self]
        return {"file": self.file, **self.place, "height": self.height, "width": self.width, "detections": detections}

    def to_supervision(self) -> Any:
        """Return `supervision.Detections`, with the labels as `data["class_name"]` and any masks at full size."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise MemdetError(f"to_supervision needs {error.name}: pip install supervision") from error
        masks = [pixels for item in self if (pixels := item.mask_pixels()) is not None]
        return supervision.Detections(
            xyxy=self.boxes,
            mask=np.stack(masks) if masks else None,
            confidence=self.scores,
            class_id=self.classes,
            data={"class_name": np.array(self.labels, str)},
        )

    def image(self) -> Image.Image:
        """Read the file or frame again, as the model saw it."""
        return Image.fromarray(self._read())

    def draw(self, image: Any = None) -> Image.Image:
        """Return the image with the detections drawn on it. One that came from a file is read again."""
        pixels = self._read() if image is None else in_memory(image, self.pixel_rule)
        if pixels.shape[:2] != (self.height, self.width):
            raise InputError(
                f"The detections are for an image of {self.width}x{self.height}, and this is another size."
            )
        return draw_objects(
            pixels, self.boxes, [f"{item.label} {item.score:.2f}" for item in self], self.classes, _Crops(self)
        )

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
        picture, jpeg = "", io.BytesIO()
        with suppress(ValueError):  # the file has moved, or the image is gone or closed
            drawing = self.draw(self._origin() if isinstance(self._origin, weakref.ref) else None)
            drawing.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
            drawing.save(jpeg, "JPEG", quality=85)
            picture = f'<img src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
        rows = "".join(
            f"<tr><td>{html.escape(item.label)}<td>{item.score:.2f}<td>{', '.join(f'{side:.0f}' for side in item.box)}"
            for item in self.detections[:SHOWN_ROWS]
        )
        table = f"<table><tr><th>label<th>score<th>box{rows}</table>" if rows else ""
        return f"{picture}<p>{html.escape(self.name)}: {len(self)} found</p>{table}"


class _Crops(Sequence[MaskCrop | None]):
    """A result's masks, each decoded when asked for: a hundred from a large photograph take gigabytes together."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def __len__(self) -> int:
        return len(self._result.detections)

    def __getitem__(self, index: Any) -> Any:
        return segmentation_to_crop(self._result.detections[index].mask, self._result.height, self._result.width)
