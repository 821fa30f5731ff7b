"""`memdet convert`. What it writes is read back by memdet, and by supervision and pycocotools."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from label_files import write, write_coco, write_image
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scipy.ndimage import binary_fill_holes
from turned_boxes import rectangle

import memdet
from memdet import convert
from memdet.cli import main
from memdet.data.formats.registry import WRITERS
from memdet.data.options import WRITTEN_FORMATS
from memdet.errors import DataError, InputError

WIDTH, HEIGHT = 96, 64
CLASSES = ["cat", "no", "<犬> & 'co'", "7"]
MASK_FORMATS = ["coco", "yolo", "voc", "cvat", "labelstudio", "labelme", "xanylabeling"]


def as_rle(pixels):
    return {"size": list(pixels.shape), "counts": coco_mask.encode(np.asfortranarray(pixels, np.uint8))["counts"]}


def pixels_of(segmentation, height=HEIGHT, width=WIDTH):
    if isinstance(segmentation, list):
        segmentation = coco_mask.merge(coco_mask.frPyObjects(segmentation, height, width))
    return coco_mask.decode(segmentation).astype(bool)


def disc(x, y, radius):
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    return np.hypot(columns - x, rows - y) < radius


def register(root, splits, classes=CLASSES):
    """`splits` has each split's annotations, by the image's path."""
    records = {split: [] for split in splits}
    for split, images in splits.items():
        for name, annotations in images.items():
            path = root / name
            if not path.exists():
                write_image(path, WIDTH, HEIGHT)
            records[split].append({"file_name": path, "width": WIDTH, "height": HEIGHT, "annotations": annotations})
    memdet.register_dataset("source", lambda: records, classes=classes)
    return "source"


def box(class_id, *corners, **fields):
    return {"category_id": class_id, "bbox": list(corners), **fields}


def mask(class_id, segmentation):
    return {"category_id": class_id, "segmentation": segmentation}


BOXES = {
    "train": {"a.png": [box(0, 4, 6, 20, 18), box(2, 0, 0, 96, 64)], "été 1.2.png": [box(1, 30, 5, 31, 60)]},
    "val": {"b.png": [box(3, 10, 10, 50, 40)], "empty.png": []},
    "test": {"c.png": [box(0, 1, 2, 3, 4)]},
}
RING = disc(70, 30, 14) & ~disc(70, 30, 6)
MASKS = [
    mask(0, [[4, 6, 30, 8, 12, 28]]),
    mask(1, [[2, 40, 12, 40, 8, 60], [30, 45, 44, 45, 40, 62]]),
    mask(2, as_rle(disc(0, 20, 12))),  # it touches the edge, and overlaps the first
    mask(3, as_rle(disc(50, 10, 5) | disc(88, 56, 4))),
    mask(0, as_rle(RING)),
]
TURNED = [rectangle(30, 30, 40, 12, 30), rectangle(70, 40, 10, 24, -45), rectangle(50, 10, 20, 8, 0)]


def objects_of(source):
    """Return each split's images, each as a list of its objects with their classes by name."""
    dataset = memdet.load_dataset(source)
    return {
        split: [
            [entry | {"name": dataset.classes[entry["category_id"]]} for entry in record["annotations"]]
            for record in records
        ]
        for split, records in dataset.splits.items()
    }


def losses_of(conversion):
    return {loss.kind: loss.count for loss in conversion.losses}


def test_the_command_line_offers_every_writer():
    assert tuple(WRITERS) == WRITTEN_FORMATS


@pytest.mark.windows
@pytest.mark.parametrize("format", WRITERS)
def test_boxes_splits_and_odd_names_read_back_after_the_dataset_has_moved(tmp_path, format):
    source = register(tmp_path / "in", BOXES)
    conversion = convert(source, format, tmp_path / "out")
    moved = (tmp_path / "out").rename(tmp_path / "moved")

    renamed = {"dota": {"class-name": 1}, "voc": {"image-name": 1}}
    assert (conversion.images, losses_of(conversion)) == ({"train": 2, "val": 2, "test": 1}, renamed.get(format, {}))
    assert main(["check", str(moved), "--output", str(tmp_path / "sheet.jpg")]) == 0
    assert memdet.load_dataset(moved).problems == []
    names = [name.replace(" ", "-") for name in CLASSES] if format == "dota" else CLASSES
    assert memdet.load_dataset(moved).classes == names
    for split, images in objects_of(moved).items():
        for found, stated in zip(images, BOXES[split].values(), strict=True):
            assert [entry["category_id"] for entry in found] == [entry["category_id"] for entry in stated]
            assert np.allclose([entry["bbox"] for entry in found], [entry["bbox"] for entry in stated], atol=1e-3)


