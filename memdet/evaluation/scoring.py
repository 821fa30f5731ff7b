"""COCO's average precision and recall, for boxes and masks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from memdet.data.annotations.masks import crop_to_rle, segmentation_to_crop
from memdet.inference.prediction import Rle
from memdet.structures import EncodedMasks, Instances

Record = Mapping[str, Any]
Annotation = dict[str, Any]
Size = tuple[int, int]
_Image = tuple[Size, list[Annotation], list[Annotation]]  # with its objects, and its detections, best first

# Where each statistic lies in the scorer's tables: the IoU thresholds, the objects' size, the cap on detections.
ALL, UP_TO_CAP = slice(None), 2
SIZES = {"s": 1, "m": 2, "l": 3}
PRECISIONS: dict[str, tuple[int | slice, int]] = {"AP": (ALL, 0), "AP50": (0, 0), "AP75": (5, 0)}
PRECISIONS |= {f"AP{name}": (ALL, at) for name, at in SIZES.items()}
RECALLS = {"AR1": (0, 0), "AR10": (0, 1), "AR": (0, 2), **{f"AR{name}": (at, UP_TO_CAP) for name, at in SIZES.items()}}
STATISTICS = (*PRECISIONS, *RECALLS)
UNDEFINED = -1  # what the tables hold where there is no object
LEAST_IOU = 0.5  # of COCO's thresholds
MOST_PAIRS, PART_SIZE = 1_000_000, 256  # with more pairs of object and detection, an image is matched in parts


def ground_truth(record: Record) -> Instances:
    """Return a record's labelled objects, with `crowd` and `areas`, and with their segmentations as the masks."""
    # No detection can overlap an empty box, so it would count as a miss that no model can avoid.
    objects = [item for item in record.get("annotations", ()) if _box_area(item["bbox"]) > 0]
    return Instances(
        boxes=np.array([item["bbox"] for item in objects], dtype=np.float64).reshape(-1, 4),
        classes=np.array([item["category_id"] for item in objects], dtype=np.int64),
        masks=EncodedMasks(item.get("segmentation") or None for item in objects),
        crowd=np.array([bool(item.get("iscrowd")) for item in objects], dtype=np.bool_),
        areas=np.array([item.get("area") or _box_area(item["bbox"]) for item in objects], dtype=np.float64),
    )


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float | None]  # 0 to 100; None where there is no object to find
    precision_curves: dict[str, list[float]]  # per class with objects: box precision at IoU 0.5, for recall 0, 0.01 … 1


def score(
    records: Sequence[Record],
    classes: Sequence[str],
    predictions: Sequence[Instances],
    *,
    max_detections: int = 100,
    masks: bool,
) -> Evaluation:
    """Score one prediction for each record.

    The cap on detections rises to the number of objects in the fullest image, so a perfect model always gets 100.
    """
    if len(records) != len(predictions):
        raise ValueError(f"{len(predictions)} predictions for {len(records)} images")
    scores: dict[str, float | None] = {}
    curves = {}
    for kind in ("bbox", "segm") if masks else ("bbox",):
        per_class: dict[str, dict[int, float]] = {name: {} for name in STATISTICS}
        for index, precision, recall in _class_tables(kind, records, predictions, max_detections):
            tables = {name: precision[iou, :, size, UP_TO_CAP] for name, (iou, size) in PRECISIONS.items()}
            tables |= {name: recall[:, size, cap] for name, (size, cap) in RECALLS.items()}
            for name, table in tables.items():
                if table.min() != UNDEFINED:
                    per_class[name][index] = table.mean()
            if kind == "bbox" and index in per_class["AP"]:
                curves[classes[index]] = tables["AP50"].round(4).tolist()
        scores |= {f"{kind}/{name}": _percent(list(values.values())) for name, values in per_class.items()}
        scores |= {f"{kind}/AP-{name}": _percent(per_class["AP"].get(at, [])) for at, name in enumerate(classes)}
    return Evaluation(scores, curves)


def corner_and_size(boxes: NDArray[np.floating]) -> NDArray[np.float64]:
    """Turn x0, y0, x1, y1 into COCO's x, y, width, height. Both are (N, 4)."""
    corners = boxes.astype(np.float64)
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)


def _class_tables(
    kind: str, records: Iterable[Record], predictions: Sequence[Instances], cap: int
) -> Iterator[tuple[int, NDArray[np.float64], NDArray[np.float64]]]:
    """Yield each class that has objects, with its precision, (IoU, recall, size, cap), and recall, (IoU, size, cap).

    The scorer keeps a table for every pair of image and class, so it gets one class, and the images where it occurs.
    """
    objects: dict[int, dict[int, list[Annotation]]] = defaultdict(lambda: defaultdict(list))  # by class and image
    sizes = []
    for image, record in enumerate(records):
        truth = ground_truth(record)
        sizes.append((record["height"], record["width"]))
        cap = max(cap, len(truth.boxes))
        for index, item in zip(truth.classes.tolist(), _objects(truth, sizes[-1], kind), strict=True):
            objects[index][image].append(item)
    for index, detections in _detections(predictions, sorted(objects), kind):
        labelled, found = objects.pop(index), defaultdict(list)
        for item in detections:
            found[item["image_id"]].append(item)
        images = [(sizes[at], labelled.get(at, []), found[at]) for at in sorted({*labelled, *found})]
        parts = [part for image in images for part in _parts(*image, kind, cap)]
        precision, recall = _tables(parts, kind, cap)
        if len(parts) > len(images):  # the best 1 and 10 are those of a whole image
            best = [(size, own, theirs[:10]) for size, own, theirs in images]
            recall[..., :UP_TO_CAP] = _tables(best, kind, cap)[1][..., :UP_TO_CAP]
        yield index, precision, recall


