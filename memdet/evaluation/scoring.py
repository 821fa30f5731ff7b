"""COCO's average precision and recall, for boxes, masks and oriented boxes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from memdet.data.annotations import oriented as oriented_boxes
from memdet.data.annotations.masks import crop_to_rle, segmentation_to_crop
from memdet.evaluation.oriented_scoring import oriented_tables
from memdet.inference.prediction import Rle
from memdet.structures import EncodedMasks, Instances, Size
from memdet.structures.affine import hull

Record = Mapping[str, Any]
Annotation = dict[str, Any]  # an object or a detection, as in a COCO file

# Where each statistic lies along the axes of the scorer's tables.
ALL_IOUS, IOU_50, IOU_75 = slice(None), 0, 5
ANY_SIZE, SMALL, MEDIUM, LARGE = range(4)
BEST_1, BEST_10, UP_TO_CAP = range(3)
PRECISIONS: dict[str, tuple[int | slice, int]] = {
    "AP": (ALL_IOUS, ANY_SIZE),
    "AP50": (IOU_50, ANY_SIZE),
    "AP75": (IOU_75, ANY_SIZE),
    "APs": (ALL_IOUS, SMALL),
    "APm": (ALL_IOUS, MEDIUM),
    "APl": (ALL_IOUS, LARGE),
}
RECALLS = {
    "AR1": (ANY_SIZE, BEST_1),
    "AR10": (ANY_SIZE, BEST_10),
    "AR": (ANY_SIZE, UP_TO_CAP),
    "ARs": (SMALL, UP_TO_CAP),
    "ARm": (MEDIUM, UP_TO_CAP),
    "ARl": (LARGE, UP_TO_CAP),
}
STATISTICS = (*PRECISIONS, *RECALLS)
ORIENTED_STATISTICS = ("AP", "AP50", "AP75", "DOTA-AP50")
UNDEFINED = -1  # what the tables hold where there is no object
LEAST_IOU = 0.5  # of COCO's thresholds
MOST_PAIRS = 1_000_000  # with more pairs of object and detection, an image is matched in parts
PART_SIZE = 256  # objects and detections in such a part

# By class index and then by statistic, the values whose mean is that statistic. For an AP they are precisions.
ClassTables = dict[int, dict[str, NDArray[np.float64]]]


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float | None]  # 0 to 100; None where there is no object to find
    # For each class with objects, the precision at IoU 0.5 for recall 0, 0.01 … 1. It is that of the oriented boxes
    # if there are any, and otherwise of the upright ones.
    precision_curves: dict[str, list[float]]


class _Image(NamedTuple):
    """One class's share of an image, or a part of that."""

    size: Size
    objects: list[Annotation]
    detections: list[Annotation]  # best first


def ground_truth(record: Record, oriented: bool = False) -> Instances:
    """Return a record's labelled objects, with `crowd` and `areas`, and with their segmentations as the masks.

    If `oriented`, they get the `corners` that an oriented model is scored against, and their hulls as boxes.
    """
    # No detection can overlap an empty box, so it would count as a miss that no model can avoid.
    objects = [item for item in record.get("annotations", ()) if _box_area(item["bbox"]) > 0]
    truth = Instances(
        boxes=np.array([item["bbox"] for item in objects], dtype=np.float64).reshape(-1, 4),
        classes=np.array([item["category_id"] for item in objects], dtype=np.int64),
        masks=EncodedMasks(item.get("segmentation") or None for item in objects),
        crowd=np.array([bool(item.get("iscrowd")) for item in objects], dtype=np.bool_),
        areas=np.array([item.get("area") or _box_area(item["bbox"]) for item in objects], dtype=np.float64),
    )
    if not oriented:
        return truth
    corners = oriented_boxes.corners_of({**record, "annotations": objects})
    return replace(truth, boxes=hull(corners), corners=corners).clip((record["height"], record["width"]))


def truth_for(record: Record, prediction: Instances) -> Instances:
    """Return a record's objects in the form that this prediction is compared with: oriented if it is."""
    return ground_truth(record, oriented=prediction.corners is not None)


