"""Holes, groups and outlines that miss their boxes, in each format that can have them."""

import numpy as np
import pytest
from label_files import WRITERS, Scene, coco_content, kinds, labelme_content, write
from pycocotools import mask as coco_mask
from tool_exports import EXPORTS

from memdet import load_dataset

BOX, HOLE, ISLAND = [4, 6, 30, 26], [10, 10, 24, 22], [14, 14, 18, 18]
WITH_POLYGONS = {name: (WRITERS | EXPORTS)[name] for name in (*WRITERS, "cvat", "labelstudio")}


def outline(box):
    x0, y0, x1, y1 = box
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def drawn(*boxes):
    """Fill the first box, clear the second, fill the third."""
    pixels = np.zeros((30, 40), np.uint8)
    for turn, (x0, y0, x1, y1) in enumerate(boxes):
        pixels[y0:y1, x0:x1] = turn % 2 == 0
    return pixels.tolist()


def objects(dataset):
    return dataset.splits["train"][0]["annotations"]


def pixels_of(entry):
    mask = entry["segmentation"]
    return coco_mask.decode(mask if "counts" in mask else coco_mask.merge(coco_mask.frPyObjects(mask, 30, 40))).tolist()


def load_polygons(root, *shapes, format="labelme", **options):
    scene = Scene("a", objects=[(name, box, outline(box)) for name, box in shapes])
    return load_dataset(WITH_POLYGONS[format](root, [scene], sorted({name for name, _ in shapes})), **options)


@pytest.mark.parametrize("format", WITH_POLYGONS)
@pytest.mark.parametrize("mark", ["_background_", "background"])
def test_background_drawn_over_an_object_cuts_a_hole(tmp_path, format, mark):
    dataset = load_polygons(tmp_path, ("cat", BOX), (mark, HOLE), ("dog", ISLAND), format=format)
    assert dataset.classes == ["cat", "dog"]
    assert [pixels_of(entry) for entry in objects(dataset)] == [drawn(BOX, HOLE), drawn(ISLAND)]
    assert objects(dataset)[0]["area"] == 26 * 20 - 14 * 12


def test_background_over_an_edge_trims_the_box_and_a_backdrop_erases_nothing(tmp_path):
    shapes = ("cat", BOX), ("_background_", [20, 0, 40, 30]), ("_background_", [0, 0, 40, 30])
    [entry] = objects(load_polygons(tmp_path, *shapes))
    assert (entry["bbox"], pixels_of(entry)) == ([4, 6, 20, 26], drawn([4, 6, 20, 26]))


def test_a_class_called_background_that_lies_beside_the_others_stays(tmp_path):
    assert load_polygons(tmp_path, ("cat", HOLE), ("background", [0, 0, 12, 30])).classes == ["background", "cat"]


def load_group(root, format, *shapes):
    """Each shape is a box, or a polygon of four corners."""
    if format == "labelme":
        content = labelme_content(
            Scene("a", objects=[("cat", box, outline(box) * is_polygon) for box, is_polygon in shapes])
        )
        content["shapes"] = [shape | {"group_id": 1} for shape in content["shapes"]]
        return load_dataset(write(root / "a.json", content))
    polygon = '<polygon label="cat" group_id="1" points="{},{};{},{};{},{};{},{}"/>'
    rectangle = '<box label="cat" group_id="1" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    text = "".join(
        polygon.format(*outline(box)) if is_polygon else rectangle.format(*box) for box, is_polygon in shapes
    )
    return load_cvat(root, text)


def load_cvat(root, shapes):
    text = f'<annotations><image name="a.png" width="40" height="30">{shapes}</image></annotations>'
    return load_dataset(write(root / "annotations.xml", text))


