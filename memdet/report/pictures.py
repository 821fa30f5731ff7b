"""Pictures in the run folder: predictions beside the truth, and augmented training samples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from memdet.data.annotations.drawing import caption, draw_objects, draw_outline, free_place
from memdet.data.annotations.masks import segmentation_to_crop
from memdet.data.annotations.oriented import polygons_of, rectangles_around
from memdet.data.images.reading import read_record_image
from memdet.data.loading.tiles import ORDINARY_SIDE, SMALL_PERCENTILE, TOO_SMALL, WANTED, Window
from memdet.evaluation.analysis import EXAMPLE_IMAGES, NOTHING, WORST_IMAGES, Mistakes, find_mistakes
from memdet.evaluation.scoring import Record, truth_for
from memdet.inference.thresholds import Thresholds
from memdet.manifest import Manifest
from memdet.report.files import save_picture
from memdet.report.sections import PicturePath
from memdet.runs.layout import EXAMPLE_FILE, EXAMPLE_SIDE, SAMPLE_FILE
from memdet.runs.summary import Summary
from memdet.structures import Affine, EncodedMasks, Instances, Sample

PANEL_LIMITS = (512, 640)  # the most height and width
SAMPLE_LIMITS = (448, 448)
GAP = 12
HEADING_HEIGHT = 28
TEXT_SIZE = 14
SMALL_TEXT_SIZE = 10
MOST_CAPTIONS = 12  # in a fuller image only the mistakes are named, and with more mistakes in smaller type
MOST_MISTAKE_CAPTIONS = 100  # more would hide the image, so one of each class is named
MISTAKE_COLOUR = (0, 0, 0)  # no class is drawn in black
HEADING_COLOUR = (255, 255, 255)


@dataclass(frozen=True)
class _View:
    """The part of an image that a panel shows."""

    image_size: tuple[int, int]  # the whole image's height and width
    window: Window
    pixels: NDArray[np.uint8]  # the window, resized
    scale: float


def write_samples(folder: Path, classes: Sequence[str], samples: Sequence[Sample], first_number: int) -> None:
    """Draw training samples as the model sees them, with their labels."""
    for number, sample in enumerate(samples, start=first_number):
        image, scale = _fitted(sample.image.permute(1, 2, 0).numpy(), SAMPLE_LIMITS)
        objects = sample.instances.numpy().transform(Affine.scaling(scale, scale), image.shape[:2])
        labels = [classes[index] for index in objects.classes]
        picture = draw_objects(image, objects.boxes, labels, objects.classes, objects.mask_crops, objects.corners)
        save_picture(picture, folder / SAMPLE_FILE.format(number))


def write_comparisons(
    picture_path: PicturePath,
    classes: Sequence[str],
    summary: Summary,
    records: Sequence[Record],
    predictions: Sequence[Instances],
    thresholds: Thresholds,
    manifest: Manifest | None = None,
) -> None:
    """Draw the worst and the typical images of an evaluation, each with the truth beside the prediction."""
    for kind, images, most in (("worst", summary.worst, WORST_IMAGES), ("example", summary.examples, EXAMPLE_IMAGES)):
        paths = [picture_path(kind, number) for number in range(1, most + 1)]
        for path in paths:
            path.unlink(missing_ok=True)  # from an earlier evaluation
        for path, image in zip(paths, images, strict=False):
            index = image["index"]
            picture = _comparison(classes, records[index], thresholds.apply(predictions[index]))
            save_picture(picture, path, manifest)


def write_example(folder: Path, records: Sequence[Record]) -> None:
    """Keep one image on which exports are checked: of the commonest shape, and with objects if any image has some."""
    candidates = [record for record in records if record.get("annotations")] or records
    shapes = [round(record["width"] / record["height"], 2) for record in candidates]
    [(commonest_shape, _)] = Counter(shapes).most_common(1)
    image = Image.fromarray(read_record_image(candidates[shapes.index(commonest_shape)]))
    image.thumbnail((EXAMPLE_SIDE, EXAMPLE_SIDE))
    save_picture(image, folder / EXAMPLE_FILE)


def _comparison(classes: Sequence[str], record: Record, prediction: Instances) -> Image.Image:
    """Return two panels side by side: the truth with what was missed, and the prediction with what is false."""
    truth = truth_for(record, prediction)
    if prediction.masks is None:
        truth = replace(truth, masks=None)
    mistakes = find_mistakes(truth, prediction)

    size = (record["height"], record["width"])
    wrong_boxes = np.concatenate([truth.boxes[mistakes.missed], prediction.boxes[mistakes.false]])
    window = _window_to_show(size, truth.boxes, wrong_boxes)
    x0, y0, x1, y1 = window
    pixels, scale = _fitted(read_record_image(record)[y0:y1, x0:x1], PANEL_LIMITS)
    view = _View(size, window, pixels, scale)

    counts = mistakes.counts()
    true_heading = f"Truth: {counts['missed']} missed"
    if (y1 - y0, x1 - x0) != size:
        true_heading += f" in all; the part at {x0}, {y0}"
    predicted_heading = f"Prediction: {counts['false']} false"
    if counts["wrong_class"]:
        predicted_heading += f", {counts['wrong_class']} of another class"
    panels = {
        true_heading: _panel(view, truth, _true_labels(classes, truth, mistakes), mistakes.missed),
        predicted_heading: _panel(view, prediction, _predicted_labels(classes, prediction, mistakes), mistakes.false),
    }

    height, width = pixels.shape[:2]
    sheet = Image.new("RGB", (2 * width + GAP, HEADING_HEIGHT + height), HEADING_COLOUR)
    for left, (heading, panel) in zip((0, width + GAP), panels.items(), strict=True):
        sheet.paste(panel, (left, HEADING_HEIGHT))
        sheet.paste(caption(heading, HEADING_COLOUR, TEXT_SIZE + 2), (left, 2))
    return sheet


def _true_labels(classes: Sequence[str], truth: Instances, mistakes: Mistakes) -> list[str]:
    labels = []
    for index, class_id in enumerate(truth.classes):
        name = classes[class_id]
        if truth.crowd[index]:
            labels.append(f"{name} (crowd)")
        elif mistakes.taken_for[index] != NOTHING:
            labels.append(f"{name}, taken for {classes[mistakes.taken_for[index]]}")
        elif mistakes.missed[index]:
            labels.append(f"missed {name}")
        else:
            labels.append(name)
    return labels


def _predicted_labels(classes: Sequence[str], prediction: Instances, mistakes: Mistakes) -> list[str]:
    labels = []
    for index, class_id in enumerate(prediction.classes):
        label = f"{classes[class_id]} {prediction.scores[index]:.2f}"
        if mistakes.false[index] and not mistakes.found_as_other[index]:
            label = f"false {label}"
        labels.append(label)
    return labels


def _window_to_show(size: tuple[int, int], objects: NDArray[np.float64], mistakes: NDArray[np.float64]) -> Window:
    """Return the whole image or, if its objects would vanish in a panel, the part that has most mistakes."""
    height, width = size
    if max(size) < ORDINARY_SIDE or not len(objects):
        return 0, 0, width, height
    image_extent = np.array([width, height])
    panel_extent = np.array(PANEL_LIMITS[::-1])
    long_sides = (objects[:, 2:] - objects[:, :2]).max(axis=1)
    small_side = np.percentile(long_sides, SMALL_PERCENTILE)
    scale_of_whole = (panel_extent / image_extent).min()
    if small_side * scale_of_whole >= TOO_SMALL:
        return 0, 0, width, height

    # The image is divided into cells of the window's size, and the window is centred on the fullest cell's mistakes.
    extent = np.minimum(panel_extent * max(small_side / WANTED, 1), image_extent).astype(np.int64)
    boxes = mistakes if len(mistakes) else objects
    centres = boxes.reshape(-1, 2, 2).mean(axis=1)  # (boxes, 2)
    cell_of_box = centres // extent
    cells, counts = np.unique(cell_of_box, axis=0, return_counts=True)
    is_in_fullest = (cell_of_box == cells[counts.argmax()]).all(axis=1)
    middle = centres[is_in_fullest].mean(axis=0)
    left, top = (middle - extent / 2).clip(0, image_extent - extent).astype(np.int64).tolist()
    return left, top, left + int(extent[0]), top + int(extent[1])


def _panel(view: _View, objects: Instances, labels: list[str], is_wrong: NDArray[np.bool_]) -> Image.Image:
    """Draw the objects that lie in the view, and frame those that are wrong."""
    x0, y0, x1, y1 = view.window
    is_shown = (objects.boxes[:, :2] < (x1, y1)).all(axis=1) & (objects.boxes[:, 2:] > (x0, y0)).all(axis=1)
    objects = objects[is_shown]
    labels = list(compress(labels, is_shown))
    is_wrong = is_wrong[is_shown]

    to_panel = Affine.scaling(view.scale, view.scale, origin=(x0, y0))
    masks = []
    segmentations = objects.masks if isinstance(objects.masks, EncodedMasks) else ()
    for segmentation in segmentations:
        crop = segmentation_to_crop(segmentation, *view.image_size)
        masks.append(crop and crop.transform(to_panel, view.pixels.shape[:2]))
    objects = replace(objects, masks=None).transform(to_panel)
    boxes = objects.boxes

    is_named = ~is_wrong & (len(boxes) <= MOST_CAPTIONS)
    plain_labels = [label if named else "" for label, named in zip(labels, is_named, strict=True)]
    picture = draw_objects(view.pixels, boxes, plain_labels, objects.classes, masks, objects.corners)
    _mark_mistakes(picture, objects[is_wrong], list(compress(labels, is_wrong)))
    return picture


def _mark_mistakes(picture: Image.Image, mistakes: Instances, labels: list[str]) -> None:
    """Frame boxes in black and white, and name them. The frame lies outside, so that the class's colour still shows."""
    draw = ImageDraw.Draw(picture)
    boxes = mistakes.boxes
    if mistakes.corners is None:
        outwards = np.array([-1, -1, 1, 1])
        for box in boxes:
            draw.rectangle((box + 4 * outwards).tolist(), outline="white", width=4)
            draw.rectangle((box + 3 * outwards).tolist(), outline=MISTAKE_COLOUR, width=2)
    else:
        frames = rectangles_around(
            shapely.buffer(polygons_of(mistakes.corners), 3, cap_style="square", join_style="mitre")
        )
        for frame in frames:
            draw_outline(draw, frame, "white", 4)
            draw_outline(draw, frame, MISTAKE_COLOUR, 2)

    text_size = TEXT_SIZE if len(boxes) <= MOST_CAPTIONS else SMALL_TEXT_SIZE
    named = np.arange(len(boxes))
    if len(boxes) > MOST_MISTAKE_CAPTIONS:
        _, named = np.unique(mistakes.classes, return_index=True)
    placed: list[tuple[Image.Image, int, int]] = []
    for index in named.tolist():
        tab = caption(labels[index], MISTAKE_COLOUR, text_size)
        left, top = free_place(tab, boxes[index].tolist(), picture, placed)
        picture.paste(tab, (left, top))
        placed.append((tab, left, top))


def _fitted(image: NDArray[np.uint8], limits: tuple[int, int]) -> tuple[NDArray[np.uint8], float]:
    """Return the image as large as fits `limits`, and the scale."""
    height, width = image.shape[:2]
    scale = min(limits[0] / height, limits[1] / width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR)), scale
