import io
from pathlib import Path

import numpy as np
import pytest
from label_files import SCENES, WRITERS, Scene, kinds, scenes_of, voc_text, write, write_image
from PIL import Image
from pycocotools import mask as coco_mask

from memdet import load_dataset
from memdet.data.checks.labels import check_dataset
from memdet.errors import DataError

FIRST, SECOND, THIRD = [4, 6, 20, 18], [24, 3, 36, 12], [24, 16, 30, 27]
PETS = [("cat", FIRST), ("dog", SECOND), ("cat", THIRD)]
COLOURS = np.array([[0, 0, 0], [250, 50, 83], [51, 221, 255]], np.uint8)
VOC_COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]], np.uint8)


def painted(*values, dtype=np.uint8):
    """A mask of 40x30 with these values in the three boxes."""
    pixels = np.zeros((30, 40), dtype)
    for value, (x0, y0, x1, y1) in zip(values, (FIRST, SECOND, THIRD), strict=False):
        pixels[y0:y1, x0:x1] = value
    return pixels


def with_palette(pixels, colours):
    picture = Image.fromarray(pixels)
    picture.putpalette(colours.ravel().tolist() + [0] * 3 * (255 - len(colours)) + [224, 224, 192])
    return picture


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def load(root, pixels, files=(), **options):
    write_image(root / "images/a.jpg")
    save(root / "masks/a.png", pixels)
    for name, text in dict(files).items():
        write(root / name, text)
    return load_dataset(root, **options)


def objects(dataset, split="train", index=0):
    entries = dataset.splits[split][index]["annotations"]
    found = [(dataset.classes[entry["category_id"]], entry["bbox"]) for entry in entries if not entry["iscrowd"]]
    return sorted(found, key=lambda entry: entry[1])


CLASSES = painted(1, 2, 1)
LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:250,50,83::\ndog:51,221,255::\n"
NAMED = {
    "data.yaml": (CLASSES, "data.yaml", "names: {0: background, 1: cat, 2: dog}"),
    "data.yaml with gaps": (painted(7, 9, 7), "data.yaml", "names: {7: cat, 9: dog}"),
    "label_mapping": (
        painted(7, 9, 8),
        "data.yaml",
        "names: [background, cat, dog]\nlabel_mapping: {7: 1, 8: 1, 9: 2}",
    ),
    "a list": (CLASSES, "classes.txt", "background\ncat\ndog\n"),
    "a list without the background": (CLASSES, "classes.txt", "cat\ndog\n"),
    "LabelMe's list": (with_palette(CLASSES, VOC_COLOURS), "labels.txt", "__ignore__\n_background_\ncat\ndog\n"),
    "a numbered list": (painted(100, 255, 100), "classes.txt", "0 background\n100 cat\n255 dog\n"),
    "numbers after the names": (painted(5, 9, 5), "classes.txt", "background 0\ncat 5\ndog 9\n"),
    "greys in a shuffled palette": (Image.fromarray(CLASSES).quantize(), "classes.txt", "background\ncat\ndog\n"),
    "Roboflow's": (CLASSES, "_classes.csv", "Pixel Value, Class\n0, background\n1, cat\n2, dog\n"),
    "16 bits": (painted(1, 2, 1, dtype=np.uint16), "classes.txt", "background\ncat\ndog\n"),
    "grey saved as RGB": (np.dstack([CLASSES] * 3), "classes.txt", "background\ncat\ndog\n"),
    "VOC's colours": (VOC_COLOURS[CLASSES], "class_names.txt", "_background_\ncat\ndog\n"),
    "CVAT's colours": (COLOURS[CLASSES], "labelmap.txt", LABELMAP),
    "CVAT's numbers": (CLASSES, "labelmap.txt", LABELMAP),
    "a palette in another order": (with_palette(painted(2, 1, 2), COLOURS[[0, 2, 1]]), "labelmap.txt", LABELMAP),
    "class_dict.csv": (
        COLOURS[CLASSES],
        "class_dict.csv",
        "name,r,g,b\ncat,250,50,83\ndog,51,221,255\nunlabeled,0,0,0",
    ),
    "semicolons and hex": (COLOURS[CLASSES], "colors.csv", "Class;Colour\r\ncat;#FA3253\r\ndog;#33ddff\r\n"),
    "CamVid's": (COLOURS[CLASSES], "label_colors.txt", "250 50 83\tcat\n51 221 255\tdog\n0 0 0\t\tVoid\n"),
    "a clear ground": (
        np.dstack([COLOURS[CLASSES] | (CLASSES == 0)[..., None], 255 * (CLASSES > 0).astype(np.uint8)]),
        "labelmap.txt",
        LABELMAP,
    ),
    "id2label.json": (CLASSES, "id2label.json", {"0": "background", "1": "cat", "2": "dog"}),
    "class times 1000": (painted(1001, 2001, 1002, dtype=np.uint16), "classes.txt", "background\ncat\ndog\n"),
}


