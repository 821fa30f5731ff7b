import json

import numpy as np
import pytest
from label_files import SCENES, TRIANGLE, coco_content, kinds, scenes_of, write, write_coco, write_image
from pycocotools import mask as coco_mask

from memdet import load_dataset
from memdet.data.checks.labels import check_dataset
from memdet.errors import DataError


def load_with(root, *, format="auto", **fields):
    """Load one image with one object, whose annotation has these fields."""
    content = coco_content(SCENES[:1])
    content["annotations"] = [content["annotations"][0] | fields]
    dataset = load_dataset(write(root / "labels.json", content), format=format)
    return dataset.splits["train"][0]["annotations"][0], kinds(dataset.problems)


@pytest.mark.parametrize(
    ("labels", "stated", "image"),
    [
        ("annotations/instances_{split}2017.json", "{name}", "{split}2017/{name}"),
        ("{split}/_annotations.coco.json", "{name}", "{split}/{name}"),
        ("{split}/_annotations.coco.json", "{name}", "{split}/images/{name}"),
        ("{split}.json", "images/{name}", "images/{name}"),
        ("{split}.json", "{name}", "images/train/{name}"),
        ("{split}/result.json", "../../label-studio/data/media/upload/1/{name}", "{split}/images/{name}"),
        ("{split}/result.json", "images\\{name}", "{split}/images/{name}"),
        ("{split}/result.json", "/data/local-files/?d=my%20set%5C{name}", "{split}/my set/{name}"),
        ("anns/coco_{split}.json", "D:\\Users\\Zoë\\photos\\{name}", "photos/{name}"),
    ],
)
def test_images_are_found_in_each_tools_layout(tmp_path, labels, stated, image):
    for split in ("train", "val"):
        scenes = [scene for scene in SCENES if scene.split == split]
        content = coco_content(scenes)
        for entry in content["images"]:
            write_image(tmp_path / image.format(split=split, name=entry["file_name"]), entry["width"], entry["height"])
            entry["file_name"] = stated.format(name=entry["file_name"])
        write(tmp_path / labels.format(split=split), content)
    dataset = load_dataset(tmp_path)
    assert scenes_of(dataset) == SCENES
    assert check_dataset(dataset) == []


def test_cocos_other_tasks_are_passed_over(tmp_path):
    write_coco(tmp_path)
    for name in ("captions_train.json", "person_keypoints_val.json", "image_info_test-dev.json"):
        write(tmp_path / "annotations" / name, {"images": [{"id": 9, "file_name": "z.jpg"}], "annotations": [{}]})
    assert scenes_of(load_dataset(tmp_path)) == SCENES


def test_namesakes_in_sibling_folders_are_told_apart(tmp_path):
    content = coco_content([SCENES[0], SCENES[0], SCENES[0]])
    for entry, folder in zip(content["images"], "xyz", strict=True):
        entry["file_name"] = f"{folder}/a.png"
        write_image(tmp_path / "images" / folder / ("other.png" if folder == "z" else "a.png"))
    dataset = load_dataset(write(tmp_path / "labels.json", content))
    assert dataset.splits["train"].file_names[:2] == [str(tmp_path / "images" / folder / "a.png") for folder in "xy"]
    assert kinds(check_dataset(dataset)) == ["missing-image"]


def test_a_name_that_fits_two_images_equally_stops_training(tmp_path):
    for folder in "xy":
        write_image(tmp_path / folder / "a.png")
    assert kinds(load_dataset(write(tmp_path / "labels.json", coco_content(SCENES[:1]))).problems) == [
        "ambiguous-image"
    ]


@pytest.mark.parametrize(("train_ids", "val_ids"), [((0, 1), (0, 1)), ((1, 23), (90, 2)), (("1", "2"), (2.0, 1.0))])
def test_categories_are_joined_by_name(tmp_path, train_ids, val_ids):
    for split, ids in (("train", train_ids), ("val", val_ids)):
        content = coco_content([scene for scene in SCENES if scene.split == split])
        for entry in content["annotations"]:
            entry["category_id"] = ids[entry["category_id"] - 1]
        used = {entry["category_id"] for entry in content["annotations"]}
        content["categories"] = [{"id": i, "name": n} for i, n in zip(ids, ("cat", "dog"), strict=True) if i in used]
        write(tmp_path / f"{split}.json", content)
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, scenes_of(dataset)) == (["cat", "dog"], SCENES)


@pytest.mark.parametrize(("used", "classes"), [(1, ["cat", "dog"]), (0, ["pets", "cat", "dog"])])
def test_roboflows_parent_category_is_dropped_only_if_unused(tmp_path, used, classes):
    content = coco_content()
    content["categories"] = [{"id": 0, "name": "pets"}] + [c | {"supercategory": "pets"} for c in content["categories"]]
    content["annotations"][0]["category_id"] = used
    assert load_dataset(write(tmp_path / "labels.json", content)).classes == classes


