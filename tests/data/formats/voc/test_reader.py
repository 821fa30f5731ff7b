import pytest
from label_files import SCENES, Scene, kinds, scenes_of, voc_text, write, write_image, write_voc

from memdet import load_dataset
from memdet.errors import DataError


def load_edited(root, old, new):
    write_image(root / "a.png")
    assert old in voc_text(SCENES[0])
    return load_dataset(write(root / "a.xml", voc_text(SCENES[0]).replace(old, new, 1)).parent)


@pytest.mark.parametrize(
    ("old", "new", "problems"),
    [
        ("<xmin>4<", "<xmin> 4.0\n<", []),
        ("<xmin>4<", "<xmin>4,0<", []),
        ("<xmin>4</xmin>", "<XMin>4</XMin>", []),
        ("<annotation>", '\n<?xml version="1.0" encoding="GB2312"?><annotation xmlns="urn:x">', []),
        ("a.png", "C:\\Users\\Zoë\\before renaming.jpg", []),
        ("<name>cat</name>", "<part><name>ear</name><bndbox><xmin>9</xmin></bndbox></part><name> cat </name>", []),
        (
            "<xmin>4</xmin><ymin>6</ymin><xmax>20</xmax>",
            "<xmin>20</xmin><ymin>6</ymin><xmax>4</xmax>",
            ["reversed-box"],
        ),
        ("<width>40</width><height>30</height>", "<width>0</width><height>0</height>", ["size-from-image"]),
        ("<size><width>40</width><height>30</height></size>", "", ["size-from-image"]),
    ],
)
def test_spellings_and_slips_give_the_clean_record(tmp_path, old, new, problems):
    dataset = load_edited(tmp_path, old, new)
    assert (scenes_of(dataset), kinds(dataset.problems)) == (SCENES[:1], problems)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<xmin>10<", "<xmin>1,250<", "line 4: <xmin> is '1,250'"),
        ("<name>dog</name>", "", "line 4: the class name is missing"),
        ("<name>dog", "<name>R&D", "line 4: this is not valid XML"),
        ("<name>dog</name>", "<name>dog</name><robndbox/>", "line 4: <cx> is missing"),
    ],
)
def test_an_unreadable_object_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(DataError, match=rf"a\.xml, {message}"):
        load_edited(tmp_path, old, new)


def test_a_declared_code_page_is_honoured(tmp_path):
    text = '<?xml version="1.0" encoding="GBK"?>' + voc_text(Scene("a", objects=[("汽车", [1, 2, 3, 4], None)]))
    assert load_dataset(write(tmp_path / "a.xml", text.encode("gbk"))).classes == ["汽车"]


def test_trainval_adds_only_what_no_other_list_has(tmp_path):
    lists = write_voc(tmp_path) / "ImageSets" / "Main"
    write(lists / "trainval.txt", "a\nb\nc\n")
    assert scenes_of(load_dataset(tmp_path)) == SCENES
    (lists / "train.txt").unlink()
    assert scenes_of(load_dataset(tmp_path)) == SCENES


def test_lists_may_hold_paths_and_what_they_omit_is_reported(tmp_path):
    write(write_voc(tmp_path) / "ImageSets" / "Main" / "train.txt", "D:\\set\\JPEGImages\\A.png\n")
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), kinds(dataset.problems)) == ([SCENES[0], SCENES[2]], ["not-in-a-split"])


def test_an_image_without_a_file_is_left_out_aloud_and_an_empty_file_is_background(tmp_path):
    for scene in (SCENES[0], Scene("empty"), Scene("unlabelled")):
        write_image(tmp_path / f"{scene.name}.png")
        if scene.name != "unlabelled":
            write(tmp_path / f"{scene.name}.xml", voc_text(scene))
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), kinds(dataset.problems)) == ([SCENES[0], Scene("empty")], ["unlabelled-image"])


def test_a_list_of_names_orders_the_classes(tmp_path):
    write(write_voc(tmp_path) / "labelmap.txt", "# label:color\nbackground:0,0,0::\ndog:1,2,3::\ncat:3,2,1::\n")
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, scenes_of(dataset)) == (["dog", "cat"], SCENES)


def test_a_deleted_object_is_not_there_and_an_ignored_one_is_a_crowd(tmp_path):
    dataset = load_edited(tmp_path, "<name>dog</name>", "<name>dog</name><deleted>1</deleted>")
    assert (dataset.classes, len(dataset.splits["train"].boxes)) == (["cat"], 1)
    dataset = load_edited(tmp_path, "<name>dog</name>", "<name>dog</name><deleted>0</deleted><ignore>True</ignore>")
    assert dataset.splits["train"].crowd.tolist() == [False, True]


def test_cvats_attribute_marks_a_region_to_ignore(tmp_path):
    mark = "<attributes><attribute><name>ignore</name><value>True</value></attribute></attributes></object>"
    text = voc_text(Scene("a", objects=[("cat", [1, 2, 3, 4], None)] * 2)).replace("</object>", mark, 1)
    assert load_dataset(write(tmp_path / "a.xml", text)).splits["train"].ignored.tolist() == [True, False]


def test_as_listed_keeps_a_class_whose_objects_are_all_deleted(tmp_path):
    text = voc_text(Scene("a", objects=[("dog", [1, 2, 3, 4], None), ("cat", [1, 2, 3, 4], None)]))
    path = write(tmp_path / "a.xml", text.replace("</object>", "<deleted>1</deleted></object>", 1))
    dataset = load_dataset(path, class_list="as-listed")
    assert (dataset.classes, dataset.splits["train"].class_ids.tolist()) == (["cat", "dog"], [0])