@pytest.mark.parametrize("how", NAMED)
def test_each_kind_of_mask_and_label_map_gives_the_same_objects(tmp_path, how):
    pixels, name, text = NAMED[how]
    dataset = load(tmp_path, pixels, {name: text})
    assert (dataset.format, dataset.classes, objects(dataset)) == ("masks", ["cat", "dog"], PETS)
    assert check_dataset(dataset) == []
    assert objects(load_dataset(tmp_path / name)) == PETS


def test_a_region_keeps_its_exact_pixels_and_corners_connect(tmp_path):
    pixels = painted(1)
    pixels[9:12, 8:12] = 0
    pixels[18, 20] = 1
    [entry] = load(tmp_path, pixels).splits["train"][0]["annotations"]
    assert (coco_mask.decode(entry["segmentation"]) == pixels).all()
    assert (entry["bbox"], entry["area"]) == ([4, 6, 21, 19], pixels.sum())


@pytest.mark.windows
@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{split}/{n}.jpg", "masks/{split}/{n}.png"),
        ("{split}/images/{n}.png", "{split}/labels/{n}.png"),
        ("{split}/{n}_jpg.rf.0a.jpg", "{split}/{n}_jpg.rf.0a_mask.png"),
        ("{split}/{n}.png", "{split}annot/{n}.png"),
        ("{split}/{n}.png", "{split}_labels/{n}_L.png"),
        ("{split}_images/img_{n}.jpg", "{split}_masks/mask_{n}.tif"),
        ("img_dir/{split}/{n}.jpg", "ann_dir/{split}/{n}.png"),
        ("leftImg8bit/{split}/ulm/ulm_{n}_leftImg8bit.png", "gtFine/{split}/ulm/ulm_{n}_gtFine_labelIds.png"),
        ("{split}/Original/{n}.jpg", "{split}/Ground Truth/{n}_segmentation.bmp"),
        ("{split}/{n}_sat.jpg", "{split}/{n}_mask.png"),
        ("{split}/{n}.jpg", "{split}/{n}.png"),
        ("{split}/photos/{n}.jpg", "{split}/GT/{n}.jpg.png"),
        ("{split}/JPEGImages/{n}.jpg", "{split}/SegmentationClass/{n}.png"),
        ("{split}/images/{n}.jpg", "{split}/masks/3fa85c1e-{n}.png"),
    ],
)
def test_the_usual_layouts_pair_each_mask_with_its_image(tmp_path, image, mask):
    for split, values in (("train", (1, 2, 1)), ("val", (2,))):
        write_image(tmp_path / image.format(split=split, n="01"))
        save(tmp_path / mask.format(split=split, n="01"), painted(*values))
    write(tmp_path / "classes.txt", "background\ncat\ndog\n")
    dataset = load_dataset(tmp_path)
    assert (objects(dataset), objects(dataset, "val"), dataset.problems) == (PETS, [("dog", FIRST)], [])
    for split, records in dataset.splits.items():
        assert records.file_names == [str(tmp_path / image.format(split=split, n="01"))]


def test_the_folder_of_masks_may_be_named(tmp_path):
    load(tmp_path, CLASSES, {"classes.txt": "cat\ndog"})
    assert objects(load_dataset(tmp_path / "masks")) == PETS


def as_jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=80)
    return file.getvalue()