def test_numbers_as_strings_and_odd_annotation_ids_give_the_clean_records(tmp_path):
    clean = load_dataset(write(tmp_path / "labels.json", coco_content())).splits
    content = json.loads(json.dumps(coco_content()), parse_int=str)
    for entry in content["annotations"]:
        entry |= {"id": 0, "iscrowd": "0", "area": None}
    assert load_dataset(write(tmp_path / "labels.json", content)).splits == clean
    assert clean["train"][0]["annotations"][0] == {
        "bbox": [4, 6, 20, 18],
        "bbox_mode": 0,
        "category_id": 0,
        "iscrowd": 0,
        "area": 192,
    }


def test_image_ids_that_clash_between_files_are_renumbered(tmp_path):
    write(tmp_path / "first.json", coco_content(SCENES[:2]))
    write(tmp_path / "second.json", coco_content(SCENES[2:]))
    assert [record["image_id"] for record in load_dataset(tmp_path).splits["train"]] == [1, 2, 3]


def test_a_file_of_all_labels_beside_its_splits_is_not_read_twice(tmp_path):
    write(write_coco(tmp_path) / "all.json", coco_content())
    assert scenes_of(load_dataset(tmp_path)) == SCENES


def test_a_second_copy_of_the_labels_is_refused(tmp_path):
    write(write_coco(tmp_path) / "annotations" / "instances_val - Copy.json", coco_content(SCENES[2:]))
    with pytest.raises(DataError, match="also has labels in"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(("kept", "message"), [(0, "empty"), (5, "cut short"), (200, "cut short")])
def test_a_damaged_split_is_never_passed_over(tmp_path, kept, message):
    path = write_coco(tmp_path) / "annotations" / "instances_val.json"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=rf"instances_val\.json.*{message}"):
        load_dataset(tmp_path)


def test_both_kinds_of_rle_give_pycocotools_string_and_area(tmp_path):
    bitmap = np.zeros((30, 40), np.uint8, order="F")
    bitmap[6:18, 4:6] = 1
    expected = {"size": [30, 40], "counts": coco_mask.encode(bitmap)["counts"].decode()}
    for segmentation in (expected, {"size": [30, 40], "counts": [126, 12, 18, 12, 1032]}):
        annotation, problems = load_with(tmp_path, segmentation=segmentation, bbox=None)
        assert (annotation["segmentation"], annotation["area"], annotation["bbox"]) == (expected, 24, [4, 6, 6, 18])
        assert problems == ["box-from-mask"]


@pytest.mark.parametrize(
    "segmentation", [TRIANGLE, [list(map(str, TRIANGLE))], [[[4, 6], [20, 8], [10, 18]]], [[4, 6], [20, 8], [10, 18]]]
)
def test_polygons_in_other_spellings_are_read(tmp_path, segmentation):
    assert load_with(tmp_path, segmentation=segmentation)[0]["segmentation"] == [TRIANGLE]


@pytest.mark.parametrize(
    "segmentation",
    [
        [[]],
        [[4, 6, 20, 8]],
        [[*TRIANGLE, 5]],
        [[4, 6, 4, 8, 4, 9]],
        [[4, 6, 1e12, 8, 10, 18]],
        [[4, 6, float("nan"), 8, 10, 18]],
        [[4, 6, None, 8, 10, 18]],
        "polygon",
        {"size": [30, 40], "counts": [1, 2]},
        {"size": [40, 30], "counts": [1, 1199]},
        {"size": [30, 40], "counts": "n3<b0"},
        {"size": [30, 40], "counts": "é~"},
        {"counts": "n3"},
    ],
)
def test_a_bad_mask_is_counted_and_never_costs_its_box(tmp_path, segmentation):
    annotation, problems = load_with(tmp_path, segmentation=segmentation)
    assert (annotation["bbox"], "segmentation" in annotation, problems) == ([4, 6, 20, 18], False, ["bad-mask"])


def test_a_bad_polygon_does_not_cost_the_objects_other_polygons(tmp_path):
    annotation, problems = load_with(tmp_path, segmentation=[[1, 2], TRIANGLE])
    assert (annotation["segmentation"], problems) == ([TRIANGLE], ["bad-mask"])


@pytest.mark.parametrize(("stated", "area"), [(None, 90), (192, 90), (87.5, 87.5)])
def test_the_area_is_the_masks_even_where_the_file_gives_the_boxs(tmp_path, stated, area):
    assert load_with(tmp_path, segmentation=[TRIANGLE], area=stated)[0]["area"] == area


