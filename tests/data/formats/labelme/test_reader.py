import base64
import io
import math
from pathlib import Path

import numpy as np
import pytest
from label_files import SCENES, Scene, kinds, labelme_content, scenes_of, write, write_image
from PIL import Image
from pycocotools import mask as coco_mask

from memdet import load_dataset
from memdet.data.checks.labels import check_dataset
from memdet.errors import DataError


def load_shapes(root, *shapes):
    content = labelme_content(SCENES[0]) | {"shapes": [{"label": "cat", **shape} for shape in shapes]}
    return load_dataset(write(root / "a.json", content)).splits["train"][0]["annotations"]


def test_a_rectangle_may_be_drawn_from_any_corner_or_have_all_four(tmp_path):
    shapes = [[[20, 6], [4, 18]], [[4, 6], [20, 6], [20, 18], [4, 18]]]
    annotations = load_shapes(tmp_path, *({"shape_type": " Rectangle", "points": points} for points in shapes))
    assert [entry["bbox"] for entry in annotations] == [[4, 6, 20, 18]] * 2


def test_a_circle_has_its_box_and_area(tmp_path):
    [circle] = load_shapes(tmp_path, {"shape_type": "circle", "points": [[20, 15], [26, 23]]})
    assert (circle["bbox"], circle["area"]) == ([10, 5, 30, 25], pytest.approx(100 * math.pi, rel=0.01))


def test_polygons_of_one_group_are_one_object(tmp_path):
    parts = [([[x, 1], [x + 4, 1], [x, 5]], group) for x, group in ((0, 0), (10, None), (20, 0))]
    annotations = load_shapes(tmp_path, *({"points": points, "group_id": group} for points, group in parts))
    assert [(entry["bbox"], entry["area"]) for entry in annotations] == [([0, 1, 24, 5], 16), ([10, 1, 14, 5], 8)]


def test_a_painted_mask_lands_at_its_box(tmp_path):
    painted, file, expected = np.tri(4, 6, dtype=np.uint8), io.BytesIO(), np.zeros((30, 40), np.uint8, order="F")
    Image.fromarray(painted).save(file, "PNG")
    expected[7:11, 3:9] = painted
    shape = {"shape_type": "mask", "points": [[3, 7], [8, 10]], "mask": base64.b64encode(file.getvalue()).decode()}
    [annotation] = load_shapes(tmp_path, shape)
    assert annotation["segmentation"]["counts"] == coco_mask.encode(expected)["counts"].decode()


@pytest.mark.parametrize(("kind", "message"), [("point", "a keypoint"), ("line", "a line")])
def test_other_shapes_are_refused(tmp_path, kind, message):
    with pytest.raises(DataError, match=rf"a\.json, shapes\[0\]: this is {message}"):
        load_shapes(tmp_path, {"shape_type": kind, "points": [[1, 2]]})


def test_an_embedded_image_is_used_without_writing_beside_the_labels(tmp_path):
    data = write_image(tmp_path / "elsewhere" / "z.png").read_bytes()
    labels = write(
        tmp_path / "set" / "a.json", labelme_content(SCENES[0]) | {"imageData": base64.b64encode(data).decode()}
    )
    dataset = load_dataset(labels.parent)
    assert scenes_of(dataset) == SCENES[:1]
    assert Path(dataset.splits["train"].file_name(0)).read_bytes() == data
    assert list(labels.parent.iterdir()) == [labels]


def load_labels(root, *images, **options):
    for number, labels in enumerate(images):
        scene = Scene(str(number), objects=[(label, [at, 6, 20, 18], None) for at, label in enumerate(labels)])
        write(root / f"{number}.json", labelme_content(scene))
    return load_dataset(root, **options)


@pytest.mark.parametrize("mark", ["__ignore__", "_background_"])
def test_an_ignored_region_is_a_crowd_and_no_class(tmp_path, mark):
    dataset = load_labels(tmp_path, [mark, "dog"], ["cat"], crowd="objects")
    records = dataset.splits["train"]
    assert dataset.classes == ["cat", "dog"]
    assert (records.class_ids.tolist(), records.crowd.tolist()) == ([1, 1, 0], [True, False, False])


def test_many_ignored_regions_do_not_stop_training(tmp_path):
    write_image(tmp_path / "0.png")
    dataset = load_labels(tmp_path, ["cat", "__ignore__", "__ignore__"])
    assert kinds(check_dataset(dataset)) == ["crowd"]


def test_merging_numbered_labels_as_offered_gives_one_class(tmp_path):
    dataset = load_labels(tmp_path, ["cat-1", "cat-2"], classes={"cat-1": "cat", "cat-2": "cat"})
    assert (dataset.classes, dataset.problems, len(dataset.splits["train"].boxes)) == (["cat"], [], 2)


@pytest.mark.parametrize(
    ("images", "offer"),
    [
        ([["cat-1", "cat-2", "cat-3"]], "{cat-1: cat, cat-2: cat, cat-3: cat}"),
        ([["cat1", "cat2", "dog"], ["cat1"]], "{cat1: cat, cat2: cat}"),
        ([["cat_0", "cat_1"], ["cat_0"]], "{cat_0: cat, cat_1: cat}"),
        ([["cat", "cat 2"], ["cat"]], "{cat 2: cat}"),
        ([["grade-1"], ["grade-2"], ["grade-3", "grade-3"]], None),
        ([["type1", "type1", "type2", "type2"]], None),
        ([["M6", "M8", "co2", "1", "2"]], None),
    ],
)
def test_labels_that_count_their_objects_get_an_offer_to_merge(tmp_path, images, offer):
    problems = load_labels(tmp_path, *images).problems
    assert [offer in problem.message for problem in problems] == ([True] if offer else [])


def test_as_listed_keeps_the_ignore_label_as_a_class(tmp_path):
    scene = Scene("a", objects=[("cat", [1, 2, 3, 4], None), ("__ignore__", [5, 6, 7, 8], None)])
    path = write(tmp_path / "a.json", labelme_content(scene))
    assert load_dataset(path, class_list="as-listed").classes == ["__ignore__", "cat"]
