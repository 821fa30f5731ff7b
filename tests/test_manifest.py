import pytest

from memdet.errors import InputError
from memdet.manifest import MANIFEST_FILE, Manifest

pytestmark = pytest.mark.windows


def test_only_an_unchanged_file_of_the_same_command_is_replaced(tmp_path):
    ours, edited, theirs = (tmp_path / name for name in ("ours.txt", "edited.txt", "theirs.txt"))
    Manifest(tmp_path, "predict").write_text(ours, "1")
    Manifest(tmp_path, "predict").write_text(edited, "1")
    edited.write_text("2", encoding="utf-8")
    theirs.write_text("1", encoding="utf-8")

    assert [Manifest(tmp_path, "predict").is_free(path) for path in (ours, edited, theirs)] == [True, False, False]
    assert not Manifest(tmp_path, "export").is_free(ours)
    assert Manifest(tmp_path, "export", overwrite=True).is_free(theirs)
    assert Manifest(tmp_path, "predict").free_path("theirs.txt") == tmp_path / "theirs-2.txt"
    with pytest.raises(InputError, match=r"edited\.txt .* has been changed since.*--overwrite"):
        Manifest(tmp_path, "predict").require_free([ours, edited])


def test_a_moved_folder_keeps_its_manifest(tmp_path):
    (tmp_path / "here" / "below").mkdir(parents=True)
    Manifest(tmp_path / "here", "predict").write_text(tmp_path / "here" / "below" / "ü.txt", "1")
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert Manifest(there, "predict").owns(there / "below" / "ü.txt")


def test_a_crash_before_the_rename_leaves_the_earlier_file_ours(tmp_path):
    path, finished = tmp_path / "a.txt", tmp_path / "finished"
    Manifest(tmp_path, "predict").write_text(path, "old")
    finished.write_text("new", encoding="utf-8")
    Manifest(tmp_path, "predict").record(path, finished)
    assert Manifest(tmp_path, "predict").owns(path)


@pytest.mark.parametrize("damage", [b'{"file": "a.t', b"\xff\xfe", b"[]", b'{"command": "predict", "file": []}'])
def test_a_damaged_line_costs_no_other(tmp_path, damage):
    (tmp_path / MANIFEST_FILE).write_bytes(damage)
    Manifest(tmp_path, "predict").write_text(tmp_path / "a.txt", "1")
    assert Manifest(tmp_path, "predict").owns(tmp_path / "a.txt")