def _tables(images: Sequence[_Image], kind: str, cap: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    sizes, labelled, found = zip(*images, strict=True)
    # pycocotools gives the same figures, but matches in Python, which takes seconds for each crowded image.
    scorer = COCOeval_faster(_index(labelled, sizes), _index(found, sizes), kind)
    scorer.params.maxDets = [1, min(10, cap), cap]
    scorer.evaluate()
    scorer.accumulate()
    return scorer.eval["precision"][:, :, 0], scorer.eval["recall"][:, 0]


def _parts(size: Size, labelled: list[Annotation], found: list[Annotation], kind: str, cap: int) -> Iterator[_Image]:
    if len(labelled) * len(found) <= MOST_PAIRS:
        yield size, labelled, found
        return
    shapes = [[item["bbox" if kind == "bbox" else "segmentation"] for item in each] for each in (found[:cap], labelled)]
    for rows, columns in independent_parts(shapes[0], shapes[1], [item["iscrowd"] for item in labelled]):
        yield size, [labelled[at] for at in columns], [found[at] for at in rows]


def independent_parts(found: Any, labelled: Any, crowd: Any) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Split an image's detections and objects, as COCO's boxes or RLEs, so that no match can cross between parts.

    Matching takes a table of all pairs, which for a huge image would have hundreds of millions. Indices stay in order.
    """
    count, total = len(found), len(found) + len(labelled)
    if count * len(labelled) <= MOST_PAIRS:
        yield np.arange(count), np.arange(len(labelled))
        return
    ours, theirs = (
        np.array([coco_mask.toBbox(each) if isinstance(each, dict) else each for each in shapes])
        for shapes in (found, labelled)
    )
    links = [np.empty((2, 0), np.int64)]
    for rows in np.array_split(ours[:, 1].argsort(), -(-count // PART_SIZE)):  # in strips, from the top
        top, bottom = ours[rows, 1].min(), (ours[rows, 1] + ours[rows, 3]).max()
        if len(near := np.flatnonzero((theirs[:, 1] < bottom) & (theirs[:, 1] + theirs[:, 3] > top))):
            table = coco_mask.iou([found[at] for at in rows], [labelled[at] for at in near], [crowd[at] for at in near])
            row, column = np.nonzero(table >= LEAST_IOU)
            links.append(np.stack([rows[row], count + near[column]]))
    ends = np.hstack(links)
    _, groups = connected_components(coo_array((np.ones(ends.shape[1]), tuple(ends)), (total, total)), directed=False)
    parts = (np.bincount(groups).cumsum() // PART_SIZE)[groups]
    order = parts.argsort(kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(parts[order])) + 1):
        yield members[members < count], members[members >= count] - count


def _objects(truth: Instances, size: Size, kind: str) -> Iterator[Annotation]:
    for index, box in enumerate(corner_and_size(truth.boxes).tolist()):
        item = {"bbox": box, "area": float(truth.areas[index]), "iscrowd": int(truth.crowd[index])}
        if kind == "segm":
            mask = _true_mask(truth.masks[index], size)
            if coco_mask.area(mask):
                item["segmentation"] = mask
            else:  # its true mask is unknown, so a mask inside its box is neither right nor wrong
                item |= {"segmentation": coco_mask.frPyObjects(np.array([box]), *size)[0], "iscrowd": 1}
        yield item


def _true_mask(segmentation: Any, size: Size) -> Rle:
    # Polygons are filled in the whole image's frame, as COCO does: in a crop's, a few edge pixels round the other way.
    if isinstance(segmentation, list) and (polygons := [points for points in segmentation if len(points) >= 6]):
        return coco_mask.merge(coco_mask.frPyObjects(polygons, *size))
    return crop_to_rle(segmentation_to_crop(segmentation, *size), *size)


def _detections(
    predictions: Sequence[Instances], wanted: Sequence[int], kind: str
) -> Iterator[tuple[int, list[Annotation]]]:
    """Yield the detections of each wanted class in turn. Until then they stay in arrays."""
    if not wanted:
        return
    images = np.repeat(np.arange(len(predictions)), [len(found.scores) for found in predictions])
    boxes = corner_and_size(np.concatenate([found.boxes for found in predictions]))
    scores = np.concatenate([found.scores for found in predictions])
    classes = np.concatenate([found.classes for found in predictions])
    masks = [mask for found in predictions for mask in found.masks or [None] * len(found.scores)]
    order = classes.argsort(kind="stable")
    for index, (start, end) in zip(wanted, classes[order].searchsorted(np.add.outer(wanted, [0, 1])), strict=True):
        rows, items = order[start:end], []
        for row, image, box, value in zip(rows, *(x[rows].tolist() for x in (images, boxes, scores)), strict=True):
            item = {"image_id": image, "bbox": box, "score": value, "iscrowd": 0, "area": box[2] * box[3]}
            if kind == "bbox":
                items.append(item)
            elif (mask := masks[row]) is not None:
                items.append(item | {"segmentation": mask, "area": float(coco_mask.area(mask))})
        yield index, items


def _index(images: Sequence[list[Annotation]], sizes: Sequence[Size]) -> COCO:
    annotations = [item | {"image_id": image} for image, items in enumerate(images) for item in items]
    for number, item in enumerate(annotations, start=1):  # id 0 reads as a miss
        item.update(id=number, category_id=0)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image, "height": height, "width": width} for image, (height, width) in enumerate(sizes)],
        "categories": [{"id": 0}],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _percent(values: float | list[float]) -> float | None:
    return round(100 * float(np.mean(values)), 6) if np.size(values) else None


def _box_area(box: Any) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)
