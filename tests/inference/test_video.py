import gc
import json
import os
import pickle
from itertools import islice

import numpy as np
import pytest
from clips import clip, frames_of, gap
from saved_runs import photo, saved_run

from memdet import Detector, read_image
from memdet.cli import main
from memdet.data.images.levels import PixelRule
from memdet.errors import DataError, InputError
from memdet.inference.labels import LabelFolder
from memdet.inference.video import Video

av = pytest.importorskip("av")
CODEC_LOSS = 12  # grey levels; two different photos are over 50 apart


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return saved_run(tmp_path_factory.mktemp("run"), depth=2, max_detections=2, masks=False)


@pytest.fixture(scope="module")
def detector(run):
    return Detector.load(run, device="cpu")


def predict(*words):
    return main(["predict", *map(str, words)])


@pytest.mark.parametrize("batch_size", [1, 2])
def test_each_frame_gives_its_images_result_with_its_number_and_time(detector, tmp_path, batch_size):
    path = clip(tmp_path / "b.MP4", times=[0, 0.04, 0.5, 0.53])
    photo(tmp_path / "a.png"), photo(tmp_path / "c.png")

    results = list(detector.predict_all(tmp_path, 0, batch_size=batch_size))

    places = [(None, None), (0, 0), (1, 0.04), (2, 0.5), (3, 0.53), (None, None)]
    assert [(result.frame, result.time) for result in results] == places
    for result, (_, pixels) in reversed(list(zip(results[1:5], frames_of(path), strict=True))):
        np.testing.assert_allclose(result.boxes, detector(pixels, 0).boxes, atol=1e-3)
        assert result.draw() == result.draw(pixels) == pickle.loads(pickle.dumps(result)).draw()


def test_a_frame_is_shown_in_the_runs_bands_and_saved_for_labelling_in_all(run, detector, tmp_path):
    green = Detector.load(run, device="cpu")
    green.pixel_rule = PixelRule.of(bands=[1])
    path = clip(tmp_path / "a.mp4", times=[0])
    (result,), ((_, pixels),) = green.predict_all(path, 0), frames_of(path)

    np.testing.assert_array_equal(result.scores, detector(pixels[..., 1], 0).scores)
    np.testing.assert_array_equal(result.image(), pixels[..., [1, 1, 1]])
    LabelFolder(tmp_path, [path], green.classes, "yolo").add(result)
    assert gap(read_image(tmp_path / "a_mp4_000000.jpg"), pixels) < CODEC_LOSS


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx-vp9"), ("a.ts", "libx264"), ("a.h264", "libx264")],
)
def test_time_starts_at_the_first_frame_in_every_container(tmp_path, name, codec):
    start = 0 if name == "a.avi" else 2  # which AVI cannot store
    frames = list(Video(clip(tmp_path / name, start + np.arange(3) / 10, codec=codec)))
    assert frames[0].time == 0 < frames[1].time < frames[2].time < 0.21
    assert gap(frames[2].pixels(), photo(None, 48, 64, seed=2)) < CODEC_LOSS


