"""Pictures in the run folder: predictions beside the truth, and augmented training samples."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from memdet.data.annotations.drawing import caption, draw_objects, free_place
from memdet.data.annotations.masks import segmentation_to_crop
from memdet.data.images.reading import read_record_image
from memdet.data.loading.tiles import ORDINARY_SIDE, SMALL_PERCENTILE, TOO_SMALL, WANTED, Window
from memdet.evaluation.analysis import EXAMPLE_IMAGES, WORST_IMAGES, find_mistakes
from memdet.evaluation.scoring import Record, ground_truth
from memdet.manifest import Manifest
from memdet.report.files import save_picture
from memdet.runs.layout import EXAMPLE_FILE, EXAMPLE_SIDE, SAMPLE_FILE
from memdet.runs.summary import Summary
from memdet.structures import Instances, MaskCrop, Sample

PANEL_LIMITS, SAMPLE_LIMITS = (512, 640), (448, 448)  # limits are a height and a width
GAP, HEADING_HEIGHT, TEXT_SIZE = 12, 28, 14
MOST_CAPTIONS = 12  # in a fuller image only the mistakes are named, and with more mistakes in smaller type
SMALL_TEXT_SIZE = 10
MOST_MISTAKE_CAPTIONS = 100  # more would hide the image, so one of each class is named
MISTAKE_COLOUR, HEADING_COLOUR = (0, 0, 0), (255, 255, 255)  # no class is drawn in black


def write_samples(folder: Path, classes: Sequence[str], samples: Sequence[Sample], first_number: int) -> None:
    for number, sample in enumerate(samples, start=first_number):
        image, scale = _fitted(sample.image.permute(1, 2, 0).numpy(), SAMPLE_LIMITS)
        class_ids = sample.instances.classes.tolist()
        labels = [classes[index] for index in class_ids]
        boxes, masks = sample.instances.boxes.numpy() * scale, _scaled(sample.instances.masks or (), scale)
        picture = draw_objects(image, boxes, labels, class_ids, masks)
        save_picture(picture, folder / SAMPLE_FILE.format(number))


def write_comparisons(
    path_of: Callable[[str, int], Path],
    classes: Sequence[str],
    summary: Summary,
    records: Sequence[Record],
    predictions: Sequence[Instances],
    manifest: Manifest | None = None,
) -> None:
    """`path_of` takes a picture's kind and number."""
    for kind, images, most in (("worst", summary.worst, WORST_IMAGES), ("example", summary.examples, EXAMPLE_IMAGES)):
        paths = [path_of(kind, number) for number in range(1, most + 1)]
        for path in paths:
            path.unlink(missing_ok=True)  # from an earlier evaluation
        for path, image in zip(paths, images, strict=False):
            shown = predictions[image["index"]].above(summary.threshold)
            save_picture(_comparison(classes, records[image["index"]], shown), path, manifest)


def write_example(folder: Path, records: Sequence[Record]) -> None:
    """Keep one image of the commonest shape, with objects in it if there is such a one."""
    shapes = [(round(record["width"] / record["height"], 2), bool(record.get("annotations"))) for record in records]
    commonest = max(Counter(shapes).most_common(), key=lambda counted: counted[0][1])[0]
    image = Image.fromarray(read_record_image(records[shapes.index(commonest)]))
    image.thumbnail((EXAMPLE_SIDE, EXAMPLE_SIDE))
    save_picture(image, folder / EXAMPLE_FILE)


def _comparison(classes: Sequence[str], record: Record, prediction: Instances) -> Image.Image:
    truth, size = ground_truth(record), (record["height"], record["width"])
    mistakes = find_mistakes(truth, prediction)
    wrong_boxes = np.concatenate([truth.boxes[mistakes.missed], prediction.boxes[mistakes.false]])
    x0, y0, x1, y1 = window = _telling_window(size, truth.boxes, wrong_boxes)
    image, scale = _fitted(read_record_image(record)[y0:y1, x0:x1], PANEL_LIMITS)

    def panel(objects: Instances, labels: list[str], masks: Iterable, wrong: NDArray[np.bool_]) -> Image.Image:
        shown = ((objects.boxes[:, :2] < window[2:]) & (objects.boxes[:, 2:] > window[:2])).min(1)
        crops = (segmentation_to_crop(mask, *size) for mask in compress(masks, shown))
        moved = _scaled((crop and MaskCrop(crop.left - x0, crop.top - y0, crop.pixels) for crop in crops), scale)
        boxes = (objects.boxes[shown] - (x0, y0) * 2) * scale
        return _panel(image, boxes, list(compress(labels, shown)), objects.classes[shown], moved, wrong[shown])

    true_labels = [
        f"{'missed ' * missed}{classes[index]}{' (crowd)' * crowd}"
        for index, missed, crowd in zip(truth.classes, mistakes.missed.tolist(), truth.crowd.tolist(), strict=True)
    ]
    found_labels = [
        f"{'false ' * false}{classes[index]} {score:.2f}"
        for index, false, score in zip(prediction.classes, mistakes.false.tolist(), prediction.scores, strict=True)
    ]
    true_masks = () if prediction.masks is None else truth.masks or ()
    missed, false = int(mistakes.missed.sum()), int(mistakes.false.sum())
    part = "" if (y1 - y0, x1 - x0) == size else f" in all; the part at {x0}, {y0}"
    panels = {
        f"Truth: {missed} missed{part}": panel(truth, true_labels, true_masks, mistakes.missed),
        f"Prediction: {false} false": panel(prediction, found_labels, prediction.masks or (), mistakes.false),
    }
    height, width = image.shape[:2]
    sheet = Image.new("RGB", (2 * width + GAP, HEADING_HEIGHT + height), HEADING_COLOUR)
    for left, (heading, picture) in zip((0, width + GAP), panels.items(), strict=True):
        sheet.paste(picture, (left, HEADING_HEIGHT))
        sheet.paste(caption(heading, HEADING_COLOUR, TEXT_SIZE + 2), (left, 2))
    return sheet


