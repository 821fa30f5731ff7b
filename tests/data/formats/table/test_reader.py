import pytest
from label_files import SCENES, Scene, kinds, scenes_of, write, write_image
from tool_exports import csv_text, write_csv

from memdet import load_dataset
from memdet.errors import DataError

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
CLEAN = HEADER + "a.png,café,4.5,6,20,18\n"
SAVED_AS = {
    "clean": CLEAN,
    "order, case and synonyms": "X Max,Y Max,Label,X Min,Y Min,Image Path\n20,18,café,4.5,6,C:\\old\\a.png\n",
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("4.5", "4,5"),
    "three decimals": CLEAN.replace(",", ";").replace("4.5", "4,500").replace(";6;", ";6,0;"),
    "quoted decimal commas": CLEAN.replace("4.5", '"4,5"'),
    "tabs in UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "BOM and a sep line": ("sep=|\n" + CLEAN.replace(",", "|")).encode("utf-8-sig"),
    "a title and empty rows": "My boxes,,,,,\n,,,,,\n\n" + CLEAN.replace("\n", "\r,,,,,\r"),
    "padding and an index": ", filename, class, xmin (px), ymin (px), xmax (px), ymax (px),\n"
    "0, a.png, café , 4.5, 6, 20, 18,\n",
    "units, a total and a note": HEADER + ",,px,px,px,px\na.png,café,4.5,6,20,18\nTotal,,4.5,6,20,18\nChecked in May\n",
    "two files joined": HEADER + CLEAN,
    "an id beside the name": "image_id,file,class_id,class_name,x1,y1,x2,y2\n7,a.png,0,café,4.5,6,20,18\n",
    "a number and its name": "file,class,name,type,xmin,ymin,xmax,ymax\na.png,0,café,photo,4.5,6,20,18\n",
    "no suffix": "image_id,name,left,top,right,bottom\na,café,4.5,6,20,18\n",
    "the box's size too": "filename,class,width,height,xmin,ymin,xmax,ymax\na.png,café,15.5,12,4.5,6,20,18\n",
    "corner and size": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
    "café,4.5,6,15.5,12,a.png,40,30\n",
    "the box's size beside the image's": "file,cell_type,box_left,box_top,box_width,box_height,width,height\n"
    "a.png,café,4.5,6,15.5,12,40,30\n",
    "TensorFlow's with no header": "a.png,40,30,café,4.5,6,20,18\n",
    "makesense.ai's with no header": "café,4.5,6,15.5,12,a.png,40,30\n",
    "a row that says there is nothing": CLEAN + "a.png,No finding,,,,\n",
    "centre and size": "image,label,x_center,y_center,w,h\na.png,café,12.25,12,15.5,12\n",
    "fractions": HEADER + "a.png,café,0.1125,0.2,0.5,0.6\n",
    "percent in the titles": "file,class,xmin (%),ymin (%),xmax (%),ymax (%)\na.png,café,11.25,20,50,60\n",
    "percent as a word": "file,class,left_pct,top_pct,width_pct,height_pct\na.png,café,11.25,20,38.75,40\n",
    "percent in a row of units": HEADER + ",,%,%,%,%\na.png,café,11.25,20,50,60\n",
    "percent in the cells": HEADER + "a.png,café,11.25%,20%,50 %,60%\n",
    "pixels in the cells": HEADER + "a.png,café,4.5px,6px,20 px,18 px\n",
    "a note of two lines": HEADER.replace("\n", ",note\n") + 'a.png,café,4.5,6,20,18,"dark,\nwet"\n',
    "RetinaNet": "\na.png,4.5,6,20,18,café\n",
}


def load(root, content):
    write_image(root / "images" / "a.png")
    write(root / "boxes.csv", content)
    return load_dataset(root)


@pytest.mark.windows
@pytest.mark.parametrize("how", SAVED_AS)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, how):
    dataset = load(tmp_path, SAVED_AS[how])
    assert (scenes_of(dataset), dataset.problems) == ([Scene("a", objects=[("café", [4.5, 6, 20, 18], None)])], [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,label,x,y,w,h\na.png,cat,4,6,9,9\n", "line 1: x and y could be a box's top left corner or its centre"),
        ("a.png,4,6,20,18,0\n", "needs a header"),
        ('file,xmin,ymin,xmax,ymax,class\na.png,1,2,3,4,"cat\na.png,2,3,4,5,dog\n', "line 2: a quote is left open"),
        (HEADER.replace("\n", ",note\n") + 'a.png,cat,1,2,3,4,"6\na.png,dog,2,3,4,5,7"\n', "line 2: a quote is left"),
        (CLEAN + '"a.png,dog,1,2,3,4', "line 3: a quote is left open"),
        (CLEAN.replace("xmin", "xmin (%)"), "line 1: only some of the boxes' numbers are marked as percent"),
        (CLEAN.replace("xmin", "xmin (mm)"), "line 1: 'xmin .mm.' is not in pixels"),
        ("a.png,14,16,5,5,cat\n", "needs a header"),
        (HEADER + "a.png,cat,4,5,6,20,18\n", "line 2: the row has more than 6 cells"),
        (CLEAN + ",dog,1,2,3,4\n", "line 3: the row names no image"),
        (CLEAN + "a.png,dog,1,2,,4\n", "line 3: xmax is ''"),
        (CLEAN + "a.png,,1,2,3,4\n", "line 3: the class name is ''"),
        (HEADER.replace(",", ";") + "a.png;cat;4;6;1.250;18\n", "1.250, which can be read in two ways"),
        (HEADER + 'a.png,cat,4,6,"1,250",18\n', "xmax is '1,250'"),
        ("filename,class,label,xmin,ymin,xmax,ymax\na.png,cat,pet,4,6,9,9\n", "could both be the class"),
        ("filename,animal,xmin,ymin,xmax,ymax\na.png,cat,4,6,9,9\n", "If 'animal' is that"),
        ("filename,class,xmin,ymin,xmax,ymax,angle\na.png,cat,4,6,9,9,30\n", "line 2: this is an oriented box"),
        ("filename,class,score,xmin,ymin,xmax,ymax\na.png,cat,0.9,4,6,9,9\n", "holds predictions"),
    ],
)
def test_a_table_that_can_be_read_in_two_ways_or_in_none_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=f"boxes.csv.*{message}"):
        load(tmp_path, content)


