"""Oriented boxes in every format. Each file is written here by its tool's convention, from a centre, size and angle."""

import json
import math

import numpy as np
import pytest
from label_files import kinds, write, write_image
from PIL import Image

from memdet import load_dataset, register_dataset
from memdet.data.prepare import prepare_data
from memdet.errors import DataError
from memdet.runs.migrate import upgrade_config

WIDTH, HEIGHT = 200, 100
# The centre, the size, and degrees clockwise.
BOXES = [(60, 50, 50, 20, 30), (140, 40, 20, 40, 135), (100, 60, 30, 10, 0), (30, 30, 24, 12, 290), (90, 30, 8, 30, 45)]
# The first of them, worked by hand: its right end is the lower one.
FIRST = [[43.349, 28.840], [86.651, 53.840], [76.651, 71.160], [33.349, 46.160]]


def points(x, y, w, h, degrees):
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    corners = [complex(x, y) + turn * complex(dx * w, dy * h) / 2 for dx, dy in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return [[corner.real, corner.imag] for corner in corners]


def dota(boxes, name="car", difficult=0):
    rows = [" ".join(f"{value:.3f}" for value in np.ravel(points(*box))) + f" {name} {difficult}" for box in boxes]
    return {"labelTxt/a.txt": "imagesource:GoogleEarth\r\ngsd:0.27\r\n" + "\r\n".join(rows)}


def yolo_rows(polygons):
    rows = [" ".join(f"{value:.6f}" for value in np.ravel(np.divide(each, (WIDTH, HEIGHT)))) for each in polygons]
    return {"labels/a.txt": "".join(f"0 {row}\n" for row in rows), "classes.txt": "car"}


def yolo(boxes):
    return yolo_rows([points(*box)[::-1] for box in boxes])


def voc_file(objects):
    return {"a.xml": f"<annotation><size><width>200</width><height>100</height></size>{''.join(objects)}</annotation>"}


def rolabelimg(boxes, names=None):
    return voc_file(
        f"<object><type>robndbox</type><name>{name}</name><robndbox><cx>{x}</cx><cy>{y}</cy><w>{w}</w><h>{h}</h>"
        f"<angle>{math.radians(degrees) % math.pi:.6f}</angle></robndbox></object>"
        for name, (x, y, w, h, degrees) in zip(names or ["car"] * len(boxes), boxes, strict=True)
    )


def cvat_voc(boxes):
    return voc_file(
        f"<object><name>car</name><bndbox><xmin>{x - w / 2}</xmin><ymin>{y - h / 2}</ymin><xmax>{x + w / 2}</xmax>"
        f"<ymax>{y + h / 2}</ymax></bndbox><attributes><attribute><name>rotation</name><value>{degrees}</value>"
        "</attribute></attributes></object>"
        for x, y, w, h, degrees in boxes
    )


def cvat(boxes):
    shapes = "".join(
        f'<box label="car" xtl="{x - w / 2}" ytl="{y - h / 2}" xbr="{x + w / 2}" ybr="{y + h / 2}" rotation="{angle}"/>'
        for x, y, w, h, angle in boxes
    )
    return {"labels.xml": f'<annotations><image name="a.jpg" width="200" height="100">{shapes}</image></annotations>'}


def coco_file(annotations):
    images = [{"id": 1, "file_name": "a.jpg", "width": WIDTH, "height": HEIGHT}]
    annotations = [{"image_id": 1, "category_id": 1, **annotation} for annotation in annotations]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "car"}]}
    return {"labels.json": json.dumps(content)}


def cvat_coco(boxes):
    return coco_file(
        {"bbox": [x - w / 2, y - h / 2, w, h], "area": w * h, "segmentation": [], "attributes": {"rotation": degrees}}
        for x, y, w, h, degrees in boxes
    )


def coco_corners(boxes):
    return coco_file({"corners": points(*box)} for box in boxes)


def label_studio(boxes, stated_size=(WIDTH, HEIGHT)):
    results = []
    for box in boxes:
        x, y = points(*box)[0]
        value = {"x": x / 2, "y": y, "width": box[2] / 2, "height": box[3], "rotation": box[4]}
        sizes = {"original_width": stated_size[0], "original_height": stated_size[1]}
        results.append({**sizes, "from_name": "label", "value": value | {"rectanglelabels": ["car"]}})
    return {"tasks.json": json.dumps([{"data": {"image": "a.jpg"}, "annotations": [{"result": results}]}])}


def labelme(boxes, kind="oriented_rectangle"):
    shapes = [
        {"label": "car", "shape_type": kind, "points": points(*box), "direction": math.radians(box[4])} for box in boxes
    ]
    return {"a.json": json.dumps({"shapes": shapes, "imagePath": "a.jpg", "imageWidth": WIDTH, "imageHeight": HEIGHT})}


def x_anylabeling(boxes):
    return labelme(boxes, "rotation")