@pytest.mark.parametrize(
    ("bbox", "box", "kind"),
    [
        ([20, 18, -16, -12], [4, 6, 20, 18], "reversed-box"),
        ([-2, 6, 50, 12], [0, 6, 40, 18], "clipped-box"),
        ([45, 6, 5, 12], [40, 6, 40, 18], "empty-box"),
    ],
)
def test_boxes_with_one_sensible_repair_get_it(tmp_path, bbox, box, kind):
    annotation, problems = load_with(tmp_path, bbox=bbox)
    assert (annotation["bbox"], problems) == (box, [kind])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image_id": 7}, r"annotations\[0\]: image_id is 7, but `images` has no such id"),
        ({"category_id": 0}, "category_id is 0"),
        ({"bbox": None}, "no box and no usable mask"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
        ({"bbox": [1, 2, 3, 4, 30]}, "oriented box"),
        ({"rotation": 30.0}, "oriented box"),
        ({"keypoints": [5, 7, 2]}, "keypoints.*format=coco"),
        ({"bbox": [0.1, 0.2, 0.4, 0.4]}, "fractions"),
    ],
)
def test_what_has_no_sensible_repair_is_refused(tmp_path, fields, message):
    with pytest.raises(DataError, match=message):
        load_with(tmp_path, **fields)


def test_naming_the_format_reads_the_boxes_of_keypoint_labels_and_says_so(tmp_path):
    annotation, problems = load_with(tmp_path, format="coco", keypoints=[5, 7, 2])
    assert (annotation["bbox"], problems) == ([4, 6, 20, 18], ["read-as-plain"])


def test_corners_in_place_of_sizes_are_noticed(tmp_path):
    content = coco_content(SCENES[:1])
    content["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": [x, 5, x + 8, 20]} for x in range(0, 30, 2)]
    with pytest.raises(DataError, match="would fit as x0, y0, x1, y1"):
        load_dataset(write(tmp_path / "labels.json", content))


def test_two_images_with_one_id_are_refused(tmp_path):
    content = coco_content()
    content["images"].append(content["images"][0] | {"file_name": "z.png"})
    with pytest.raises(DataError, match="both have id 1"):
        load_dataset(write(tmp_path / "labels.json", content))


def test_sizes_and_counts_beyond_the_limits_are_refused(tmp_path):
    content = coco_content()
    content["images"][1] |= {"width": 100_000, "height": 100_000}
    content["annotations"] = content["annotations"][:1] * 50_001
    with pytest.raises(DataError, match=r"(?s)over 250,000,000 pixels.*50,001 objects"):
        load_dataset(write(tmp_path / "labels.json", json.dumps(content)))


def test_each_image_keeps_the_ids_of_its_own_file(tmp_path):
    for name, scene, image_id, ids in (("one", SCENES[0], "a-7", (17, 90)), ("two", SCENES[1], 3, ("5", "2"))):
        content = coco_content([scene])
        content["images"][0]["id"] = image_id
        for entry in content["annotations"]:
            entry |= {"image_id": image_id, "category_id": ids[entry["category_id"] - 1]}
        content["categories"] = [{"id": ids[0], "name": "cat"}, {"id": ids[1], "name": " dog"}]
        write(tmp_path / f"{name}.json", content)
    records = load_dataset(tmp_path).splits["train"]
    assert records[::-1].source_ids == [(3, {"cat": "5", "dog": "2"}, 1), ("a-7", {"cat": 17, "dog": 90}, 1)]


@pytest.mark.parametrize("mark", [{"ignore": 1}, {"ignore": True}, {"ignore": "1"}, {"attributes": {"ignore": True}}])
@pytest.mark.parametrize("crowd", ["auto", "objects"])
def test_a_region_marked_ignore_is_never_trained_on(tmp_path, mark, crowd):
    content = coco_content(SCENES[:1])
    content["annotations"] = [content["annotations"][0] | {"ignore": 0}, content["annotations"][1] | mark]
    records = load_dataset(write(tmp_path / "labels.json", content), crowd=crowd).splits["train"]
    assert (records.trainable.tolist(), records.crowd.tolist()) == ([True, False], [False, True])


def test_what_is_marked_deleted_is_not_there(tmp_path):
    content = coco_content()
    content["categories"].append({"id": 3, "name": "typo", "deleted": True})
    content["annotations"] += [content["annotations"][0] | mark for mark in ({"deleted": True}, {"category_id": 3})]
    content["images"][2]["deleted"] = True
    dataset = load_dataset(write(tmp_path / "labels.json", content))
    assert (dataset.classes, scenes_of(dataset)) == (["cat", "dog"], SCENES[:2])


def test_a_polygon_too_long_to_fill_is_refused_but_a_detailed_one_is_not(tmp_path):
    turns = np.linspace(0, 2 * np.pi, 100_000, endpoint=False)
    circle = np.column_stack([12 + 6 * np.cos(turns), 12 + 6 * np.sin(turns)]).ravel().tolist()
    assert load_with(tmp_path, segmentation=[circle])[0]["area"] == pytest.approx(36 * np.pi)
    zigzag = [value for at in range(2_000) for value in (at / 50, at % 2 * 30)]
    with pytest.raises(DataError, match=r"annotations\[0\]: .* 60,010 pixels long, and the limit .* is 40,000"):
        load_with(tmp_path, segmentation=[zigzag])