@pytest.mark.parametrize("format", ["labelme", "cvat"])
@pytest.mark.parametrize(
    ("shapes", "box", "mask"),
    [
        ([(BOX, True), (HOLE, True)], BOX, [BOX, HOLE]),
        ([(ISLAND, True), (HOLE, True), (BOX, True)], BOX, [BOX, HOLE, ISLAND]),
        ([(BOX, True), (HOLE, False)], BOX, [BOX, HOLE]),
        ([(BOX, True), (BOX, True)], BOX, [BOX]),
        ([(BOX, False), (HOLE, True)], BOX, [HOLE]),
    ],
    ids=["hole", "island", "box as a hole", "drawn twice", "box and outline"],
)
def test_the_shapes_of_a_group_are_one_object(tmp_path, format, shapes, box, mask):
    [entry] = objects(load_group(tmp_path, format, *shapes))
    assert (entry["bbox"], pixels_of(entry)) == (box, drawn(*mask))


@pytest.mark.parametrize("format", ["labelme", "cvat"])
def test_grouped_boxes_without_an_outline_stay_apart(tmp_path, format):
    assert len(objects(load_group(tmp_path, format, (BOX, False), (HOLE, False)))) == 2


def test_a_painted_mask_joins_its_group(tmp_path):
    shapes = '<mask label="cat" group_id="2" rle="0, 8" left="14" top="14" width="4" height="2"/>'
    shapes += '<polygon label="cat" group_id="2" points="14,16;18,16;18,18;14,18"/>'
    [entry] = objects(load_cvat(tmp_path, shapes))
    assert (entry["bbox"], pixels_of(entry)) == (ISLAND, drawn(ISLAND))


@pytest.mark.parametrize(("area", "mask"), [(None, [BOX, HOLE]), (26 * 20 - 14 * 12, [BOX, HOLE]), (515, [BOX])])
def test_cocos_inner_polygon_is_a_hole_unless_the_area_counts_it(tmp_path, area, mask):
    content = coco_content([Scene("a", objects=[("cat", BOX, None)])])
    content["annotations"][0] |= {"segmentation": [outline(BOX), outline(HOLE)], "area": area}
    assert pixels_of(objects(load_dataset(write(tmp_path / "a.json", content)))[0]) == drawn(*mask)


def load_pairs(root, format, pairs):
    scene = Scene("a", objects=[("cat", box, polygon) for box, polygon in pairs])
    return load_dataset(WRITERS[format](root, [scene]))


def scaled(values, scales):
    return (np.reshape(values, (-1, 2)) * scales).ravel().tolist()


@pytest.mark.parametrize("format", ["coco", "voc"])
@pytest.mark.parametrize("scales", [(2, 2), (0.5, 0.5), (1.5, 0.75), (20, 20), (1 / 40, 1 / 30)])
def test_outlines_that_were_not_resized_are_scaled_into_their_boxes(tmp_path, format, scales):
    boxes = [BOX, HOLE, [0, 0, 20, 20]]
    dataset = load_pairs(tmp_path, format, [(box, scaled(outline(box), scales)) for box in boxes])
    assert [entry["bbox"] for entry in objects(dataset)] == boxes
    assert [pixels_of(entry) for entry in objects(dataset)] == [drawn(box) for box in boxes]
    assert objects(dataset)[0]["area"] == pytest.approx(26 * 20)
    assert kinds(dataset.problems) == ["rescaled-shape"] * 3


def test_boxes_that_were_not_resized_are_taken_from_their_outlines(tmp_path):
    dataset = load_pairs(tmp_path, "coco", [(scaled(box, 2), outline(box)) for box in (BOX, ISLAND)])
    assert [entry["bbox"] for entry in objects(dataset)] == [BOX, ISLAND]


def test_an_outline_elsewhere_is_dropped_and_one_that_fits_loosely_is_kept(tmp_path):
    pairs = [(ISLAND, [0, 0, 9, 9]), (BOX, HOLE), ([0, 6, 30, 26], [0, 6, 15, 26]), ([30, 6, 40, 26], [30, 6, 70, 26])]
    dataset = load_pairs(tmp_path, "coco", [(box, outline(bounds)) for box, bounds in pairs])
    assert [entry.get("segmentation") for entry in objects(dataset)] == [None, *([outline(at)] for _, at in pairs[1:])]
    assert kinds(dataset.problems) == ["bad-mask"]