def dataset_of(root, files, **image_options):
    write_image(root / "images/a.jpg", **{"width": WIDTH, "height": HEIGHT, **image_options})
    for name, text in files.items():
        write(root / name, text)
    return root


def annotations_of(source, **options):
    return load_dataset(source, **options).splits["train"][0]["annotations"]


def assert_are_the_boxes(annotations):
    assert np.allclose(annotations[0]["corners"], FIRST, atol=2e-3)
    assert annotations[2]["corners"] == pytest.approx(np.array([[85, 55], [115, 55], [115, 65], [85, 65]]), abs=2e-3)
    for annotation, box in zip(annotations, BOXES, strict=True):
        corners = np.array(annotation["corners"])
        assert any(np.allclose(corners, np.roll(points(*box), shift, 0), atol=2e-3) for shift in range(4))
        assert annotation["bbox"] == pytest.approx([*corners.min(0), *corners.max(0)])
        assert annotation["area"] == pytest.approx(box[2] * box[3], rel=1e-3)
        assert "segmentation" not in annotation


@pytest.mark.parametrize(
    "files", [dota, yolo, rolabelimg, cvat, cvat_voc, cvat_coco, coco_corners, label_studio, labelme, x_anylabeling]
)
def test_the_same_boxes_give_the_same_corners_in_every_format(tmp_path, files):
    dataset = load_dataset(dataset_of(tmp_path / "one", files(BOXES)))
    annotations = dataset.splits["train"][0]["annotations"]
    assert (dataset.classes, dataset.problems) == (["car"], [])
    assert_are_the_boxes(annotations)
    reference = annotations_of(dataset_of(tmp_path / "other", coco_corners(BOXES)))
    assert np.allclose([each["corners"] for each in annotations], [each["corners"] for each in reference], atol=2e-3)


@pytest.mark.parametrize(
    "fields",
    [
        lambda box: {"corners": np.array(points(*box))},
        lambda box: {"corners": [points(*box)[corner] for corner in (0, 1, 3, 2)], "bbox": [0, 0, 1, 1]},
        lambda box: {"bbox": [*box[:4], -box[4]], "bbox_mode": 4},
    ],
)
def test_a_registered_function_gives_corners_or_detectron2s_anticlockwise_boxes(fields):
    annotations = [{"category_id": 0, **fields(box)} for box in BOXES]
    record = {"file_name": "a.jpg", "width": WIDTH, "height": HEIGHT, "annotations": annotations}
    register_dataset("turned", lambda: [record], classes=["car"])
    assert_are_the_boxes(annotations_of("turned"))


def test_corners_survive_joining_and_renaming(tmp_path):
    upright = dataset_of(tmp_path / "upright", cvat([(60, 50, 50, 20, 0)]))
    turned = dataset_of(tmp_path / "turned", rolabelimg([BOXES[1], *BOXES], ["bus"] + ["car"] * 5))
    plain, oriented = load_dataset([upright, turned], classes={"bus": None, "car": "auto"}).splits["train"]
    assert "corners" not in plain["annotations"][0]
    assert_are_the_boxes(oriented["annotations"])


def test_corners_beyond_the_image_stay_and_only_their_hull_is_clipped(tmp_path):
    [annotation] = annotations_of(dataset_of(tmp_path, dota([(5, 50, 50, 20, 30)])))
    assert np.allclose(annotation["corners"], np.subtract(FIRST, (55, 0)), atol=2e-3)
    assert annotation["bbox"] == pytest.approx([0, 28.84, 31.651, 71.16], abs=2e-3)