def test_a_numbered_class_is_not_passed_over_for_another_column_of_words(tmp_path):
    assert load(tmp_path, "path,name,class,type,xmin,ymin,xmax,ymax\na.png,a,3,photo,4,6,9,9\n").classes == ["3"]


def test_predictions_beside_the_labels_are_not_labels(tmp_path):
    write(
        write_csv(tmp_path) / "train" / "detections.csv", HEADER.replace("\n", ",score\n") + "a.png,fox,1,1,5,5,0.9\n"
    )
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), dataset.problems) == (SCENES, [])


def test_tensorflows_files_for_each_split_lie_beside_the_whole_table(tmp_path):
    for name, scenes in (("pet", SCENES), ("train", SCENES[:2]), ("val", SCENES[2:])):
        write(tmp_path / "data" / f"{name}_labels.csv", csv_text(scenes))
    assert scenes_of(load_dataset(tmp_path)) == SCENES


def test_a_column_gives_the_split_and_a_table_without_classes_has_one(tmp_path):
    dataset = load(tmp_path, "image,xmin,ymin,xmax,ymax,Split\na.png,1,2,3,4,TRAIN\nb.png,1,2,3,4,valid\n")
    assert (list(dataset.splits), dataset.classes) == (["train", "val"], ["object"])
    assert kinds(dataset.problems) == ["unnamed-classes"]


def test_columns_mark_rows_as_crowds_ignored_or_deleted(tmp_path):
    marks = ["0,0,0", "1,0,0", "0,TRUE,0", "0,0,1"]
    rows = "".join(f"a.png,cat,{at},1,9,9,{mark}\n" for at, mark in enumerate(marks))
    write_image(tmp_path / "a.png")
    write(tmp_path / "boxes.csv", HEADER.replace("\n", ",is_crowd,Ignore,deleted\n") + rows)
    records = load_dataset(tmp_path).splits["train"]
    assert (records.crowd.tolist(), records.ignored.tolist()) == ([False, True, True], [False, False, True])


@pytest.mark.parametrize("title", ["score", "pred_score", "Confidence Score"])
def test_a_table_of_detections_on_its_own_is_not_labels(tmp_path, title):
    write_image(tmp_path / "a.png")
    write(tmp_path / "detections.csv", HEADER.replace("\n", f",{title}\n") + "a.png,cat,1,1,5,5,0.9\n")
    with pytest.raises(DataError, match="holds predictions"):
        load_dataset(tmp_path)


def load_splits(root, title, *cells, **options):
    """Two rows for a.png, and then two for b.png."""
    rows = [f"{name}.png,cat,{at},1,9,9,{cell}\n" for at, (name, cell) in enumerate(zip("aabb", cells, strict=True))]
    for name in "ab":
        write_image(root / f"{name}.png")
    write(root / "boxes.csv", HEADER.replace("\n", f",{title}\n") + "".join(rows))
    return load_dataset(root, **options)


def counts(dataset):
    return {split: records.object_counts.tolist() for split, records in dataset.splits.items()}


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("split", ("train", "", "test", "")),
        ("split", ("", "train", "-", "test")),
        ("Split", ("Train", "train.", "ｔｅｓｔ", "Test set")),
        ("partition", ("train", "train", "test", "test")),
        ("fold", ("train", "train", "test", "test")),
        ("purpose", ("training", "", "testing", "")),
        ("is_test", ("0", "0", "1", "1")),
    ],
)
def test_an_image_keeps_all_its_boxes_however_its_split_is_written(tmp_path, title, cells):
    dataset = load_splits(tmp_path, title, *cells)
    assert (counts(dataset), dataset.problems) == ({"train": [2], "test": [2]}, [])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("train", "train", "tset", "test"), "line 4: split is 'tset', which is no split"),
        (("train", "val", "val", "val"), "line 3: a.png is in val here, but in train on line 2"),
        (("0", "0", "2", "2"), "line 2: split is '0', which does not say"),
    ],
)
def test_an_unclear_split_is_refused_with_its_line(tmp_path, cells, message):
    with pytest.raises(DataError, match=message):
        load_splits(tmp_path, "split", *cells)
    assert counts(load_splits(tmp_path, "split", *cells, splits="none")) == {"train": [2, 2]}


def test_numbered_folds_all_train_and_it_is_said(tmp_path):
    dataset = load_splits(tmp_path, "fold", "0", "0", "1", "1")
    assert (counts(dataset), kinds(dataset.problems)) == ({"train": [2, 2]}, ["unclear-split"])
