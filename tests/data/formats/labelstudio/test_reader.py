from dataclasses import replace

import numpy as np
import pytest
from label_files import SCENES, kinds, scenes_of, write, write_image
from pycocotools import mask as coco_mask
from tool_exports import studio_min, studio_task

from memdet import load_dataset
from memdet.data.checks.labels import check_dataset
from memdet.errors import DataError

A = SCENES[0]


def load(root, *tasks, **options):
    write(root / "export.json", list(tasks))
    return load_dataset(root, **options)


def with_values(*values):
    size = {"original_width": 40, "original_height": 30}
    results = [{**size, "from_name": f"control {at}", "value": value} for at, value in enumerate(values)]
    return studio_task(A) | {"annotations": [{"result": results}]}


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("/data/upload/3/0a1b2c3d-a.png", "upload/0a1b2c3d-a.png"),
        ("/data/upload/3/0a1b2c3d-my_photo_1.png", "photos/my photo (1).png"),
        ("/data/local-files/?d=home%5Cme%5Cphotos%5Ca%20b.png", "photos/a b.png"),
        ("https://example.com/bucket/a.png?X-Amz-Signature=a/b.c", "a.png"),
        ("s3://bucket/2024/a.png", "images/2024/a.png"),
    ],
)
def test_an_image_is_found_from_its_address(tmp_path, address, file):
    image = write_image(tmp_path / file)
    assert load(tmp_path, studio_task(A, address)).splits["train"].file_names == [str(image)]


def test_two_uploads_of_one_name_are_not_given_one_image(tmp_path):
    write_image(tmp_path / "a.png")
    dataset = load(tmp_path, studio_task(A), studio_task(A, "/data/upload/3/ffffffff-a.png"))
    assert "ambiguous-image" in kinds(check_dataset(dataset))


def test_only_submitted_annotations_count_and_of_several_the_latest(tmp_path):
    cancelled, predicted, edited = (studio_task(replace(A, name=name)) for name in "cpa")
    cancelled["annotations"][0]["was_cancelled"] = True
    predicted["predictions"], predicted["annotations"] = predicted["annotations"], []
    edited["annotations"][0]["updated_at"] = "2024-05-02"
    edited["annotations"].append({"result": [], "updated_at": "2024-05-01"})
    dataset = load(tmp_path, cancelled, predicted, edited)
    assert (scenes_of(dataset), kinds(dataset.problems)) == ([A], ["several-annotations"])
    with pytest.raises(DataError, match="no task has a submitted annotation"):
        load(tmp_path, cancelled, predicted)


def test_a_task_that_nobody_opened_is_no_background_in_json_min(tmp_path):
    unopened = {"image": "/data/upload/3/0a1b2c3d-b.png", "annotator": None, "annotation_id": None}
    assert scenes_of(load(tmp_path, studio_min(studio_task(A)), unopened)) == [A]


def test_a_file_for_each_annotation_is_read(tmp_path):
    task = studio_task(A)
    write(tmp_path / "17.json", task["annotations"][0] | {"task": {"data": task["data"]}})
    write(tmp_path / "18.json", studio_task(SCENES[1]))
    assert scenes_of(load_dataset(tmp_path)) == SCENES[:2]


def test_a_region_that_several_controls_describe_is_one_object(tmp_path):
    box = {"x": 10, "y": 20, "width": 40, "height": 40}
    task = with_values(box, box | {"labels": ["cat"]}, box | {"text": ["Tom"]}, {"choices": ["indoors"]})
    assert scenes_of(load(tmp_path, task))[0].objects == A.objects[:1]
    with pytest.raises(DataError, match="must have exactly one"):
        load(tmp_path, with_values(box))


def test_a_rectangle_turns_about_its_top_left_corner_in_pixels(tmp_path):
    value = {"x": 50, "y": 20, "width": 25, "height": 20, "rectanglelabels": ["cat"]}  # 10x6 at 20, 6
    assert scenes_of(load(tmp_path, with_values(value | {"rotation": 90})))[0].objects == [
        ("cat", [14, 6, 20, 16], None)
    ]


def test_keypoints_are_refused_until_the_format_is_named(tmp_path):
    ellipse = {"x": 50, "y": 50, "radiusX": 25, "radiusY": 10, "ellipselabels": ["cat"]}
    task = with_values(ellipse, {"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["nose"]})
    with pytest.raises(DataError, match="keypoints"):
        load(tmp_path, task)
    assert [entry[:2] for entry in scenes_of(load(tmp_path, task, format="labelstudio"))[0].objects] == [
        ("cat", [10, 12, 30, 18])
    ]


def test_a_brush_mask_is_its_alpha_channel(tmp_path):
    def repeated(count, value):
        return f"111{count - 1:016b}{value:08b}"

    header = f"{4 * 40 * 30:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    one_pixel = f"000{3:03b}" + "".join(f"{value:08b}" for value in (9, 0, 0, 255))
    bits = header + repeated(4 * 85, 0) + repeated(4 * 3, 255) + repeated(4 * 37, 0) + one_pixel + repeated(4 * 1074, 0)
    encoded = [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]
    [entry] = load(tmp_path, with_values({"rle": encoded, "brushlabels": ["cat"]})).splits["train"][0]["annotations"]
    assert np.argwhere(coco_mask.decode(entry["segmentation"])).tolist() == [[2, 5], [2, 6], [2, 7], [3, 5]]
    with pytest.raises(DataError, match="damaged"):
        load(tmp_path, with_values({"rle": encoded[:-4], "brushlabels": ["cat"]}))
