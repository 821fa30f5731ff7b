import math

import numpy as np
import pytest
from label_files import kinds, write
from pycocotools import mask as coco_mask

from memdet import load_dataset
from memdet.errors import DataError


def load(root, shapes, **options):
    text = f'<annotations>\n<image name="a.png" width="40" height="30">\n{shapes}</image></annotations>'
    return load_dataset(write(root / "annotations.xml", text), **options)


def objects(dataset):
    return dataset.splits["train"][0]["annotations"]


def test_a_mask_is_read_along_the_rows_of_its_window(tmp_path):
    [entry] = objects(load(tmp_path, '<mask label="a" rle="0, 4, 2" left="5" top="7" width="3" height="2"/>'))
    expected = np.zeros((30, 40))
    expected[7, 5:8] = expected[8, 5] = 1
    assert entry["bbox"] == [5, 7, 8, 9] and (coco_mask.decode(entry["segmentation"]) == expected).all()


def test_a_turned_ellipse_has_its_own_box_and_area(tmp_path):
    [entry] = objects(load(tmp_path, '<ellipse label="a" cx="20" cy="15" rx="10" ry="4" rotation="90"/>'))
    assert entry["bbox"] == pytest.approx([16, 5, 24, 25])
    assert entry["area"] == pytest.approx(math.pi * 40, rel=0.01)


def test_grouped_polygons_are_one_object_and_tags_and_hidden_shapes_are_none(tmp_path):
    shapes = (
        '<polygon label="a" group_id="1" points="1,1;5,1;5,5"/><polygon label="a" group_id="1" points="9,9;12,9;9,14"/>'
    )
    shapes += '<tag label="day"/><box label="b" outside="1" xtl="1" ytl="1" xbr="2" ybr="2"/>'
    dataset = load(tmp_path, shapes)
    [entry] = objects(dataset)
    assert (dataset.classes, entry["bbox"], len(entry["segmentation"])) == (["a"], [1, 1, 12, 14], 2)


def test_lines_are_refused_until_the_format_is_named(tmp_path):
    box = '<box label="a" xtl="15" ytl="10" xbr="25" ybr="20" rotation="{}"/>\n'
    assert objects(load(tmp_path, box.format(270)))[0]["bbox"] == pytest.approx([15, 10, 25, 20])
    shapes = box.format(45) + '<polyline label="lane" points="1,1;5,5"/>'
    with pytest.raises(DataError, match=r"line 4: the file has lines"):
        load(tmp_path, shapes)
    dataset, reach = load(tmp_path, shapes, format="cvat"), 5 * math.sqrt(2)
    assert [entry["bbox"] for entry in objects(dataset)] == [
        pytest.approx([20 - reach, 15 - reach, 20 + reach, 15 + reach])
    ]
    assert kinds(dataset.problems) == ["read-as-plain"]


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ('rle="1, 2" width="3" height="2"', "do not add up"),
        ('rle="0, 9000000" width="3000" height="3000"', "does not fit"),
    ],
)
def test_a_damaged_mask_is_named_by_its_line(tmp_path, mask, cause):
    with pytest.raises(DataError, match=f"line 3: .*{cause}"):
        load(tmp_path, f'<mask label="a" left="0" top="0" {mask}/>')