@pytest.mark.parametrize("format", MASK_FORMATS)
def test_masks_read_back_pixel_for_pixel_and_what_changed_is_counted(tmp_path, format):
    conversion = convert(register(tmp_path / "in", {"train": {"a.png": MASKS}}), format, tmp_path / "out")

    [found] = objects_of(tmp_path / "out")["train"]
    expected = [pixels_of(entry["segmentation"]) for entry in MASKS]
    if format == "xanylabeling":
        expected[-1] = disc(70, 30, 14)
    assert [entry["name"] for entry in found] == [CLASSES[entry["category_id"]] for entry in MASKS]
    for entry, pixels in zip(found, expected, strict=True):
        assert (pixels_of(entry["segmentation"]) != pixels).sum() == 0
    bridged = {"parts-bridged": 2, "holes-bridged": 1}
    losses = {"yolo": bridged, "voc": bridged | {"hidden-pixels": 1}, "xanylabeling": {"holes-filled": 1}}
    assert losses_of(conversion) == losses.get(format, {})


@pytest.mark.parametrize("format", ["yolo-boxes", "dota", "rolabelimg"])
def test_a_format_without_masks_keeps_their_boxes_and_says_so(tmp_path, format):
    conversion = convert(register(tmp_path / "in", {"train": {"a.png": MASKS}}), format, tmp_path / "out")
    assert losses_of(conversion)["mask"] == 5
    assert objects_of(tmp_path / "out")["train"][0][0]["bbox"] == pytest.approx([4, 6, 30, 28], abs=1e-3)


@pytest.mark.parametrize("format", WRITERS)
def test_oriented_boxes_read_back_as_the_same_corners(tmp_path, format):
    annotations = [{"category_id": 0, "corners": corners} for corners in TURNED]
    source = register(tmp_path / "in", {"train": {"a.png": annotations}}, ["car"])
    assert convert(source, format, tmp_path / "out").losses == []
    before, after = (memdet.load_dataset(each).splits["train"] for each in (source, tmp_path / "out"))
    assert after.has_corners.all() and np.allclose(after.corners, before.corners, atol=5e-3)


@pytest.mark.parametrize("format", WRITERS)
def test_a_crowd_is_never_written_as_an_ordinary_object(tmp_path, format):
    annotations = [box(0, 4, 6, 20, 18), box(0, 30, 30, 60, 60, iscrowd=1), box(0, 70, 5, 90, 20, ignore=1)]
    source = register(tmp_path / "in", {"train": {"a.png": annotations}}, ["cat", "unseen"])
    losses = losses_of(convert(source, format, tmp_path / "out"))

    [found] = objects_of(tmp_path / "out")["train"]
    left_out = {"yolo": 2, "yolo-boxes": 2, "cvat": 1, "labelstudio": 1}.get(format, 0)
    assert [entry["iscrowd"] for entry in found] == [0, 1, 1][: 3 - left_out]
    assert losses.get("crowd", 0) == left_out
    assert ("unseen" in memdet.load_dataset(tmp_path / "out").classes) != ("empty-class" in losses)


@pytest.mark.windows
@pytest.mark.parametrize("format", ["yolo", "voc", "coco"])
def test_images_of_one_name_keep_their_own_labels(tmp_path, format):
    names = ["one/a.png", "two/a.png", "two/A.jpg", "one_a.png", "classes.png", "train.png"]
    images = {name: [box(0, 1, 1, 10 + number, 10)] for number, name in enumerate(names)}
    source = register(tmp_path / "in", {"train": images, "val": {"val/a.png": [box(0, 1, 1, 50, 10)]}})
    conversion = convert(source, format, tmp_path / "out")

    found = objects_of(tmp_path / "out")
    assert sorted(round(entry["bbox"][2]) for [entry] in found["train"]) == list(range(10, 16))
    assert [round(entry["bbox"][2]) for [entry] in found["val"]] == [50]
    assert losses_of(conversion)["image-name"] == (6 if format == "voc" else 5)
    assert len(list((tmp_path / "out").rglob("one_a.png"))) == 1


