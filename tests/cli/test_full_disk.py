"""A limit on the size of files stands in for a full disk: a write is cut short, and the next one fails."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import tiny
from clips import clip
from saved_runs import photo, saved_run

from memdet.cli import main
from memdet.manifest import MANIFEST_FILE

resource = pytest.importorskip("resource")


@contextmanager
def room_for(size_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST_FILE]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def assert_fails_in_one_line(words, size_bytes, capsys):
    capsys.readouterr()
    with room_for(size_bytes):
        status = main(words)
    (message,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("memdet:")]
    assert status == 1 and "File too large." in message and ".partial" not in message


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return str(saved_run(tmp_path_factory.mktemp("run"), "yolos", depth=1))


@pytest.mark.parametrize("flag", ["--labels", "--output"])
@pytest.mark.parametrize("kind", ["photo", "video"])
def test_predict_leaves_whole_files_or_none_and_the_next_call_completes_them(run, kind, flag, tmp_path, capsys):
    source = photo(tmp_path / "a.png") if kind == "photo" else clip(tmp_path / "a.mp4", size=(192, 256))
    words = ["predict", run, str(source), "--threshold=0", flag]
    assert main([*words, str(tmp_path / "whole")]) == 0
    whole = contents(tmp_path / "whole")

    for size_bytes in {0, *(len(data) - 1 for data in whole.values())}:
        folder = tmp_path / str(size_bytes)
        assert_fails_in_one_line([*words, str(folder)], size_bytes, capsys)
        left = contents(folder)
        assert left.items() <= whole.items()
        if flag == "--labels":
            assert all(name.replace(".jpg", ".txt") in left for name in left)
        assert main([*words, str(folder)]) == 0
        assert contents(folder) == whole


def test_earlier_results_are_replaced_together_or_not_at_all(run, tmp_path, capsys):
    words = ["predict", run, str(photo(tmp_path / "a.png")), "--output", str(tmp_path / "out"), "--no-draw"]
    assert main([*words, "--threshold=1"]) == 0
    before = contents(tmp_path / "out")
    assert_fails_in_one_line([*words, "--threshold=0"], 500, capsys)  # which only coco_images.json fits
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("kind", "format"),
    [("yolos", "transformers"), ("vitdet", "detectron2"), pytest.param("yolos", "onnx", marks=pytest.mark.slow)],
)
def test_export_leaves_nothing(kind, format, tmp_path, capsys):
    run = saved_run(tmp_path / "run", kind)
    (tmp_path / "exports").mkdir()
    words = ["export", str(run), "--format", format, "--output", str(tmp_path / "exports" / "model")]
    for size_bytes in (20_000,) if format == "onnx" else (0, 20_000):
        assert_fails_in_one_line(words, size_bytes, capsys)
        assert not list((tmp_path / "exports").iterdir())


def test_check_keeps_its_earlier_sheet(tmp_path, capsys):
    words = ["check", str(tiny.scenes(tmp_path / "data", train=2, val=1)), "--output", str(tmp_path / "out")]
    assert main(words) == 0
    before = contents(tmp_path / "out")
    assert_fails_in_one_line(words, len(before["samples.jpg"]) - 1, capsys)
    assert contents(tmp_path / "out") == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_standard_output_on_a_full_disk_is_one_line(tmp_path):
    program = "from memdet.cli import doctor, main; doctor.run = lambda _: print('{}'); exit(main(['doctor']))"
    with open("/dev/full", "w", encoding="utf-8") as full:
        done = subprocess.run([sys.executable, "-c", program], stdout=full, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (1, b"memdet: The output could not be written: No space left on device.\n")


def test_an_image_with_the_longest_name_gets_its_files(run, tmp_path):
    image = photo(tmp_path / f"{'a' * 251}.png")
    assert main(["predict", run, str(image), "--labels", str(tmp_path / "out"), "--output", str(tmp_path / "out")]) == 0
    assert {f"{image.stem}.txt", f"drawn/{image.stem}.jpg"} <= set(contents(tmp_path / "out"))
