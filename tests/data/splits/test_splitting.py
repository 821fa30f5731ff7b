import json
import shutil

import pytest
from footage import add, add_with_object, scene, stems
from PIL import Image

import memdet
from memdet.cli import main
from memdet.data.prepare import prepare_data
from memdet.errors import DataError


def photos(root, *names, row="0 0.4 0.4 0.4 0.4"):
    for name in names:
        add(root, name, scene(name), row)
    return root


def said(data, *words):
    return any(all(word in note for word in words) for note in data.notes)


@pytest.mark.parametrize("split", ["val", "test"])
def test_images_with_a_training_images_pixels_are_not_scored(tmp_path, split):
    photos(tmp_path, "train/a.jpg", "train/b.png", "val/v", "test/t")
    large = add(tmp_path, "train/c.jpg", scene("c").resize((640, 384)))  # which is decoded smaller
    add(tmp_path, f"{split}/bytes.jpg", scene("train/a.jpg"))
    add(tmp_path, f"{split}/format.bmp", scene("train/b.png"))
    with Image.open(large) as decoded:
        add(tmp_path, f"{split}/converted.png", decoded)

    data = prepare_data(tmp_path)
    assert [stems(data, name) for name in ("train", "val", "test")] == [["a", "b", "c"], ["v"], ["t"]]
    assert said(data, "3 of the 4", "left out") and not data.on_training_images
    assert len(prepare_data(tmp_path, group_copies=False).splits[split]) == 4


def test_look_alikes_are_scored_and_named_in_pairs(tmp_path):
    photos(tmp_path, "train/sofa", "train/stairs", "train/p_jpg.rf.1a.jpg", "val/garden", "val/p_jpg.rf.2b.jpg")
    add(tmp_path, "val/upload", scene("train/sofa").resize((80, 48)), quality=60)
    add_with_object(tmp_path, "val/visitor", scene("train/stairs"), 20, 20, 16)

    data = prepare_data(tmp_path)
    [note] = [note for note in data.notes if "looks like" in note]
    _, first, second = note.splitlines()
    assert "rf.2b" in first and "rf.1a" in first and "upload" in second and "sofa" in second
    assert len(data.splits["val"]) == 4


def test_a_video_whose_frames_are_in_two_splits_is_named_once(tmp_path):
    photos(tmp_path, "train/a_mp4-1", "train/a_mp4-2", "val/a_mp4-3", "val/a_mp4-4", "val/b_mp4-1")
    assert said(prepare_data(tmp_path), "(1)", "a_mp4-4", "same video as", "a_mp4-2")


@pytest.mark.parametrize("how", ["copies", "val_fraction", "one scene"])
def test_where_only_training_images_can_be_scored_check_says_so(tmp_path, how, capsys):
    root = photos(tmp_path / "data", "train/a")
    add(root, "val/b" if how == "copies" else "train/b", scene("b" if how == "val_fraction" else "train/a"))
    keys = ["dataloader.dataset.val_fraction=0"] if how == "val_fraction" else []
    assert main(["check", str(root), "--json", *keys]) == 0
    scoring = json.loads(capsys.readouterr().out)["scoring"]
    assert scoring["on_training_images"] == ["val"] and "too high" in scoring["notes"][0]


def test_check_lists_the_images_that_training_holds_out(tmp_path, capsys):
    root = photos(tmp_path / "data", *"abcdefghij")
    main(["check", str(root), "--json"])
    assert json.loads(capsys.readouterr().out)["scoring"]["held_out"] == prepare_data(root).splits["val"].file_names


def test_val_data_gives_the_validation_split_with_its_classes_matched_by_name(tmp_path, monkeypatch, capsys):
    photos(tmp_path / "march", "train/a", "train/b", "val/old", "test/t")
    photos(tmp_path / "april", "c", "d")
    (tmp_path / "april/classes.txt").write_text("dog\ncat\n", encoding="utf-8")
    monkeypatch.chdir(tmp_path)

    data = prepare_data("march", val_data="april")
    assert [stems(data, name) for name in ("train", "val", "test")] == [["a", "b"], ["c", "d"], ["t"]]
    assert (data.classes, data.splits["val"].class_ids.tolist()) == (["cat", "dog"], [1, 1])
    assert data.options.val_data == str(tmp_path / "april") and said(data, "own 1 val images are not used")
    assert main(["check", "march", "--val-data", "april", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["splits"]["val"]["images"] == 2


def test_val_data_inside_the_datas_folder_does_not_train(tmp_path):
    for folder, names in (("march", "ab"), ("april", "c")):
        for name in names:
            add(tmp_path / "source", name, scene(name))
        shutil.copytree(tmp_path / "source", tmp_path / "all" / folder)
        shutil.rmtree(tmp_path / "source")
    data = prepare_data(tmp_path / "all", val_data=tmp_path / "all/april")
    assert (stems(data, "train"), stems(data, "val")) == (["a", "b"], ["c"])


def test_val_data_that_is_unclear_or_has_other_classes_is_refused(tmp_path):
    march, april = photos(tmp_path / "march", "a"), photos(tmp_path / "april", "train/b", "test/c")
    with pytest.raises(DataError, match="has the splits train and test"):
        prepare_data(march, val_data=april)
    may = photos(tmp_path / "may", "d")
    (may / "classes.txt").write_text("Katze\n", encoding="utf-8")
    with pytest.raises(DataError, match=r"Katze.*cat, dog"):
        prepare_data(march, val_data=may)


def test_a_name_stands_for_splits_that_lie_apart(tmp_path):
    folders = {name: photos(tmp_path / name, name) for name in "abcd"}
    memdet.register_dataset("apart_c", folders["c"])
    memdet.register_dataset("apart", {"train": [folders["a"], folders["b"]], "valid": "apart_c", "test": folders["d"]})
    data = prepare_data("apart")
    assert [stems(data, name) for name in ("train", "val", "test")] == [["a", "b"], ["c"], ["d"]]
    assert data.stored_source == "apart"
    with pytest.raises(DataError, match="'holdout' is no split"):
        memdet.register_dataset("apart", {"train": folders["a"], "holdout": folders["b"]})


def test_a_joined_dataset_whose_name_says_val_is_pointed_to_val_data(tmp_path):
    memdet.register_dataset("b_train", photos(tmp_path / "one", "a", "b"))
    memdet.register_dataset("b_val", photos(tmp_path / "two", "c"))
    assert said(prepare_data(["b_train", "b_val"]), "--val-data b_val")
    assert said(prepare_data(["b_train", photos(tmp_path / "valid", "d")]), "--val-data")
    assert not said(prepare_data(["b_train", photos(tmp_path / "valves", "e")]), "--val-data")


def test_a_class_that_a_joined_dataset_lacks_is_named_unless_it_is_renamed_away(tmp_path):
    pets, cats = photos(tmp_path / "pets", "a", "b"), photos(tmp_path / "cats", "c")
    (cats / "classes.txt").write_text("cat\n", encoding="utf-8")
    assert said(prepare_data([pets, cats]), f"{cats}: it has no class 'dog'")
    assert not said(prepare_data([pets, cats], classes={"dog": "cat"}), "has no class")
