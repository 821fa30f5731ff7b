"""The PNG masks in Pascal VOC's `SegmentationObject` and `SegmentationClass`, matched to the boxes of the XML files."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from memdet.data.annotations.masks import crop_to_rle
from memdet.data.formats.masks import reader as masks
from memdet.data.formats.masks.label_maps import LabelMap
from memdet.data.formats.masks.legend import VOID
from memdet.data.formats.masks.objects import MaskObjects
from memdet.data.formats.masks.regions import Found
from memdet.data.formats.shared.collector import Collector, ImageEntry
from memdet.data.formats.shared.groups import Drawn
from memdet.data.formats.shared.shapes import Shape
from memdet.data.formats.shared.tree import MaskFile, Tree
from memdet.data.problems import LabelError

LEAST_IOU = 0.5  # between a box and the bounds of its mask


class VocMasks:
    """The boxes can be trained on without the masks, so whatever is wrong with a mask is only a warning."""

    def __init__(self, tree: Tree, collector: Collector) -> None:
        self._collector = collector
        files = []
        if tree.mask_folders and not collector.options.literal_labels:
            files = tree.masks
        scratch = Collector(options=replace(collector.options, class_list="auto"))
        label_maps: dict[str, LabelMap | None] = defaultdict(lambda: None)
        if files and not tree.chosen:
            label_maps = masks.label_maps(files, [], tree, scratch)
        self._has_names = any(label_maps.values())
        self._objects = MaskObjects(files, label_maps, scratch)
        self._by_image = masks.by_image(files, self._objects, tree)
        for problem in scratch.problems:
            collector.report("ignored-file", problem.file, problem.message, problem.place)

    def added_to(self, drawings: list[Drawn], image: ImageEntry) -> list[Drawn]:
        """Return the boxes with their masks, and then the objects that only the masks have, such as CVAT's polygons."""
        files = self._by_image.get(image.path, [])
        found = self._objects_in(files, image)
        if not found:
            return drawings
        ious = _box_ious(found, drawings)  # (masks, boxes)
        box_of_mask = _match(ious)

        drawings = list(drawings)
        boxes_given_a_mask = []
        for mask, box in box_of_mask.items():
            drawn = drawings[box]
            if not drawn.shape.segmentation:
                rle = crop_to_rle(found[mask].crop, image.height, image.width)
                drawings[box] = replace(drawn, shape=replace(drawn.shape, segmentation=rle))
                boxes_given_a_mask.append(box)
        if not self._has_names:
            return drawings

        # A region of a class that touches a box may be a part of that box's object. A numbered instance can be so
        # only if the box has not got its mask from another instance.
        may_own_more = np.ones(len(drawings), np.bool_)
        if self._objects.has_instances(files):
            may_own_more[boxes_given_a_mask] = False
        for mask, (name, crop) in enumerate(found):
            if mask not in box_of_mask and not ious[mask, may_own_more].any():
                shape = Shape(crop.box, crop_to_rle(crop, image.height, image.width))
                drawings.append(Drawn(place=1, class_id=self._collector.class_id(name), shape=shape))
        return drawings

    def _objects_in(self, files: list[MaskFile], image: ImageEntry) -> list[Found]:
        if not files:
            return []
        try:
            found, (width, height) = self._objects.of_image(files)
            if (width, height) != (image.width, image.height):
                raise LabelError(f"the mask is {width}x{height}, which is not its image's size.")
        except LabelError as error:
            self._collector.report("ignored-file", files[0].path, str(error))
            return []
        return [each for each in found if each.name != VOID]


def _box_ious(found: list[Found], drawings: list[Drawn]) -> NDArray[np.float64]:
    if not drawings:
        return np.zeros((len(found), 0))
    mask_boxes = _as_xywh([each.crop.box for each in found])
    boxes = _as_xywh([drawn.shape.box for drawn in drawings])
    return coco_mask.iou(mask_boxes, boxes, [0] * len(drawings))


def _match(ious: NDArray[np.float64]) -> dict[int, int]:
    """Pair masks with boxes, the best fit first, and return the box of each mask that has one."""
    pairs = np.argwhere(ious >= LEAST_IOU).tolist()
    box_of_mask: dict[int, int] = {}
    taken_boxes = set()
    for mask, box in sorted(pairs, key=lambda pair: -ious[pair[0], pair[1]]):
        if mask not in box_of_mask and box not in taken_boxes:
            box_of_mask[mask] = box
            taken_boxes.add(box)
    return box_of_mask


def _as_xywh(boxes: list[Sequence[float]]) -> NDArray[np.float64]:
    xyxy = np.array(boxes, np.float64)
    return np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]])
