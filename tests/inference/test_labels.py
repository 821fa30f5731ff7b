import csv
import json
import os

import numpy as np
import pycocotools.mask
import pytest
from clips import clip
from PIL import ExifTags, Image
from saved_runs import photo, saved_run
from scipy.ndimage import binary_dilation, binary_erosion

import memdet
from memdet.cli import main
from memdet.data.annotations.masks import crop_to_rle, segmentation_to_crop
from memdet.errors import DataError
from memdet.inference.labels import LabelFolder
from memdet.inference.result import Detection, Result

NAMES = ["red cell", "7", "犬"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return saved_run(tmp_path_factory.mktemp("run"), classes=NAMES, depth=2, max_detections=4, masks=False)


def predict(*words):
    return main(["predict", *map(str, words), "--threshold", "0.1"])


def assert_read_back(run, folder, inputs):
    dataset = memdet.load_dataset(folder)
    results = list(memdet.Detector.load(run).predict_all(inputs, 0.1))
    assert dataset.classes == NAMES
    for record, result in zip(dataset.splits["train"], results, strict=True):
        assert (record["height"], record["width"]) == (result.height, result.width)
        assert [item["category_id"] for item in record["annotations"]] == result.classes.tolist() != []
        np.testing.assert_allclose([item["bbox"] for item in record["annotations"]], result.boxes, atol=0.01)


@pytest.mark.windows
@pytest.mark.parametrize("labels", ["labels", "images"])
def test_labels_are_read_back_and_the_other_outputs_are_not(run, tmp_path, labels):
    images, turned = tmp_path / "images", Image.Exif()
    photo(images / "one" / "a.1.png"), photo(images / "two" / "a.1.png", 90, 70, seed=1)
    turned[ExifTags.Base.Orientation] = 6
    photo(seed=2).save(images / "two" / "b.jpg", exif=turned)

    assert predict(run, images, "--output", tmp_path) == 0
    with pytest.raises(DataError, match="3 images and no labels"):
        memdet.load_dataset(tmp_path)
    assert predict(run, images, "--output", tmp_path, "--labels", tmp_path / labels) == 0

    assert_read_back(run, tmp_path, images)


def test_another_tool_reads_the_labels(run, tmp_path):
    supervision = pytest.importorskip("supervision")
    image = photo(tmp_path / "images" / "a.png")
    assert predict(run, image, "--labels", tmp_path / "labels") == 0
    (tmp_path / "data.yaml").write_text("names: [a, b, c]", encoding="utf-8")
    places = (str(tmp_path / name) for name in ("images", "labels", "data.yaml"))
    ((_, _, theirs),) = supervision.DetectionDataset.from_yolo(*places)
    np.testing.assert_allclose(theirs.xyxy, memdet.Detector.load(run)(image, 0.1).boxes, atol=0.01)


def test_a_videos_frames_are_saved_with_their_labels(run, tmp_path):
    path = clip(tmp_path / "a.mp4")
    assert predict(run, tmp_path, "--labels", tmp_path / "frames") == 0
    assert_read_back(run, tmp_path / "frames", path)


def test_images_in_the_labels_folder_are_inputs_but_saved_frames_are_not(run, tmp_path):
    (tmp_path / "day").mkdir()
    photo(tmp_path / "day" / "IMG_a_000001.jpg")
    clip(tmp_path / "a.mp4")
    assert predict(run, tmp_path, "--labels", tmp_path / "day") == 0
    written = set(tmp_path.rglob("*"))
    assert {"IMG_a_000001.txt", "a_mp4_000000.jpg"} <= {path.name for path in written}
    assert predict(run, tmp_path, "--labels", tmp_path / "day") == 0
    assert set(tmp_path.rglob("*")) == written


def test_corrected_labels_stay_unless_overwritten(run, tmp_path, capsys):
    photo(tmp_path / "a.png"), photo(tmp_path / "b.png")
    (tmp_path / "a.txt").write_bytes(b"mine")
    assert predict(run, tmp_path, "--labels", tmp_path) == 0
    assert (tmp_path / "a.txt").read_bytes() == b"mine" and "were there already" in capsys.readouterr().err
    assert predict(run, tmp_path, "--labels", tmp_path, "--overwrite") == 0
    assert (tmp_path / "a.txt").read_bytes() == (tmp_path / "b.txt").read_bytes()


def test_a_list_with_other_classes_is_refused(run, tmp_path, capsys):
    (tmp_path / "classes.txt").write_text("\n".join(NAMES[::-1]), encoding="utf-8")
    assert predict(run, photo(tmp_path / "a.png"), "--labels", tmp_path, "--overwrite") == 2
    assert "numbers its classes otherwise" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["a.png", "classes.txt"]


@pytest.mark.parametrize("names", [("a.jpg", "a.png"), ("A.jpg", "a.png"), ("b.jpg", "classes.png")])
def test_images_whose_labels_would_share_a_name_are_refused_before_any_is_labelled(run, names, tmp_path, capsys):
    for name in names:
        photo(tmp_path / name)
    assert predict(run, tmp_path, "--labels", tmp_path, "--overwrite") == 2
    assert f"Rename {names[1]}." in capsys.readouterr().err
    assert not list(tmp_path.glob("*.txt"))


def test_an_animation_and_a_still_of_the_same_name_are_both_labelled(run, tmp_path):
    photo(tmp_path / "a.png")
    red, blue = (Image.new("RGB", (48, 32), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "a.gif", save_all=True, append_images=[blue])
    assert predict(run, tmp_path, "--labels", tmp_path / "labels") == 0
    assert {path.stem for path in tmp_path.glob("labels/a*.txt")} == {"a", "a_gif_000000", "a_gif_000001"}


@pytest.fixture(scope="module")
def run_with_masks(tmp_path_factory):
    return saved_run(tmp_path_factory.mktemp("masks"), classes=NAMES, depth=2, max_detections=4)


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "cvat", "labelstudio", "labelme"])
def test_every_format_gives_back_the_masks_of_photos_and_frames(run_with_masks, tmp_path, format):
    images = tmp_path / "new" / "images"
    photo(images / "one" / "a 1.png"), photo(images / "two" / "a 1.png", 90, 70, seed=1)
    clip(images / "z" / "b.mp4", times=[0])
    labels = tmp_path / "new" / "labels"
    assert predict(run_with_masks, images, "--labels", labels, "--label-format", format) == 0
    if format == "labelstudio":  # a person submits each prediction as it is
        tasks = (labels / "tasks.json").read_text(encoding="utf-8")
        (labels / "tasks.json").write_text(tasks.replace('"predictions"', '"annotations"'), encoding="utf-8")

    dataset = memdet.load_dataset(tmp_path / "new")
    results = memdet.Detector.load(run_with_masks).predict_all(images, 0.1)
    for record, result in zip(dataset.splits["train"], results, strict=True):
        assert os.path.isfile(record["file_name"]) and record["width"] == result.width
        assert [dataset.classes[item["category_id"]] for item in record["annotations"]] == result.labels != []
        for item, detection in zip(record["annotations"], result, strict=True):
            expected = detection.mask_pixels()
            if expected.any():
                crop = segmentation_to_crop(item["segmentation"], *expected.shape)
                found = pycocotools.mask.decode(crop_to_rle(crop, *expected.shape)) > 0
                outline = binary_dilation(expected) ^ binary_erosion(expected)
                assert (found == expected)[~outline].all()


