import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from label_files import SCENES, TRIANGLE, Scene, coco_content, write, write_coco, write_image, write_voc, write_yolo
from PIL import Image
from pycocotools import mask as coco_mask

from memdet import load_dataset, read_image
from memdet.data.annotations.masks import segmentation_to_crop
from memdet.data.prepare import prepare_data, small_object_warning
from memdet.errors import ConfigError, DataError

CAT = ("cat", [4, 6, 20, 18], None)
TWENTY = [Scene(f"photo{number}", objects=[CAT]) for number in range(20)]


def names(data, split):
    return {Path(path).stem for path in data.splits[split].file_names}


def said(data, words):
    return any(words in note for note in data.notes)


def test_the_figures_are_the_datas_own(tmp_path):
    data = prepare_data(write_coco(tmp_path))
    assert (data.source, data.classes, data.has_masks) == (str(tmp_path), ["cat", "dog"], False)
    assert (data.most_objects, Path(data.densest_file).name, data.typical_long_side) == (2, "a.png", 45)
    assert data.notes == ["The labels are boxes, with no masks."]


def test_the_held_out_share_depends_only_on_the_images_names(tmp_path):
    data = prepare_data(write_coco(tmp_path / "here", TWENTY))
    assert (len(names(data, "val")), len(names(data, "train") | names(data, "val"))) == (4, 20)
    assert said(data, "4 of the 20 training images are held out")
    assert names(prepare_data(write_voc(tmp_path / "there", TWENTY[::-1])), "val") == names(data, "val")
    grown = prepare_data(write_yolo(tmp_path / "grown", [*TWENTY, Scene("new", objects=[CAT])]))
    assert len(names(grown, "val") & names(data, "val")) >= 3


def test_holding_out_keeps_every_class_in_training_and_copies_of_a_photo_together(tmp_path):
    scenes = [replace(scene, name=f"{scene.name}_jpg.rf.{copy}") for scene in TWENTY[:5] for copy in ("a1", "b2")]
    rare = [Scene(f"rare{name}", objects=[(name, CAT[1], None)]) for name in "uvwxyz"]
    data = prepare_data(write_voc(tmp_path, scenes + rare), val_fraction=0.4)
    assert len(set(data.splits["train"].class_ids)) == 7
    assert not {name[:6] for name in names(data, "val")} & {name[:6] for name in names(data, "train")}


@pytest.mark.parametrize(("count", "fraction"), [(1, 0.2), (5, 0)])
def test_with_nothing_to_hold_out_it_validates_on_the_training_images_and_says_so(tmp_path, count, fraction):
    data = prepare_data(write_coco(tmp_path, TWENTY[:count]), val_fraction=fraction)
    assert data.splits["val"] == data.splits["train"]
    assert said(data, "validating on the training images")


def test_bad_images_are_named_all_at_once_and_skipping_is_a_counted_choice(tmp_path):
    folder = write_coco(tmp_path, TWENTY[:6] + SCENES[2:]) / "images" / "train"
    (folder / "photo0.png").unlink()
    write(folder / "photo1.png", b"")
    write(folder / "photo2.png", write_image(folder / "photo2.png", format="JPEG").read_bytes()[:-200])
    write_image(folder / "photo3.png", 64, 64)
    with pytest.raises(
        DataError, match=r"(?s)photo0.*photo1.*empty.*photo2.*truncated.*photo3.*64x64.*skip_bad_images"
    ):
        prepare_data(tmp_path)
    data = prepare_data(tmp_path, skip_bad_images=True)
    assert names(data, "train") == {"photo4", "photo5"}
    assert said(data, "Images that cannot be read (2), skipped")
    assert len(prepare_data(tmp_path, verify_images=False).splits["train"]) == 6
    shutil.rmtree(folder)
    with pytest.raises(DataError, match="no training images"):
        prepare_data(tmp_path, skip_bad_images=True)