def score(
    records: Sequence[Record],
    classes: Sequence[str],
    predictions: Sequence[Instances],
    *,
    max_detections: int = 100,
    masks: bool,
) -> Evaluation:
    """Score one prediction for each record: `bbox/` always, `segm/` if asked, and `obb/` if they have corners.

    The cap on detections rises to the number of objects in the fullest image, so a perfect model always gets 100.
    """
    if len(records) != len(predictions):
        raise ValueError(f"There are {len(predictions)} predictions for {len(records)} images.")
    oriented = any(found.corners is not None for found in predictions)

    tables = _coco_tables("bbox", records, predictions, max_detections, oriented)
    scores = _summarised("bbox", STATISTICS, tables, classes)
    if masks:
        mask_tables = _coco_tables("segm", records, predictions, max_detections, oriented=False)
        scores |= _summarised("segm", STATISTICS, mask_tables, classes)
    if oriented:
        tables = oriented_tables((ground_truth(record, oriented) for record in records), predictions)
        scores |= _summarised("obb", ORIENTED_STATISTICS, tables, classes)
    curves = {classes[index]: own["AP50"].round(4).tolist() for index, own in tables.items() if "AP50" in own}
    return Evaluation(scores, curves)


def iou_table(found: Instances, truth: Instances) -> NDArray[np.float64]:
    """Return how well each detection fits each object, (detections, objects), by polygons if both have corners.

    That is their IoU, but for a crowd it is the share of the detection that lies within it.
    """
    crowd = [False] * len(truth) if truth.crowd is None else truth.crowd.tolist()
    if found.corners is not None and truth.corners is not None:
        return oriented_boxes.iou_table(found.corners, truth.corners, crowd)
    if not len(found) or not len(truth):
        return np.zeros((len(found), len(truth)))
    return coco_mask.iou(corner_and_size(found.boxes), corner_and_size(truth.boxes), crowd)


def matchable_parts(found: Instances, truth: Instances) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Yield the `independent_parts` of an image's detections and objects, by their boxes or their oriented boxes."""
    if found.corners is None or truth.corners is None:
        return independent_parts(corner_and_size(found.boxes), corner_and_size(truth.boxes), truth.crowd.tolist())
    return independent_parts(found.corners, truth.corners, truth.crowd.tolist())


def corner_and_size(boxes: NDArray[np.floating]) -> NDArray[np.float64]:
    """Turn x0, y0, x1, y1 into COCO's x, y, width, height. Both are (N, 4)."""
    boxes = boxes.astype(np.float64)
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def independent_parts(found: Any, labelled: Any, crowd: Any) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Split an image's detections and objects, so that no match can cross between parts.

    Matching takes a table of all pairs, which for a huge image would have hundreds of millions. This yields each part's
    indices into `found` and into `labelled`, in rising order. Both are COCO's boxes, or RLEs, or (N, 4, 2) corners.
    """
    count = len(found)
    if count * len(labelled) <= MOST_PAIRS:
        yield np.arange(count), np.arange(len(labelled))
        return
    # The nodes of this graph are the detections and then the objects, and its edges are the pairs that could match.
    if np.ndim(found[0]) == 2:
        rows, columns = _possible_oriented_matches(found, labelled, crowd)
    else:
        rows, columns = _possible_matches(found, labelled, crowd)
    nodes = count + len(labelled)
    graph = coo_array((np.ones(len(rows)), (rows, count + columns)), (nodes, nodes))
    _, components = connected_components(graph, directed=False)

    # Most components are one object and its few detections, so several are put into one part.
    part_of_component = np.bincount(components).cumsum() // PART_SIZE
    parts = part_of_component[components]
    order = parts.argsort(kind="stable")
    part_starts = np.flatnonzero(np.diff(parts[order])) + 1
    for members in np.split(order, part_starts):
        yield members[members < count], members[members >= count] - count


def _possible_oriented_matches(found: Any, labelled: Any, crowd: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    pairs = oriented_boxes.overlaps(oriented_boxes.polygons_of(found), oriented_boxes.polygons_of(labelled))
    is_enough = np.where(np.array(crowd)[pairs.columns], pairs.share_of_row, pairs.iou) >= LEAST_IOU
    return pairs.rows[is_enough], pairs.columns[is_enough]


def _possible_matches(found: Any, labelled: Any, crowd: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the indices of the pairs that overlap enough. The detections are taken in strips, from the top."""
    found_tops, found_bottoms = _tops_and_bottoms(found)
    labelled_tops, labelled_bottoms = _tops_and_bottoms(labelled)
    pairs = [np.empty((2, 0), np.int64)]
    for strip in np.array_split(found_tops.argsort(), math.ceil(len(found) / PART_SIZE)):
        top, bottom = found_tops[strip].min(), found_bottoms[strip].max()
        near = np.flatnonzero((labelled_tops < bottom) & (labelled_bottoms > top))
        if not len(near):
            continue
        table = coco_mask.iou([found[i] for i in strip], [labelled[i] for i in near], [crowd[i] for i in near])
        rows, columns = np.nonzero(table >= LEAST_IOU)
        pairs.append(np.stack([strip[rows], near[columns]]))
    rows, columns = np.hstack(pairs)
    return rows, columns