def test_a_file_of_many_images_labels_is_refused_before_any_work_unless_overwritten(run, tmp_path, capsys):
    words = run, photo(tmp_path / "a.png"), "--labels", tmp_path, "--label-format", "cvat"
    (tmp_path / "annotations.xml").write_bytes(b"mine")
    assert predict(*words) == 2
    assert "may hold labels that someone has corrected" in capsys.readouterr().err
    assert (tmp_path / "annotations.xml").read_bytes() == b"mine"
    assert predict(*words, "--overwrite") == 0
    assert memdet.load_dataset(tmp_path).format == "cvat"


def test_the_images_with_a_score_nearest_to_the_threshold_on_either_side_come_first(run, tmp_path):
    names = [photo(tmp_path / f"={seed}.png", seed=seed).name for seed in range(4)]
    detector = memdet.Detector.load(run)
    scores = [detector(tmp_path / name, 0).scores.astype(float) for name in names]
    threshold = max(each.max() for each in scores) + 1e-4  # so that every detection is a near miss
    assert main(["predict", str(run), str(tmp_path), "--labels", str(tmp_path), f"--threshold={threshold}"]) == 0

    with (tmp_path / "review.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    order = np.argsort([-each.max() for each in scores])
    assert [row["image"] for row in rows] == [f"'{names[index]}" for index in order]
    assert (rows[0]["doubt"], rows[0]["objects"]) == ("1.000", "0")


@pytest.mark.parametrize("format", ["yolo-boxes", "dota", "rolabelimg", "xanylabeling", "cvat", "coco"])
def test_an_oriented_models_corners_are_written(tmp_path, format):
    corners = [[22.0, 10.0], [62.0, 40.0], [50.0, 56.0], [10.0, 26.0]]  # 50 by 20 pixels
    detection = Detection("犬", 2, 0.9, (10, 10, 62, 56), corners=tuple(map(tuple, corners)))
    folder = LabelFolder(tmp_path, [tmp_path], NAMES, format)
    folder.add(Result(str(photo(tmp_path / "a.png", 80, 80)), 80, 80, (detection,), oriented=True))
    folder.finish()
    dataset = memdet.load_dataset(tmp_path)
    [annotation] = dataset.splits["train"][0]["annotations"]
    assert (dataset.classes[annotation["category_id"]], dataset.problems) == ("犬", [])
    np.testing.assert_allclose(annotation["corners"], corners, atol=0.01)


def write_one_box_each(folder, files, class_name, format):
    labels = LabelFolder(folder, [folder], [class_name], format)
    for file in files:
        labels.add(Result(str(file), 80, 80, (Detection(class_name, 0, 0.9, (10, 10, 62, 56)),)))
    labels.finish()


@pytest.mark.parametrize(("format", "name"), [("dota", "7"), ("dota", "0.5"), ("voc", "sign:stop")])
def test_pre_labels_read_back_with_the_models_name_for_a_class(tmp_path, format, name):
    write_one_box_each(tmp_path, [photo(tmp_path / "a.png", 80, 80)], name, format)
    dataset = memdet.load_dataset(tmp_path)
    assert (dataset.format, dataset.classes) == (format, [name])
    assert dataset.splits["train"].boxes.tolist() == [[10, 10, 62, 56]]


def test_images_without_a_suffix_in_a_folder_with_a_dot_each_get_a_label_file(tmp_path):
    write_one_box_each(tmp_path, [tmp_path / "day.1" / name for name in "ab"], "cat", "voc")
    assert sorted(tmp_path.rglob("*.xml")) == [tmp_path / "day.1/a.xml", tmp_path / "day.1/b.xml"]


def test_a_file_name_that_is_not_utf8_keeps_its_bytes_in_label_studios_address(tmp_path):
    write_one_box_each(tmp_path, [tmp_path / "caf\udce9.png"], "cat", "labelstudio")
    [task] = json.loads((tmp_path / "tasks.json").read_bytes())
    assert task["data"]["image"].endswith("/caf%E9.png")
