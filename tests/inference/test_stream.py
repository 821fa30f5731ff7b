"""Streams come from a server that the test starts on this machine. No camera is at hand, so FFmpeg plays one."""

import io
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from clips import clip, frames_of, gap
from saved_runs import photo, saved_run

from memdet import Detector
from memdet.cli import main, predict
from memdet.errors import DataError
from memdet.inference import stream
from memdet.inference.stream import Stream, is_stream

av = pytest.importorskip("av")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return str(saved_run(tmp_path_factory.mktemp("run"), "yolos", depth=1))


@pytest.fixture
def serve(monkeypatch):
    """Give it a function that answers a request, and get the server's host and port."""
    servers = []
    monkeypatch.setenv("no_proxy", "*")

    def start(answer):
        handler = type("Handler", (BaseHTTPRequestHandler,), {"do_GET": answer, "log_message": lambda *_: None})
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.02,), daemon=True).start()
        return f"127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def as_file(content):
    def answer(request):
        request.send_response(200)
        request.send_header("Content-Length", str(len(content)))
        request.end_headers()
        request.wfile.write(content)

    return answer


def as_ip_camera(frames):
    def answer(request):
        request.send_response(200)
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        request.end_headers()
        for number in range(frames):
            photo(None, 48, 64, seed=number).save(jpeg := io.BytesIO(), "JPEG", quality=95, subsampling=0)
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
            request.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")

    return answer


def test_a_recording_gives_what_its_file_gives_and_no_output_holds_the_password(run, serve, tmp_path, capsys):
    file = clip(tmp_path / "a.mp4", times=[number / 10 for number in range(12)], movflags="+faststart")
    host = serve(as_file(file.read_bytes()))
    address = f"http://me:hunter2@{host}/hunter2/a.mp4?key=hunter2"
    words = ["--threshold=0", "--json", "--batch-size=4", "--output", str(tmp_path / "out")]

    assert main(["predict", run, address, *words, "--labels", str(tmp_path / "labels")]) == 0

    printed = capsys.readouterr()
    expected = [result.to_json() for result in Detector.load(run).predict_all(file, threshold=0)]
    assert json.loads(printed.out) == [item | {"file": f"http://{host}"} for item in expected]
    (drawn,) = (tmp_path / "out" / "drawn").iterdir()
    assert len(frames_of(drawn)) == len(list((tmp_path / "labels").rglob("*.jpg"))) == 12
    written = [path for folder in ("out", "labels") for path in (tmp_path / folder).rglob("*") if path.is_file()]
    assert not [path for path in written if b"hunter2" in path.read_bytes() + str(path).encode()]
    assert "hunter2" not in printed.out + printed.err


def test_a_slow_model_gets_the_newest_frame_of_a_live_stream(serve):
    frames = iter(Stream(f"http://{serve(as_ip_camera(40))}/video"))
    seen = [next(frames), next(frames)]
    for thread in threading.enumerate():  # the model is busy until the stream has ended
        if thread.name == "memdet-stream":
            thread.join()
    seen += frames

    assert len(seen) <= 3 and seen[-1].number == 39
    assert gap(seen[-1].pixels(), photo(None, 48, 64, seed=39)) < 4


def test_a_camera_runs_until_it_is_stopped_and_keeps_its_results(run, tmp_path, monkeypatch):
    opened, printed = [], []

    def open_camera(number):
        opened.append(number)
        return av.open("testsrc=size=64x48:rate=30", format="lavfi")  # which never ends

    def print_until_stopped(result):
        printed.append(result)
        if len(printed) == 4:
            signal.raise_signal(signal.SIGTERM)  # which acts as Ctrl-C does

    monkeypatch.setattr(stream, "_open_camera", open_camera)
    monkeypatch.setattr(predict, "_print", print_until_stopped)

    assert main(["predict", run, "camera:1", "--output", str(tmp_path)]) == 0

    predictions = json.loads((tmp_path / "predictions.json").read_bytes())
    assert opened == [1] and [item["file"] for item in predictions] == ["camera:1"] * 3
    assert len(frames_of(tmp_path / predictions[0]["drawn"])) == 3


def test_only_the_last_frames_can_be_drawn_afterwards(run, serve, tmp_path):
    file = clip(tmp_path / "a.mkv", times=[number / 10 for number in range(12)])
    results = list(Detector.load(run).predict_all(f"http://{serve(as_file(file.read_bytes()))}/a.mkv"))
    assert results[-1].draw().size == (64, 48)
    with pytest.raises(DataError, match="as each result arrives"):
        results[0].draw()


def test_an_address_that_fails_is_one_message_and_replaces_nothing(run, serve, tmp_path, capsys):
    host = serve(lambda request: request.send_error(404))
    assert main(["predict", run, f"http://me:hunter2@{host}/a", "--output", str(tmp_path)]) == 2
    error = capsys.readouterr().err
    assert f"memdet: http://{host} cannot be opened" in error and "hunter2" not in error
    assert not (tmp_path / "predictions.json").exists()


def test_a_playlist_cannot_name_a_file_of_this_machine(serve, tmp_path):
    private = clip(tmp_path / "private.ts")
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile:{private}\n#EXT-X-ENDLIST\n"
    with pytest.raises(DataError, match="cannot be opened"):
        list(Stream(f"http://{serve(as_file(playlist.encode()))}/a.m3u8"))


def test_a_folder_goes_before_a_camera_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(map(is_stream, [0, "0", "camera", "camera:1", "/dev/video2", "RTSP://host/a"]))
    assert not any(map(is_stream, ["a.mp4", "2024", "C://photos", tmp_path, True]))
    (tmp_path / "0").mkdir()
    assert not is_stream("0")


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://me:p@ss@camera:554/main", "rtsp://camera:554"),
        ("rtsp://[::1]:554?key=secret", "rtsp://[::1]:554"),
        ("rtsp://camera/user=me&password=p@ss&channel=1", "rtsp://..."),
        ("http://camera/video?user=me@home&password=secret", "http://..."),
        ("rtsp://me:12/34@camera/main", "rtsp://..."),
    ],
)
def test_a_streams_name_holds_no_part_of_a_password(address, name):
    assert Stream(address).path == name  # nothing is opened until a frame is asked for


@pytest.mark.parametrize("codec", ["jpeg", "h264"])  # the decoder of the second holds frames back
def test_a_stream_that_falls_silent_is_an_error(serve, monkeypatch, tmp_path, codec):
    video = clip(tmp_path / "a.ts", times=[number / 10 for number in range(150)])
    hang_up = threading.Event()

    def answer(request):
        if codec == "jpeg":
            as_ip_camera(150)(request)  # more than FFmpeg reads ahead to learn the format
        else:
            request.send_response(200)
            request.end_headers()
            request.wfile.write(video.read_bytes())
        hang_up.wait()

    monkeypatch.setattr(stream, "PATIENCE_SECONDS", 0.5)
    try:
        with pytest.raises(DataError, match="has sent no frame"):
            list(Stream(f"http://{serve(answer)}/video"))
    finally:
        hang_up.set()