def test_a_title_that_is_not_utf_8_does_no_harm(tmp_path):
    path = clip(tmp_path / "a.avi", codec="mpeg4")
    assert b"Lavf" in path.read_bytes()  # the name of the program that wrote it
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Café".encode("cp1252")))
    assert len(list(Video(path))) == 3


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_video_is_turned_upright(tmp_path, degrees, mirrored):
    frames = list(Video(clip(tmp_path / "a.mov", turn=(degrees, mirrored))))
    upright = np.rot90(photo(None, 48, 64, seed=2), degrees // 90)
    assert gap(frames[2].pixels(), upright[:, ::-1] if mirrored else upright) < CODEC_LOSS


@pytest.mark.windows
def test_the_drawn_video_is_plain_h264_with_even_sides_and_the_same_times(run, detector, tmp_path, capsys):
    times = [0, 0.04, 0.5, 0.53, 1.2]
    path = clip(tmp_path / "für 1.mov", times, size=(95, 127), pixels="yuv444p", turn=(-90, False))

    assert predict(run, path, "--output", tmp_path / "out", "--threshold=0") == 0

    assert "Found 10 objects in 5 frames." in capsys.readouterr().err
    written = json.loads((tmp_path / "out" / "predictions.json").read_text(encoding="utf-8"))
    assert [(item["frame"], item["time"], item["drawn"]) for item in written] == [
        (number, time, "drawn/für 1.mp4") for number, time in enumerate(times)
    ]
    drawn = tmp_path / "out" / "drawn" / "für 1.mp4"
    with av.open(str(drawn)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 96, 128)
        assert 1.2 < container.duration / av.time_base < 1.6
    assert drawn.read_bytes().index(b"moov") < drawn.read_bytes().index(b"mdat")  # it plays while it downloads
    for (time, pixels), result in zip(frames_of(drawn), detector.predict_all(path, 0), strict=True):
        assert time == pytest.approx(result.time)
        assert gap(pixels[:127, :95], result.draw()) < min(CODEC_LOSS, gap(pixels[:127, :95], result.image()))


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "+faststart"}), ("a.mkv", {})])
def test_a_clip_cut_short_gives_the_frames_that_it_has_and_says_so(run, tmp_path, capsys, name, options):
    path = clip(tmp_path / name, np.arange(30) / 10, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    assert predict(run, path, "--output", tmp_path / "out", "--json") == 2

    *frames, last = json.loads(capsys.readouterr().out)
    assert 5 < len(frames) == len(frames_of(tmp_path / "out" / "drawn" / "a.mp4")) < 20
    assert "cut short" in last["error"] and f"{len(frames)} frames could be read" in last["error"]


@pytest.mark.parametrize("content", [b"", b"some notes", b"ffconcat version 1.0\nfile other.mp4\n", None])
def test_what_is_no_video_is_named(tmp_path, content):
    whole = clip(tmp_path / "other.mp4").read_bytes()
    (tmp_path / "a.mp4").write_bytes(whole[: whole.index(b"moov") - 4] if content is None else content)
    with pytest.raises(DataError, match=r"a\.mp4: this is no video .* or it was cut short"):
        list(Video(tmp_path / "a.mp4"))


def test_a_drawn_video_replaces_an_earlier_one_but_not_the_users(run, tmp_path):
    clips = [clip(tmp_path / name, [0]) for name in ("a.mp4", "a.mkv")]
    theirs = clip(tmp_path / "drawn" / "a.mp4").read_bytes()
    for inputs in (clips, [tmp_path]):
        assert predict(run, *inputs, "--output", tmp_path) == 0
    assert sorted(os.listdir(tmp_path / "drawn")) == ["a-2.mp4", "a-3.mp4", "a.mp4"]
    assert (tmp_path / "drawn" / "a.mp4").read_bytes() == theirs


def test_ctrl_c_leaves_a_video_that_plays(run, tmp_path, monkeypatch):
    def interrupt(result):
        if result.frame == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("memdet.cli.predict._print", interrupt)
    assert predict(run, clip(tmp_path / "a.mp4"), "--output", tmp_path / "out") == 130
    assert len(frames_of(tmp_path / "out" / "drawn" / "a.mp4")) == 2


def test_results_come_lazily_and_hold_no_frames(detector, tmp_path):
    results = detector.predict_all(clip(tmp_path / "a.mp4", np.arange(60) / 10))
    kept = [(result, result.draw().size) for result in islice(results, 20)]
    gc.collect()
    assert len(kept) == 20 and sum(type(item) is av.VideoFrame for item in gc.get_objects()) < 10


def test_without_pyav_a_video_says_what_to_install_and_a_folders_images_go_on(run, tmp_path, capsys, monkeypatch):
    path, _ = clip(tmp_path / "a.mp4"), photo(tmp_path / "b.png")
    monkeypatch.setattr("memdet.inference.video.find_spec", lambda name: None)
    for given, status in ((path, 2), (tmp_path, 0)):
        assert predict(run, given) == status
        assert capsys.readouterr().err.count("pip install av") == 1


def test_predict_points_to_predict_all(detector):
    with pytest.raises(InputError, match=r"not a video\. predict_all"):
        detector.predict("a.mp4")