def test_a_resized_image_and_a_copy_in_two_splits_are_reported(tmp_path):
    images = write_coco(tmp_path) / "images"
    write_image(images / "train" / "b.png", 100, 40)
    shutil.copy(images / "train" / "a.png", images / "val" / "c.png")
    data = prepare_data(tmp_path)
    assert said(data, "b.png: the file is 100x40, and its labels were made for 50x20")
    assert said(data, f"c.png: it is in val, and identical to {images / 'train' / 'a.png'} in train")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_made_without_the_exif_rotation_are_turned_onto_the_upright_image(tmp_path, orientation):
    painted, tags = np.zeros((30, 40), np.uint8, order="F"), Image.Exif()
    painted[6:18, 4:8] = painted[6:9, 4:20] = 1
    tags[0x0112] = orientation
    Image.fromarray(painted * 255).save(tmp_path / "a.png", exif=tags)
    content = coco_content([Scene("a", objects=[CAT, ("dog", CAT[1], [4, 6, 20, 6, 20, 9, 8, 9, 8, 18, 4, 18])])])
    content["annotations"][0]["segmentation"] = {
        "size": [30, 40],
        "counts": coco_mask.encode(painted)["counts"].decode(),
    }
    [record] = prepare_data(write(tmp_path / "labels.json", content)).splits["train"]
    upright = read_image(tmp_path / "a.png")[..., 0] > 0
    assert (record["height"], record["width"], len(record["annotations"])) == (40, 30, 2)
    for annotation in record["annotations"]:
        x0, y0, x1, y1 = map(int, annotation["bbox"])
        crop = segmentation_to_crop(annotation["segmentation"], 40, 30)
        assert (crop.left, crop.top, crop.pixels.sum()) == (x0, y0, upright.sum())
        assert np.array_equal(crop.pixels, upright[y0:y1, x0:x1])


def test_mostly_crowd_stops_training_and_offers_the_switch(tmp_path):
    content = coco_content(SCENES[:2])
    for entry in content["annotations"][1:]:
        entry["iscrowd"] = 1
    write(write_coco(tmp_path) / "annotations" / "instances_train.json", content)
    with pytest.raises(DataError, match=r"2 of 3 objects in train.*dataloader\.dataset\.crowd=objects"):
        prepare_data(tmp_path)
    assert prepare_data(tmp_path, crowd="objects").splits["train"].crowd.tolist() == [False] * 3
    assert said(prepare_data(tmp_path, crowd="ignore"), "2 of 3 objects in train have iscrowd=1")


@pytest.mark.parametrize(("masked", "has_masks", "note"), [(3, True, "3 of 4 training"), (1, False, "Only 1 of 4")])
def test_masks_are_trained_if_half_of_the_objects_have_one(tmp_path, masked, has_masks, note):
    objects = [("cat", [n, 6, 20, 18], TRIANGLE if n < masked else None) for n in range(4)]
    data = prepare_data(write_coco(tmp_path, [Scene("a", objects=objects)]))
    assert data.has_masks == has_masks
    assert said(data, note)


def test_empty_boxes_go_and_background_images_stay_and_both_are_counted(tmp_path):
    scenes = [*SCENES, Scene("sky"), Scene("dot", objects=[("cat", [5, 5, 5, 5], None)])]
    data = prepare_data(write_voc(tmp_path, scenes))
    assert data.splits["train"].object_counts.tolist() == [2, 1, 0, 0]
    assert said(data, "left out of training (1)")
    assert said(data, "2 of 4 training images have no object")


def test_small_objects_are_counted_at_the_input_size(tmp_path):
    records = load_dataset(write_coco(tmp_path)).splits["train"]  # sides of 13.9, 21.9 and 14.1
    assert small_object_warning(records, lambda height, width: (height, width)) is None
    warning = small_object_warning(records, lambda height, width: (height // 2, width // 2))
    assert warning.startswith("67% of the objects (2 of 3) are under 8 pixels")


@pytest.mark.parametrize(
    "option", [{"val_fraction": 20}, {"format": "cocoa"}, {"crowd": True}, {"skip_bad_images": "no"}]
)
def test_an_impossible_option_is_named_by_its_config_key(tmp_path, option):
    with pytest.raises(ConfigError, match=rf"dataloader\.dataset\.{next(iter(option))}"):
        prepare_data(tmp_path, **option)
