import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import SCENES, WRITERS, Scene, scenes_of, write_voc

from memdet import load_dataset
from memdet.data.formats.shared import archive
from memdet.errors import DataError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMDET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def zipped(root, path, wrapper="", separator="/"):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for member in sorted(root.rglob("*.*")):
            name = wrapper + member.relative_to(root).as_posix()
            file.writestr(name.replace("/", separator), member.read_bytes())
            file.writestr(f"__MACOSX/{name}", b"\0\5\x16\7")
    return path


@pytest.mark.windows
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    format=st.sampled_from(list(WRITERS)),
    wrapper=st.sampled_from(["", "./", "my test set/", "a/été/"]),
    separator=st.sampled_from("/\\"),
    name=st.text("aé猫 #", min_size=1, max_size=4),
)
def test_a_zip_gives_what_its_folder_does(tmp_path_factory, format, wrapper, separator, name):
    root, scenes = tmp_path_factory.mktemp("set"), [*SCENES, Scene(f"x{name}x", objects=SCENES[0].objects)]
    path = zipped(WRITERS[format](root / "in", scenes), root / "Export (1).ZIP", wrapper, separator)
    dataset = load_dataset(path)
    assert (dataset.source, dataset.format, dataset.problems) == (str(path), format, [])
    assert scenes_of(dataset) == scenes


def test_a_zip_is_unpacked_once_and_again_when_it_changes(tmp_path):
    path = zipped(write_voc(tmp_path / "old"), tmp_path / "pets.zip")
    image = Path(load_dataset(path).splits["train"].file_name(0))
    image.write_bytes(b"marked")
    assert Path(load_dataset(path).splits["train"].file_name(0)).read_bytes() == b"marked"
    assert scenes_of(load_dataset(zipped(write_voc(tmp_path / "new", SCENES[:1]), path))) == SCENES[:1]


def test_names_in_utf8_without_the_flag_are_read(tmp_path):
    path = zipped(write_voc(tmp_path / "in", [Scene("XX", objects=SCENES[0].objects)]), tmp_path / "a.zip")
    path.write_bytes(path.read_bytes().replace(b"/XX.", "/é.".encode()))
    assert Path(archive.unpacked(str(path), "auto"), "JPEGImages", "é.png").is_file()


def test_a_member_cannot_leave_the_cache(tmp_path, cache):
    with pytest.raises(DataError, match=r"^\S+ holds .* leads out"):
        load_dataset(zipped(write_voc(tmp_path / "in"), tmp_path / "a.zip", "../"))
    assert not cache.exists()


def test_a_damaged_zip_leaves_nothing_behind(tmp_path, cache):
    path = zipped(write_voc(tmp_path / "in"), tmp_path / "a.zip")
    whole = path.read_bytes()
    for damaged in (whole[:-100], whole[:3000] + bytes(20) + whole[3020:]):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match=r"a\.zip is damaged"):
            load_dataset(path)
    assert not list(cache.rglob("*.xml"))


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_ZIP_FILES", "files, and the limit"), ("MAX_ZIP_BYTES", "unpacks to")]
)
def test_a_zip_over_a_limit_is_refused_before_anything_is_written(tmp_path, cache, monkeypatch, limit, message):
    monkeypatch.setattr(archive, limit, 3)
    with pytest.raises(DataError, match=message):
        load_dataset(zipped(write_voc(tmp_path / "in"), tmp_path / "a.zip"))
    assert not cache.exists()


@pytest.mark.parametrize(
    ("member", "message"),
    [("pets/a.xml", r"pets\.zip.pets.a\.xml, line 1: this is not valid XML"), ("a.md", r"pets\.zip holds 0 images")],
)
def test_a_problem_names_its_file_in_the_zip(tmp_path, member, message):
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as file:
        file.writestr(member, "<annotation>")
    with pytest.raises(DataError, match=message):
        load_dataset(tmp_path / "pets.zip")


def zipped_by_windows(root, name, encoding, format):
    """Python marks the names that it writes as UTF-8, so the bytes are put in afterwards."""
    stand_in = "Q" * len(name.encode(encoding))
    WRITERS[format](root / "in", [Scene(name, objects=SCENES[0].objects)])
    for file in list((root / "in").rglob(f"{name}.*")):
        file.rename(file.with_stem(stand_in))
    path = zipped(root / "in", root / "a.zip")
    path.write_bytes(path.read_bytes().replace(f"/{stand_in}.".encode(), f"/{name}.".encode(encoding)))
    return path


@pytest.mark.parametrize("format", ["coco", "voc"])
@pytest.mark.parametrize(
    ("name", "encoding"), [("安全帽", "gbk"), ("猫", "gbk"), ("кошка", "cp866"), ("写真", "cp932")]
)
def test_the_labels_tell_which_code_page_a_zips_names_are_in(tmp_path, format, name, encoding):
    [image] = load_dataset(zipped_by_windows(tmp_path, name, encoding, format)).splits["train"].file_names
    assert Path(image).stem == name and Path(image).is_file()


def test_a_code_page_that_cannot_be_told_is_asked_for(tmp_path):
    path = zipped_by_windows(tmp_path, "кошка", "koi8_r", "coco")
    with pytest.raises(DataError, match=r"a\.zip does not say which encoding.*dataloader\.dataset\.encoding"):
        load_dataset(path)
    assert [file.name for file in Path(archive.unpacked(str(path), "koi8_r")).rglob("*.png")] == ["кошка.png"]