def test_a_turned_or_resized_photo_gets_labels_that_fit_the_file_for_any_reader(tmp_path):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[6:18, 4:20] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "in").mkdir()
    Image.fromarray(pixels).save(tmp_path / "in/turned.jpg", exif=exif)
    Image.fromarray(pixels.repeat(2, 0).repeat(2, 1)).save(tmp_path / "in/large.png")
    bright = [mask(0, as_rle(pixels[..., 0] > 0))]
    source = register(tmp_path / "in", {"train": {"turned.jpg": bright, "large.png": bright}})
    assert losses_of(convert(source, "coco", tmp_path / "out")) == {"image-turned": 1, "image-resized": 1}

    coco = COCO(tmp_path / "out/annotations/instances_train.json")
    for annotation in coco.anns.values():
        with Image.open(tmp_path / "out/images/train" / coco.imgs[annotation["image_id"]]["file_name"]) as image:
            is_bright = np.asarray(image.convert("L")) > 127
            assert 0x0112 not in image.getexif()
        assert (coco.annToMask(annotation) == is_bright).all()
        assert annotation["bbox"] == coco_mask.toBbox(as_rle(is_bright)).tolist()


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "labelme"])
def test_supervision_reads_the_classes_boxes_and_masks(tmp_path, format):
    reader = pytest.importorskip("supervision").DetectionDataset
    if not hasattr(reader, "from_labelme"):
        pytest.skip("needs a release of supervision that has all four readers")
    annotations = [MASKS[0], MASKS[2], MASKS[3] | {"segmentation": as_rle(disc(60, 40, 15))}]
    source = register(tmp_path / "in", {"train": {"a.png": annotations}})
    out = tmp_path / "out"
    convert(source, format, out)
    read, places = {
        "coco": (reader.from_coco, ["images/train", "annotations/instances_train.json"]),
        "yolo": (reader.from_yolo, ["images/train", "labels/train", "data.yaml"]),
        "voc": (reader.from_pascal_voc, ["JPEGImages", "Annotations"]),
        "labelme": (reader.from_labelme, ["train", "train"]),
    }[format]
    dataset = read(*(str(out / place) for place in places))

    [(_, _, theirs)] = dataset
    [ours] = objects_of(source)["train"]
    assert [dataset.classes[number] for number in theirs.class_id] == [entry["name"] for entry in ours]
    assert np.allclose(theirs.xyxy, [entry["bbox"] for entry in ours], atol=1.01)  # it counts VOC's pixels from 1
    for their_pixels, entry in zip(theirs.mask, ours, strict=True):
        pixels = pixels_of(entry["segmentation"])
        assert (their_pixels & pixels).sum() > 0.75 * (their_pixels | pixels).sum()  # OpenCV also fills the outline


def test_vocs_png_masks_number_the_objects_and_their_classes(tmp_path):
    convert(register(tmp_path / "in", {"train": {"a.png": MASKS[3:]}}), "voc", tmp_path / "out")
    of_objects, of_classes = (Image.open(tmp_path / f"out/Segmentation{kind}/a.png") for kind in ("Object", "Class"))
    assert ((np.asarray(of_objects) == 2) == RING).all() and ((np.asarray(of_classes) == 1) == RING).all()
    assert "cat:128,0,0::" in (tmp_path / "out/labelmap.txt").read_text(encoding="utf-8").splitlines()
    assert of_classes.convert("RGB").getpixel((70, 20)) == (128, 0, 0)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_a_corrected_label_is_replaced_only_when_asked_and_a_cut_conversion_goes_on(tmp_path):
    source, out = register(tmp_path / "in", BOXES), tmp_path / "out"
    convert(source, "yolo", out)
    whole = files_in(out)
    shutil.rmtree(out / "images/val")
    convert(source, "yolo", out)
    assert files_in(out) == whole

    write(out / "labels/val/b.txt", "0 0.5 0.5 0.1 0.1")
    corrected = files_in(out)
    with pytest.raises(InputError, match=r"b\.txt is there already.*--overwrite"):
        convert(source, "yolo", out)
    assert files_in(out) == corrected
    convert(source, "yolo", out, overwrite=True)
    assert files_in(out) == whole