@pytest.mark.parametrize("form", ["0 and 1", "0 and 255", "one bit", "red", "resized", "JPEG"])
def test_a_binary_mask_has_one_class(tmp_path, form):
    white = painted(255, 255, 255)
    resized = (
        Image.fromarray(white).resize((57, 43), Image.Resampling.BILINEAR).resize((40, 30), Image.Resampling.BICUBIC)
    )
    forms = {"0 and 1": white // 255, "one bit": white > 0, "red": COLOURS[white // 255], "resized": resized}
    dataset = load(tmp_path, forms.get(form, white))
    if form == "JPEG":
        (tmp_path / "masks/a.png").unlink()
        write(tmp_path / "masks/a.jpg", as_jpeg(white))
        dataset = load_dataset(tmp_path)
    assert objects(dataset) == [("object", box) for _, box in PETS]
    assert kinds(dataset.problems) == ["unnamed-classes"]
    write(tmp_path / "classes.txt", "crack\n")
    assert objects(load_dataset(tmp_path)) == [("crack", box) for _, box in PETS]


def test_blended_edges_of_colours_are_no_classes(tmp_path):
    large = Image.fromarray(COLOURS[CLASSES]).resize((130, 97), Image.Resampling.BILINEAR)
    write_image(tmp_path / "images/a.jpg", 130, 97)
    save(tmp_path / "masks/a.png", large)
    write(tmp_path / "labelmap.txt", LABELMAP)
    found = objects(load_dataset(tmp_path))
    assert sorted(name for name, _ in found) == ["cat", "cat", "dog"]
    assert found[0][1] == pytest.approx(np.multiply(FIRST, 3.25), abs=1.5)


def test_void_is_no_object_and_only_an_area_of_it_is_ignored(tmp_path):
    pixels = painted(1)
    pixels[4:20, 2:22][pixels[4:20, 2:22] == 0] = 255  # VOC's line around an object
    pixels[18:30, 26:40] = 255
    dataset = load(tmp_path, pixels, {"classes.txt": "background\ncat\n"})
    records = dataset.splits["train"]
    assert (dataset.classes, objects(dataset)) == (["cat"], [("cat", FIRST)])
    assert records.boxes[records.ignored].tolist() == [[26, 18, 40, 30]]


def touching(first, second, dtype=np.uint8):
    """The first box, as two objects side by side."""
    pixels = painted(first, dtype=dtype)
    pixels[6:18, 12:20] = second
    return pixels


HALVES = [[4, 6, 12, 18], [12, 6, 20, 18]]


@pytest.mark.parametrize(
    ("folder", "pixels", "names"),
    [
        ("masks", touching(300, 4000, np.uint16), None),
        ("masks", touching(1, 2, np.uint16), None),
        ("instances", touching(1, 2), None),
        ("masks", touching(1, 2), "cell"),
        ("instance_masks", COLOURS[touching(1, 2)], "cell"),
    ],
)
def test_instance_numbers_keep_touching_objects_apart(tmp_path, folder, pixels, names):
    write_image(tmp_path / "images/a.jpg")
    save(tmp_path / folder / "a.png", pixels)
    if names:
        write(tmp_path / "classes.txt", names)
    assert objects(load_dataset(tmp_path)) == [(names or "object", box) for box in HALVES]


def test_values_that_count_up_to_different_ends_are_instances_and_others_are_classes(tmp_path):
    for name, values in {"a": (1, 2, 3), "b": (1,), "c": (1, 2)}.items():
        write_image(tmp_path / f"PNGImages/{name}.png")
        save(tmp_path / f"PedMasks/{name}_mask.png", painted(*values))
    assert load_dataset(tmp_path).classes == ["object"]
    save(tmp_path / "PedMasks/b_mask.png", painted(2))
    assert load_dataset(tmp_path).classes == ["1", "2", "3"]


def write_segmentation(root):
    """A cat beside a cat, and a dog in two parts."""
    instances = touching(1, 2) + painted(0, 3, 3)
    for name, split in (("a", "train"), ("b", "val")):
        write_image(root / f"JPEGImages/{name}.jpg")
        save(root / f"SegmentationClass/{name}.png", COLOURS[painted(1, 2, 2)])
        save(root / f"SegmentationObject/{name}.png", with_palette(instances, VOC_COLOURS))
        write(root / f"ImageSets/Segmentation/{split}.txt", f"{name}\n")
    write(root / "labelmap.txt", LABELMAP)
    return [("cat", HALVES[0]), ("cat", HALVES[1]), ("dog", [24, 3, 36, 27])]


def test_vocs_instances_take_their_classes_from_the_other_mask(tmp_path):
    expected = write_segmentation(tmp_path)
    dataset = load_dataset(tmp_path)
    assert (objects(dataset), objects(dataset, "val"), dataset.problems) == (expected, expected, [])


def test_vocs_boxes_get_their_masks_and_objects_without_a_box_are_added(tmp_path):
    expected = write_segmentation(tmp_path)
    write(tmp_path / "Annotations/a.xml", voc_text(Scene("a", objects=[("dog", [23, 3, 36, 27], None)])))
    dataset = load_dataset(tmp_path)
    assert (dataset.format, objects(dataset)) == ("voc", [*expected[:2], ("dog", [23, 3, 36, 27])])
    assert [entry["area"] for entry in dataset.splits["train"][0]["annotations"]] == [12 * 9 + 6 * 11, 96, 96]


@pytest.mark.parametrize("name", ["masks/{label}/a.png", "{label}_masks/a.png", "masks/a_{label}.png"])
def test_a_binary_mask_for_each_class_is_named_by_its_path(tmp_path, name):
    write_image(tmp_path / "images/a.jpg")
    save(tmp_path / name.format(label="cat"), painted(255, 0, 255))
    save(tmp_path / name.format(label="dog"), painted(0, 255))
    dataset = load_dataset(tmp_path)
    assert (objects(dataset), dataset.problems) == (PETS, [])


@pytest.mark.parametrize(
    ("image", "mask"),
    [("a/images/a.png", "a/masks/{}.png"), ("images/1.png", "masks/1/{}.png"), ("a.png", "a_mask_{}.png")],
)
def test_a_mask_for_each_object_is_one_object(tmp_path, image, mask):
    write_image(tmp_path / image)
    save(tmp_path / mask.format(1), painted(255))
    save(tmp_path / mask.format(2), painted(0, 255, 255))
    assert objects(load_dataset(tmp_path)) == [("object", FIRST), ("object", [24, 3, 36, 27])]


def test_an_empty_mask_is_background_and_a_missing_file_is_named(tmp_path):
    write_image(tmp_path / "images/empty.jpg")
    write_image(tmp_path / "images/unlabelled.jpg")
    save(tmp_path / "masks/empty.png", painted())
    save(tmp_path / "masks/lost.png", CLASSES)
    dataset = load(tmp_path, CLASSES, {"classes.txt": "cat\ndog"})
    assert dataset.splits["train"].object_counts.tolist() == [3, 0, 3]
    assert {(each.kind, Path(each.file).stem) for each in check_dataset(dataset)} == {
        ("missing-image", "lost"),
        ("unlabelled-image", "unlabelled"),
    }


@pytest.mark.parametrize(
    ("pixels", "files", "message"),
    [
        (painted(1, 7), {"classes.txt": "background\ncat\ndog"}, r"a\.png: the mask has the value 7, which .*classes"),
        (COLOURS[CLASSES] // 2, {"labelmap.txt": LABELMAP}, "the colour 25, 110, 127, which"),
        (CLASSES, {"labelmap.txt": LABELMAP + "bird:1,2\n"}, r"labelmap\.txt, line 5"),
        (CLASSES, {"class_dict.csv": "name,r,g,b\ncat,1,2,3\ndog,1,2,3"}, "line 3: .* have the same colour"),
        (CLASSES, {"masks/b.png": b"", "masks/c.png": b"\x89PNG"}, r"b\.png: the file is empty"),
    ],
)
def test_a_mask_or_map_that_cannot_be_read_is_refused_with_the_cause(tmp_path, pixels, files, message):
    with pytest.raises(DataError, match=message):
        load(tmp_path, pixels, files)


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("name", ["{stem}_mask.png", "masks/{stem}.png"])
def test_masks_beside_other_labels_are_never_images(tmp_path, format, name):
    for image in list(WRITERS[format](tmp_path).rglob("*.png")):
        save(image.parent / name.format(stem=image.stem), CLASSES)
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), set(kinds(dataset.problems))) == (SCENES, {"ignored-file"})
    assert not any("mask" in str(Path(path).relative_to(tmp_path)) for path in dataset.splits["train"].file_names)