def _tops_and_bottoms(shapes: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    boxes = np.array([coco_mask.toBbox(shape) if isinstance(shape, dict) else shape for shape in shapes])
    return boxes[:, 1], boxes[:, 1] + boxes[:, 3]


def _summarised(
    kind: str, statistics: Sequence[str], tables: ClassTables, classes: Sequence[str]
) -> dict[str, float | None]:
    """Return each statistic's mean over the classes that have it, and then each class's AP."""
    scores = {}
    for name in statistics:
        scores[f"{kind}/{name}"] = _percent([own[name].mean() for own in tables.values() if name in own])
    for index, name in enumerate(classes):
        scores[f"{kind}/AP-{name}"] = _percent(tables.get(index, {}).get("AP", []))
    return scores


def _coco_tables(
    kind: str, records: Sequence[Record], predictions: Sequence[Instances], cap: int, oriented: bool
) -> ClassTables:
    """The scorer keeps a table for every pair of image and class, so it gets one class, and the images that have it."""
    objects: dict[int, dict[int, list[Annotation]]] = defaultdict(lambda: defaultdict(list))  # by class and image
    sizes = []
    for image, record in enumerate(records):
        truth = ground_truth(record, oriented)
        size = record["height"], record["width"]
        sizes.append(size)
        cap = max(cap, len(truth))
        for class_id, item in zip(truth.classes.tolist(), _objects(truth, size, kind), strict=True):
            objects[class_id][image].append(item)

    tables = {}
    for class_id, found in _detections(predictions, sorted(objects), kind):
        labelled = objects.pop(class_id)
        images = [_Image(sizes[image], labelled[image], found[image]) for image in sorted({*labelled, *found})]
        tables[class_id] = _class_statistics(images, kind, cap)
    return tables


def _class_statistics(images: Sequence[_Image], kind: str, cap: int) -> dict[str, NDArray[np.float64]]:
    parts: list[_Image] = []
    for image in images:
        parts += _parts(image, kind, cap)
    precision, recall = _run_scorer(parts, kind, cap)
    if len(parts) > len(images):  # the best 1 and the best 10 are those of a whole image, and not of each part
        best_ten = [image._replace(detections=image.detections[:10]) for image in images]
        _, whole_recall = _run_scorer(best_ten, kind, cap)
        recall[..., :UP_TO_CAP] = whole_recall[..., :UP_TO_CAP]

    statistics = {name: precision[ious, :, size, UP_TO_CAP] for name, (ious, size) in PRECISIONS.items()}
    statistics |= {name: recall[:, size, most] for name, (size, most) in RECALLS.items()}
    return {name: values for name, values in statistics.items() if values.min() != UNDEFINED}


def _run_scorer(images: Sequence[_Image], kind: str, cap: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return one class's precision, (IoU, recall, size, cap), and recall, (IoU, size, cap)."""
    sizes, objects, detections = zip(*images, strict=True)
    # pycocotools gives the same figures, but matches in Python, which takes seconds for each crowded image.
    scorer = COCOeval_faster(_as_coco(objects, sizes), _as_coco(detections, sizes), kind)
    scorer.params.maxDets = [1, min(10, cap), cap]
    scorer.evaluate()
    scorer.accumulate()
    return scorer.eval["precision"][:, :, 0], scorer.eval["recall"][:, 0]


def _parts(image: _Image, kind: str, cap: int) -> Iterator[_Image]:
    if len(image.objects) * len(image.detections) <= MOST_PAIRS:
        yield image
        return
    key = "bbox" if kind == "bbox" else "segmentation"
    found = [item[key] for item in image.detections[:cap]]
    labelled = [item[key] for item in image.objects]
    crowd = [item["iscrowd"] for item in image.objects]
    for rows, columns in independent_parts(found, labelled, crowd):
        yield _Image(image.size, [image.objects[i] for i in columns], [image.detections[i] for i in rows])


def _objects(truth: Instances, size: Size, kind: str) -> Iterator[Annotation]:
    assert isinstance(truth.masks, EncodedMasks)
    for index, box in enumerate(corner_and_size(truth.boxes).tolist()):
        item = {"bbox": box, "area": float(truth.areas[index]), "iscrowd": int(truth.crowd[index])}
        if kind == "segm":
            item["segmentation"] = _true_mask(truth.masks[index], size)
            if not coco_mask.area(item["segmentation"]):
                # Its true mask is unknown, so a mask inside its box is neither right nor wrong.
                item["segmentation"] = coco_mask.frPyObjects(np.array([box]), *size)[0]
                item["iscrowd"] = 1
        yield item


def _true_mask(segmentation: Any, size: Size) -> Rle:
    if isinstance(segmentation, list):
        # Polygons are filled in the whole image's frame, as COCO does. In a crop's, a few edge pixels round otherwise.
        polygons = [points for points in segmentation if len(points) >= 6]
        if polygons:
            return coco_mask.merge(coco_mask.frPyObjects(polygons, *size))
    return crop_to_rle(segmentation_to_crop(segmentation, *size), *size)


def _detections(
    predictions: Sequence[Instances], class_ids: Sequence[int], kind: str
) -> Iterator[tuple[int, dict[int, list[Annotation]]]]:
    """Yield each class in turn, with its detections by image. The other classes' stay in arrays meanwhile."""
    if not class_ids:
        return
    images = np.repeat(np.arange(len(predictions)), [len(found) for found in predictions])
    everything = Instances.cat([Instances(found.boxes, found.classes, found.scores) for found in predictions])
    masks: list[Rle | None] = []
    for found in predictions:
        masks += found.masks if isinstance(found.masks, EncodedMasks) else [None] * len(found)

    order = everything.classes.argsort(kind="stable")
    sorted_classes = everything.classes[order]
    for class_id in class_ids:
        start, end = sorted_classes.searchsorted([class_id, class_id + 1])
        rows = order[start:end]
        boxes = corner_and_size(everything.boxes[rows]).tolist()
        scores = everything.scores[rows].tolist()
        by_image = defaultdict(list)
        for row, image, box, value in zip(rows, images[rows].tolist(), boxes, scores, strict=True):
            item = {"bbox": box, "score": value, "iscrowd": 0, "area": box[2] * box[3]}
            if kind == "segm":
                if masks[row] is None:
                    continue
                item |= {"segmentation": masks[row], "area": float(coco_mask.area(masks[row]))}
            by_image[image].append(item)
        yield class_id, by_image


def _as_coco(images: Sequence[list[Annotation]], sizes: Sequence[Size]) -> COCO:
    """Return each image's annotations as a COCO dataset of one class."""
    annotations: list[Annotation] = []
    for image, items in enumerate(images):
        for item in items:
            number = len(annotations) + 1  # the scorer takes a match with id 0 for a miss
            annotations.append(item | {"id": number, "image_id": image, "category_id": 0})
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image, "height": height, "width": width} for image, (height, width) in enumerate(sizes)],
        "categories": [{"id": 0}],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _percent(values: Any) -> float | None:
    if not np.size(values):
        return None
    return round(100 * float(np.mean(values)), 6)


def _box_area(box: Any) -> float:
    x0, y0, x1, y1 = box
    return max(x1 - x0, 0) * max(y1 - y0, 0)