def test_an_image_that_has_changed_its_split_does_not_stay_in_the_old_one(tmp_path):
    out = tmp_path / "out"
    convert(register(tmp_path / "in", BOXES), "labelme", out)
    write(out / "notes.md", "mine")
    source = register(tmp_path / "in", {"train": BOXES["train"] | BOXES["test"], "val": BOXES["val"]})
    with pytest.raises(InputError, match="holds an earlier conversion"):
        convert(source, "labelme", out)
    convert(source, "labelme", out, overwrite=True)
    assert {split: len(images) for split, images in objects_of(out).items()} == {"train": 3, "val": 2}
    assert (out / "notes.md").exists()


def test_the_dataset_is_never_its_own_output(tmp_path):
    before = files_in(write_coco(tmp_path))
    with pytest.raises(InputError, match="which is being converted"):
        convert(tmp_path, "coco", tmp_path, overwrite=True)
    assert files_in(tmp_path) == before


def test_a_missing_image_stops_the_conversion_unless_it_may_be_skipped(tmp_path, capsys):
    source = register(tmp_path / "in", BOXES)
    (tmp_path / "in/b.png").unlink()
    with pytest.raises(DataError, match=r"(?s)b\.png.*skip_bad_images"):
        convert(source, "coco", tmp_path / "out")
    assert not (tmp_path / "out").exists()

    words = [
        "--output",
        str(tmp_path / "out"),
        "--json",
        "--classes",
        "[cat]",
        "dataloader.dataset.skip_bad_images=True",
    ]
    assert main(["convert", source, "--to", "coco", *words]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["images"]["val"], printed["objects"]) == (1, 2)
    assert Counter(loss["kind"] for loss in printed["losses"]) == {"image-skipped": 1}


@pytest.mark.parametrize("format", MASK_FORMATS)
def test_noisy_masks_with_islands_and_single_pixels_read_back_exactly(tmp_path, format):
    rng = np.random.default_rng(0)
    masks = [np.pad(rng.random((12, 16)) < share, ((0, 52), (80, 0))) for share in (0.1, 0.4, 0.6, 0.9)]
    masks += [RING | disc(70, 30, 2), disc(5, 5, 0.5), np.ones((HEIGHT, WIDTH), bool)]
    images = {f"{number}.png": [mask(0, as_rle(pixels))] for number, pixels in enumerate(masks)}
    convert(register(tmp_path / "in", {"train": images}), format, tmp_path / "out")
    for [entry], pixels in zip(objects_of(tmp_path / "out")["train"], masks, strict=True):
        expected = binary_fill_holes(pixels) if format == "xanylabeling" else pixels
        assert (pixels_of(entry["segmentation"]) == expected).all()


@pytest.mark.parametrize("format", ["yolo", "voc", "coco", "dota"])
def test_images_with_two_suffixes_or_none_are_found_with_their_own_labels(tmp_path, format):
    names = ["a.png", "a.png.png", "b.jpg.png", "photo", "scan.v2"]
    for name in reversed(names):
        write_image(tmp_path / "in/a.png", WIDTH, HEIGHT)
        (tmp_path / "in/a.png").rename(tmp_path / "in" / name)
    images = {name: [box(0, 1, 1, 10 + number, 10)] for number, name in enumerate(names)}
    conversion = convert(register(tmp_path / "in", {"train": images}, ["cat"]), format, tmp_path / "out")

    dataset = memdet.load_dataset(tmp_path / "out")
    train = dataset.splits["train"]
    right_edges = {Path(path).name: round(edge) for path, edge in zip(train.file_names, train.boxes[:, 2], strict=True)}
    assert right_edges == {"a.png": 10, "a_png.png": 11, "b_jpg.png": 12, "photo.png": 13, "scan.v2.png": 14}
    assert (dataset.problems, losses_of(conversion)) == ([], {"image-name": 4})


@pytest.mark.skipif(os.name == "nt", reason="a link needs a privilege")
def test_an_original_photo_is_not_replaced_through_a_link_in_the_output(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down, so its copy is saved anew
    write_image(tmp_path / "in/train/a.jpg", WIDTH, HEIGHT, exif=exif)
    source = register(tmp_path / "in", {"train": {"train/a.jpg": [box(0, 4, 6, 20, 18)]}})
    (tmp_path / "out").mkdir()
    (tmp_path / "out/images").symlink_to(tmp_path / "in")
    before = files_in(tmp_path / "in")
    with pytest.raises(InputError, match="one of the images that are being converted"):
        convert(source, "yolo", tmp_path / "out", overwrite=True)
    assert files_in(tmp_path / "in") == before