def test_photos_of_face_masks_are_images(tmp_path):
    for name in ("images/1.png", "masks/1.png", "images/1_mask.png"):
        write(write_image(tmp_path / name).with_suffix(".txt"), "0 0.5 0.5 0.2 0.2")
    assert len(load_dataset(tmp_path).splits["train"]) == 3


def test_flat_scans_with_labels_of_their_own_are_images(tmp_path):
    for name in ("label_1", "photo_1"):
        save(tmp_path / f"{name}.png", CLASSES)
        write(tmp_path / f"{name}.txt", "0 0.5 0.5 0.2 0.2")
    assert len(load_dataset(tmp_path).splits["train"]) == 2


def test_labelmes_folder_for_each_image_is_read_without_its_drawing(tmp_path):
    for name, values, names in (("a", (1, 2, 1), "cat\ndog"), ("b", (1,), "dog")):
        write_image(tmp_path / f"{name}_json/img.png")
        write_image(tmp_path / f"{name}_json/label_viz.png")
        save(tmp_path / f"{name}_json/label.png", with_palette(painted(*values), VOC_COLOURS))
        write(tmp_path / f"{name}_json/label_names.txt", f"_background_\n{names}\n")
    dataset = load_dataset(tmp_path)
    assert (objects(dataset), objects(dataset, index=1), dataset.problems) == (PETS, [("dog", FIRST)], [])