def _telling_window(size: tuple[int, int], objects: NDArray[np.float64], mistakes: NDArray[np.float64]) -> Window:
    """Return the whole image or, if its objects would vanish in a panel, the part that has most mistakes."""
    whole, limits = np.array(size[::-1]), np.array(PANEL_LIMITS[::-1])
    small = np.percentile((objects[:, 2:] - objects[:, :2]).max(1), SMALL_PERCENTILE) if len(objects) else np.inf
    if max(size) < ORDINARY_SIDE or small * (limits / whole).min() >= TOO_SMALL:
        return 0, 0, size[1], size[0]
    extent = np.minimum(limits * max(small / WANTED, 1), whole).astype(np.int64)
    centres = (mistakes if len(mistakes) else objects).reshape(-1, 2, 2).mean(1)
    cells, counts = np.unique(centres // extent, axis=0, return_counts=True)
    middle = centres[(centres // extent == cells[counts.argmax()]).all(1)].mean(0)
    corner = (middle - extent / 2).clip(0, whole - extent).astype(np.int64)
    return tuple(np.r_[corner, corner + extent].tolist())


def _panel(
    image: NDArray[np.uint8],
    boxes: NDArray[np.floating],
    labels: Sequence[str],
    class_ids: NDArray[np.int64],
    masks: Sequence[MaskCrop | None],
    wrong: NDArray[np.bool_],
) -> Image.Image:
    named = ~wrong & (len(boxes) <= MOST_CAPTIONS)
    plain_labels = [label if is_named else "" for label, is_named in zip(labels, named, strict=True)]
    picture = draw_objects(image, boxes, plain_labels, class_ids, masks)
    for box in boxes[wrong]:  # around the box, so that its class's colour, and a small object, still show
        for colour, margin, width in (("white", 4, 4), (MISTAKE_COLOUR, 3, 2)):
            frame = box + margin * np.array([-1, -1, 1, 1])
            ImageDraw.Draw(picture).rectangle(frame.tolist(), outline=colour, width=width)
    size = TEXT_SIZE if wrong.sum() <= MOST_CAPTIONS else SMALL_TEXT_SIZE
    tabs: list[tuple[Image.Image, int, int]] = []
    mistakes = np.flatnonzero(wrong).tolist()
    if len(mistakes) > MOST_MISTAKE_CAPTIONS:
        mistakes = [mistakes[at] for at in np.unique(class_ids[wrong], return_index=True)[1]]
    for index in mistakes:
        tab = caption(labels[index], MISTAKE_COLOUR, size)
        tabs.append((tab, *free_place(tab, boxes[index].tolist(), picture, tabs)))
        picture.paste(tab, tabs[-1][1:])
    return picture


def _fitted(image: NDArray[np.uint8], limits: tuple[int, int]) -> tuple[NDArray[np.uint8], float]:
    """Return the image as large as fits `limits`, and the scale."""
    scale = min(limits[0] / image.shape[0], limits[1] / image.shape[1])
    size = max(round(image.shape[1] * scale), 1), max(round(image.shape[0] * scale), 1)
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR)), scale


def _scaled(masks: Iterable[MaskCrop | None], scale: float) -> list[MaskCrop | None]:
    def scaled(mask: MaskCrop) -> MaskCrop:
        height, width = (max(round(side * scale), 1) for side in mask.pixels.shape)
        grey = Image.fromarray(mask.pixels.astype(np.uint8) * 255).resize((width, height), Image.Resampling.BILINEAR)
        return MaskCrop(round(mask.left * scale), round(mask.top * scale), np.asarray(grey) > 127)

    return [scaled(mask) if mask is not None and mask.pixels.size else None for mask in masks]
