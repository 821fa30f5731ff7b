import pytest
from label_files import SCENES, WRITERS, Scene, coco_content, kinds, scenes_of, voc_text, write, write_image
from tool_exports import EXPORTS, cvat_text, studio_task

from memdet import load_dataset
from memdet.errors import DataError

DAMAGE = {"empty": lambda data: b"", "zeros": lambda data: bytes(len(data)), "cut": lambda data: data[:30]}


def first_label_file(root):
    return min(path for path in root.rglob("*") if path.suffix in (".json", ".xml", ".csv"))


@pytest.mark.parametrize("format", sorted({*WRITERS, *EXPORTS} - {"yolo"}))
@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_label_file_stops_every_reader(tmp_path, format, how):
    whole = first_label_file((WRITERS | EXPORTS)[format](tmp_path))
    name = "more" if format != "csv" else f"{whole.stem}_2"
    write(whole.with_stem(name), DAMAGE[how](whole.read_bytes()))
    with pytest.raises(DataError, match=rf"{name}\.(json|xml|csv)"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("format", sorted({*WRITERS, *EXPORTS} - {"yolo"}))
def test_a_whole_file_of_something_else_is_only_named(tmp_path, format):
    whole = first_label_file((WRITERS | EXPORTS)[format](tmp_path))
    contents = {".json": '{"lens": 35}', ".xml": "<lens>35</lens>", ".csv": "lens,35\n"}
    write(whole.with_stem("camera"), contents[whole.suffix])
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), kinds(dataset.problems)) == (SCENES, ["ignored-file"])


@pytest.mark.parametrize(
    ("labels", "other"),
    [("train.json", "images/0001.json"), ("boxes.json", "val_predictions.json"), ("boxes.json", "train/0001.json")],
)
def test_notes_on_images_and_predictions_are_not_taken_for_damaged_labels(tmp_path, labels, other):
    write(tmp_path / labels, coco_content(SCENES[:1]))
    write(tmp_path / other, [{"score": 0.5}])
    assert kinds(load_dataset(tmp_path).problems) == ["ignored-file"]


def load_batches(root, old, new):
    write(root / "batch_a.json", coco_content(SCENES[:1]))
    content = coco_content(SCENES[1:2])
    entries = content.pop(old)
    write(root / "batch_b.json", content | ({new: entries} if new else {}))
    return load_dataset(root)


@pytest.mark.parametrize(
    ("old", "new"),
    [("annotations", "annotation"), ("annotations", "Anotations"), ("images", "image"), ("categories", "category")],
)
def test_a_misspelt_list_of_coco_is_read(tmp_path, old, new):
    assert scenes_of(load_batches(tmp_path, old, new)) == SCENES[:2]


@pytest.mark.parametrize(
    ("new", "message"), [("boxes", "'boxes' looks like them"), (None, "keys 'images', 'categories'")]
)
def test_coco_without_annotations_is_never_background(tmp_path, new, message):
    with pytest.raises(DataError, match=rf"batch_b\.json: the file has no `annotations`.*{message}"):
        load_batches(tmp_path, "annotations", new)


def test_a_misspelt_tag_or_key_is_quoted_in_other_formats(tmp_path):
    scene = Scene("a", objects=SCENES[0].objects)
    task = studio_task(scene)
    task["annotations"][0]["results"] = task["annotations"][0].pop("result")
    second = cvat_text(SCENES[1:2]).split("\n", 1)[1].replace("image", "images")
    files = {
        "<objects>": ("a.xml", voc_text(scene).replace("object>", "objects>")),
        "<images>": ("a.xml", cvat_text([scene]).replace("</annotations>\n", second)),
        "'results'": ("tasks.json", [task]),
        "'shape'": ("a.json", {"shape": [], "imagePath": "a.png"}),
    }
    for number, (quoted, (name, content)) in enumerate(files.items()):
        write_image(tmp_path / str(number) / "a.png")
        write(tmp_path / str(number) / name, content)
        with pytest.raises(DataError, match=quoted):
            load_dataset(tmp_path / str(number))