def test_a_config_finds_its_masks_in_the_datasets_folder_and_no_others(tmp_path):
    for name in ("pets", "cars"):
        for split in ("train", "val"):
            write_image(tmp_path / f"datasets/{name}/images/{split}/a.jpg")
            save(tmp_path / f"datasets/{name}/drawn_by_hand/{split}/a.png", CLASSES if name == "pets" else painted(9))
    text = "path: pets\ntrain: images/train\nval: images/val\nmasks_dir: drawn_by_hand\nnames: [background, cat, dog]"
    for config in ("pets.yaml", "configs/pets.yaml"):
        dataset = load_dataset(write(tmp_path / config, text))
        assert (objects(dataset), objects(dataset, "val"), dataset.problems) == (PETS, PETS, [])


def test_a_coloured_copy_of_a_mask_adds_no_classes(tmp_path):
    write_image(tmp_path / "leftImg8bit/ulm_1_leftImg8bit.png")
    save(tmp_path / "gtFine/ulm_1_gtFine_labelIds.png", painted(26, 24))
    save(tmp_path / "gtFine/ulm_1_gtFine_instanceIds.png", painted(26001, 24001, dtype=np.uint16))
    save(tmp_path / "gtFine/ulm_1_gtFine_color.png", COLOURS[painted(1, 2)])
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, objects(dataset)) == (["24", "26"], [("26", FIRST), ("24", SECOND)])


def test_an_export_without_its_images_names_them_as_missing(tmp_path):
    expected = write_segmentation(tmp_path)
    for image in list(tmp_path.rglob("*.jpg")):
        image.unlink()
    dataset = load_dataset(tmp_path)
    assert (objects(dataset), kinds(check_dataset(dataset))) == (expected, ["missing-image"] * 2)


def test_masks_in_a_folder_of_any_name_are_found_if_there_are_no_other_labels(tmp_path):
    write_image(tmp_path / "图片/a.jpg")
    save(tmp_path / "掩码/a.png", CLASSES)
    write(tmp_path / "classes.txt", "cat\ndog")
    assert objects(load_dataset(tmp_path)) == objects(load_dataset(tmp_path, format="masks")) == PETS


def test_black_objects_on_white_are_doubted_and_a_label_map_settles_it(tmp_path):
    assert "unclear-masks" in kinds(load(tmp_path, 255 - painted(255)).problems)
    write(tmp_path / "classes.txt", "0 object\n255 background\n")
    dataset = load_dataset(tmp_path)
    assert (objects(dataset), dataset.problems) == ([("object", FIRST)], [])


@pytest.mark.parametrize("colour", [(255, 255, 255), (250, 50, 83)])
def test_a_black_ground_need_not_come_first_in_a_palette(tmp_path, colour):
    picture = with_palette(1 - painted(1), np.uint8([colour, (0, 0, 0)]))
    assert objects(load(tmp_path, picture)) == [("object", FIRST)]


@pytest.mark.parametrize("names", [("image_1", "label_1"), ("shirt", "shirt_m"), ("page", "page_color")])
def test_a_drawing_that_the_labels_name_is_an_image_though_it_is_named_like_a_mask(tmp_path, names):
    for name in names:
        save(tmp_path / f"drawings/{name}.png", COLOURS[CLASSES])
    rows = "".join(f"{name}.png,cat,4,6,20,18\n" for name in names)
    dataset = load_dataset(write(tmp_path / "boxes.csv", f"filename,class,xmin,ymin,xmax,ymax\n{rows}"))
    assert dataset.splits["train"].file_names == [str(tmp_path / "drawings" / f"{name}.png") for name in names]
    assert not dataset.problems
