"""Pascal VOC's `SegmentationObject`, whose instances give masks to the boxes in the XML files."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pycocotools import mask as coco_mask

from memdet.data.annotations.masks import crop_box, crop_to_rle
from memdet.data.formats.masks import reader as masks
from memdet.data.formats.masks.legend import VOID
from memdet.data.formats.masks.objects import MaskObjects
from memdet.data.formats.shared.collector import Collector, ImageEntry
from memdet.data.formats.shared.groups import Drawn
from memdet.data.formats.shared.tree import Tree
from memdet.data.problems import LabelError

LEAST_IOU = 0.5  # of a box, and the bounds of its mask


class VocMasks:
    def __init__(self, tree: Tree, collector: Collector) -> None:
        self.collector = collector
        files = [] if collector.options.literal_labels or not tree.mask_folders else tree.masks
        # The boxes can be trained on without the masks, so nothing about these is an error.
        scratch = Collector(options=replace(collector.options, class_list="auto"))
        maps = masks.label_maps(files, [], tree, scratch) if files and not tree.chosen else defaultdict(lambda: None)
        self.has_names = any(maps.values())
        self.objects = MaskObjects(files, maps, scratch)
        self.by_image = masks.by_image(files, self.objects, tree)
        for problem in scratch.problems:
            collector.report("ignored-file", problem.file, problem.message, problem.place)

    def added_to(self, shapes: list[Drawn], image: ImageEntry) -> list[Drawn]:
        """Return the shapes with their masks, and the objects that only the masks have, as CVAT's polygons are."""
        if not (files := self.by_image.get(image.path)):
            return shapes
        try:
            found, size = self.objects.of_image(files)
            if size != (image.width, image.height):
                raise LabelError("the mask is {}x{}, which is not its image's size.".format(*size))
        except LabelError as error:
            self.collector.report("ignored-file", files[0].path, str(error))
            return shapes
        found = [(name, crop) for name, crop in found if name != VOID]
        if not found:
            return shapes
        overlaps = np.zeros((len(found), len(shapes)))
        if shapes:
            mask_boxes = _corner_and_size([crop_box(crop) for _, crop in found])
            boxes = _corner_and_size([shape.box for shape in shapes])
            overlaps = coco_mask.iou(mask_boxes, boxes, [0] * len(shapes))  # (masks, boxes)
        shapes, unmatched = list(shapes), set(range(len(found)))
        is_free = np.ones(len(shapes), np.bool_)
        for mask, box in sorted(np.argwhere(overlaps >= LEAST_IOU).tolist(), key=lambda pair: -overlaps[tuple(pair)]):
            if mask in unmatched and is_free[box]:
                unmatched.remove(mask)
                is_free[box] = False
                if not shapes[box].segmentation:
                    shapes[box] = replace(shapes[box], segmentation=crop_to_rle(found[mask][1], *size[::-1]))
        if self.has_names:
            # A region in a box may be a part of that object. An instance is one only if the box has no mask yet.
            rivals = is_free if self.objects.has_instances(files) else np.ones_like(is_free)
            for name, crop in (found[at] for at in sorted(unmatched) if not overlaps[at, rivals].any()):
                rle = crop_to_rle(crop, image.height, image.width)
                shapes.append(Drawn(1, self.collector.class_id(name), crop_box(crop), rle))
        return shapes


def _corner_and_size(boxes: list[Sequence[float]]) -> np.ndarray:
    corners = np.array(boxes, np.float64)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
