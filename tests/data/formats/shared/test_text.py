import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import Scene, kinds, voc_text, write

from memdet import load_dataset
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.text import read_text
from memdet.data.options import DatasetOptions
from memdet.data.problems import LabelError
from memdet.errors import DataError

NAMES = {
    "cp1252": ["café", "été", "über", "niño", "µm", "°C", "€5", "½", "Größe", "l\u2019eau"],
    "cp1250": ["żółw", "kočka"],
    "cp1251": ["кот", "человек"],
    "cp1253": ["σκύλος"],
    "cp1256": ["قطة"],
    "cp874": ["แมว"],
    "gbk": ["猫", "水", "石头", "汽车", "安全帽"],  # the first three are also valid UTF-8
    "shift_jis": ["犬", "ねこ", "自動車"],
    "euc-kr": ["개", "고양이"],
    "big5": ["貓", "蘋果"],
}
PAIRS = [(encoding, name) for encoding, names in NAMES.items() for name in names]


def read(path, data, **options):
    collector = Collector(options=DatasetOptions(**options))
    return read_text(str(write(path, data)), collector), kinds(collector.problems)


def xml(name, declared):
    return f'<?xml version="1.0" encoding="{declared}"?>' + voc_text(Scene("a", objects=[(name, [1, 2, 3, 4], None)]))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\0\x1a\ufeff"), max_size=12))
def test_valid_utf8_is_never_taken_for_anything_else(tmp_path_factory, text):
    assert read(tmp_path_factory.getbasetemp() / "any.txt", text.encode()) == (text, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_every_form_of_unicode_gives_short_names_of_any_script(tmp_path, encoding):
    for _, name in PAIRS:
        assert read(tmp_path / "a.txt", f"0 {name}".encode(encoding)) == (f"0 {name}", [])


def test_utf16_without_a_mark_is_refused_until_it_is_named(tmp_path):
    with pytest.raises(LabelError, match="UTF-16 without a byte order mark"):
        read(tmp_path / "a.txt", "0 кот".encode("utf-16-le"))
    assert read(tmp_path / "a.txt", "0 кот".encode("utf-16-le"), encoding="utf-16-le") == ("0 кот", [])


def test_the_key_names_the_code_page(tmp_path):
    for encoding, name in PAIRS:
        assert read(tmp_path / "a.txt", name.encode(encoding), encoding=encoding) == (name, [])


def test_a_guessed_code_page_is_named_with_the_key_that_settles_it(tmp_path, monkeypatch):
    monkeypatch.setattr("locale.getpreferredencoding", lambda _: "UTF-8")
    for name in NAMES["cp1252"]:
        assert read(tmp_path / "a.txt", name.encode("cp1252")) == (name, ["code-page"])
    write(tmp_path / "set/a.txt", "0 0.5 0.5 0.2 0.2")
    root = write(tmp_path / "set/classes.txt", "кот".encode("cp1251")).parent
    (problem,) = load_dataset(root).problems
    assert "read as cp1252" in problem.message and "dataloader.dataset.encoding" in problem.message
    dataset = load_dataset(root, encoding="windows-1251")
    assert (dataset.classes, dataset.problems) == (["кот"], [])
    with pytest.raises(DataError, match=r"classes\.txt: the file is not text in"):
        load_dataset(root, encoding="utf-8")


def test_the_systems_code_page_is_the_first_guess(tmp_path, monkeypatch):
    monkeypatch.setattr("locale.getpreferredencoding", lambda _: "cp936")
    assert read(tmp_path / "a.txt", "汽车\n行人".encode("gbk")) == ("汽车\n行人", ["code-page"])


def test_xml_gives_its_names_under_a_true_declaration_and_under_a_stale_one(tmp_path):
    for encoding, name in PAIRS:
        true = load_dataset(write(tmp_path / "a.xml", xml(name, encoding).encode(encoding)))
        if name in NAMES["gbk"][:3]:
            assert "dataloader.dataset.encoding=gbk" in true.problems[0].message
        else:
            assert (true.classes, true.problems) == ([name], [])
        assert load_dataset(write(tmp_path / "a.xml", xml(name, encoding).encode())).classes == [name]
    for name in ("café", "été", "кот", "ねこ", "고양이"):
        assert load_dataset(write(tmp_path / "a.xml", xml(name, "GBK").encode())).classes == [name]


@pytest.mark.parametrize(("system", "encoding", "name"), [("UTF-8", "cp1252", "café"), ("cp936", "gbk", "汽车")])
def test_xml_that_was_saved_in_the_code_page_but_still_declares_utf8_is_read(
    tmp_path, monkeypatch, system, encoding, name
):
    monkeypatch.setattr("locale.getpreferredencoding", lambda _: system)
    dataset = load_dataset(write(tmp_path / "a.xml", xml(name, "utf-8").encode(encoding)))
    assert (dataset.classes, kinds(dataset.problems)) == ([name], ["code-page"])