def test_labels_on_the_stored_pixels_are_turned_with_their_photo(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise, which takes (x, y) to (height - y, x)
    data = prepare_data(dataset_of(tmp_path, rolabelimg(BOXES), exif=exif), val_fraction=0)
    corners = data.splits["train"][0]["annotations"][0]["corners"]
    assert np.allclose(corners, [[HEIGHT - y, x] for x, y in np.roll(FIRST, 1, 0)], atol=2e-3)


def test_label_studios_angle_is_that_on_the_screen_though_it_states_the_stored_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    root = dataset_of(tmp_path, label_studio(BOXES, (HEIGHT, WIDTH)), width=HEIGHT, height=WIDTH, exif=exif)
    assert_are_the_boxes(annotations_of(root))


@pytest.mark.parametrize(("upright", "is_oriented"), [(0, True), (20, True), (200, False)])
def test_one_turned_box_among_many_does_not_make_the_labels_oriented(tmp_path, upright, is_oriented):
    boxes = [BOXES[0], *((20 + number / 2, 50, 10, 10, 0) for number in range(upright))]
    data = prepare_data(dataset_of(tmp_path, cvat(boxes)), val_fraction=0)
    assert data.is_oriented == is_oriented
    assert data.splits["train"].has_corners.sum() == (upright + 1 if is_oriented else 1)
    assert any("Only 1 of 201 training boxes are turned" in note for note in data.notes) != is_oriented


TRAPEZOID = [[20, 20], [80, 30], [70, 60], [40, 90]]
CLIPPED = [[0, 30], [30, 10], [50, 50], [0, 80]]
CLICKED = [[44, 28], [86, 54], [77, 72], [33, 45]]


@pytest.mark.parametrize(
    ("polygons", "config", "options", "are_oriented"),
    [
        ([FIRST, CLICKED, CLIPPED], "", {}, True),
        ([FIRST, TRAPEZOID], "", {}, False),
        ([FIRST, [*FIRST, [30, 35]]], "", {}, False),
        ([points(*BOXES[2])], "", {}, False),
        ([TRAPEZOID], "task: obb", {}, True),
        ([TRAPEZOID], "", {"corners": "always"}, True),
        ([FIRST], "task: segment", {}, False),
        ([FIRST], "", {"corners": "never"}, False),
    ],
)
def test_yolos_four_points_are_corners_only_if_they_are_rectangles_or_are_said_to_be(
    tmp_path, polygons, config, options, are_oriented
):
    root = dataset_of(tmp_path, yolo_rows(polygons) | {"data.yaml": f"names: [car]\n{config}"})
    for annotation in annotations_of(root, **options):
        assert ("corners" in annotation, "segmentation" in annotation) == (are_oriented, not are_oriented)


def test_without_corners_a_turned_box_is_its_hull(tmp_path):
    annotation = annotations_of(dataset_of(tmp_path, cvat(BOXES)), corners="never")[0]
    assert annotation["bbox"] == pytest.approx([33.349, 28.84, 86.651, 71.16], abs=2e-3)
    assert "corners" not in annotation


def test_dont_care_is_a_region_to_ignore_unless_it_is_asked_for_as_a_class(tmp_path):
    root = dataset_of(tmp_path, rolabelimg(BOXES[:2], ["DontCare", "car"]))
    assert load_dataset(root).classes == ["car"]
    assert [each["iscrowd"] for each in annotations_of(root, crowd="objects")] == [1, 0]
    assert load_dataset(root, dont_care="class").classes == ["DontCare", "car"]
    assert len(annotations_of(root, classes={"DontCare": None})) == 1


def test_dotas_difficult_objects_are_crowd_regions_unless_crowds_are_objects(tmp_path):
    root = dataset_of(tmp_path, dota(BOXES[:1], "小 汽车", difficult=1))
    assert load_dataset(root).classes == ["小 汽车"]
    assert [annotations_of(root, crowd=crowd)[0]["iscrowd"] for crowd in ("auto", "objects")] == [1, 0]


def test_dotas_originals_beside_yolos_labels_need_a_choice(tmp_path):
    root = dataset_of(tmp_path, dota(BOXES) | yolo(BOXES))
    with pytest.raises(DataError, match=r"format=yolo\|dota"):
        load_dataset(root)
    assert kinds(load_dataset(root, format="yolo").problems) == ["ignored-file"]
    assert_are_the_boxes(annotations_of(root, format="dota"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labelTxt/a.txt": "1 1 9 1 9 5 1 5 car 0\n1 1 9 1 9 5 car 0"}, r"a\.txt, line 2: the row has 8 values"),
        ({"labelTxt/a.txt": "1 1 9 1 9 5 1 5 car 0.93"}, "A confidence must be removed"),
        ({"labelTxt/a.txt": "1 1 9e9 1 9 5 1 5 car 0"}, "far outside the image"),
        ({"a.xml": rolabelimg(BOXES)["a.xml"].replace("0.523599", "30")}, "Is this one in degrees"),
        (coco_file([{"corners": FIRST[:3]}]), "four corners, but this has 3"),
        (coco_file([{"bbox": [1, 2, 3, 4], "rotation": 30}]), "give the box as `corners`"),
    ],
)
def test_what_cannot_be_read_as_an_oriented_box_is_named(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        load_dataset(dataset_of(tmp_path, files))


def test_hit_uav_has_its_published_counts(real_data):
    dataset = load_dataset(real_data / "hit-uav")
    train = dataset.splits["train"]
    assert dataset.classes == ["Bicycle", "Car", "OtherVehicle", "Person"]
    assert np.bincount(train.class_ids[train.trainable]).tolist() == [233, 685, 7, 150]
    assert train.ignored.sum() == 2 and train.has_corners.all() and train.is_oriented


def test_a_run_from_before_oriented_boxes_keeps_its_classes_and_its_polygons(tmp_path):
    root = dataset_of(tmp_path, yolo_rows([FIRST]) | {"classes.txt": "car\nDontCare"})
    config = {"dataloader": {"dataset": {"format": "yolo"}}}
    upgrade_config(config, format_version=2, is_detectron2=False)
    dataset = load_dataset(root, **config["dataloader"]["dataset"])
    assert dataset.classes == ["car", "DontCare"]
    assert dataset.splits["train"].has_mask.all() and not dataset.splits["train"].has_corners.any()
