"""`memdet predict`"""

import argparse
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from memdet.cli.run_options import add_prediction_options, add_run, add_threshold_options, is_override
from memdet.cli.selection import know_registered_names
from memdet.data.options import WRITTEN_FORMATS
from memdet.errors import DataError, InputError

if TYPE_CHECKING:
    from memdet.inference.detector import Detector
    from memdet.inference.result import Result
    from memdet.inference.stream import Stream

DEFAULT_LABEL_FORMAT = "yolo-boxes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "images",
        metavar="SOURCE",
        nargs="+",
        help="images, videos or folders of them; or one camera (0, camera:1) or stream (rtsp://...). "
        "A KEY=VALUE, such as model.nms_threshold=0.3, is an override",
    )
    add_threshold_options(parser)
    parser.add_argument("--classes", metavar="A,B", action="append", help="keep only these classes")
    parser.add_argument("--labels", metavar="DIR", type=Path, help="write labels here, to correct and train on")
    parser.add_argument(
        "--label-format",
        metavar="FORMAT",
        choices=WRITTEN_FORMATS,
        help=f"the format for --labels: {', '.join(WRITTEN_FORMATS)} (default: {DEFAULT_LABEL_FORMAT})",
    )
    parser.add_argument("--output", metavar="DIR", type=Path, help="write JSON, COCO results, a CSV and drawings here")
    parser.add_argument("--no-draw", action="store_true", help="with --output, leave out the drawings")
    parser.add_argument("--json", action="store_true", help="print the detections as JSON")
    add_prediction_options(parser)


@dataclass
class Tally:
    """What has been predicted so far."""

    images: int = 0
    frames: int = 0
    objects: int = 0
    unreadable: int = 0

    def add(self, result: "Result") -> None:
        self.objects += len(result.detections)
        if result.error:
            self.unreadable += 1
        elif result.frame is None:
            self.images += 1
        else:
            self.frames += 1

    def describe(self) -> str:
        seen = []
        if self.images or not self.frames:
            seen.append(_count(self.images, "image"))
        if self.frames:
            seen.append(_count(self.frames, "frame"))
        sentence = f"Found {_count(self.objects, 'object')} in {' and '.join(seen)}."
        if self.unreadable:
            sentence += f" {self.unreadable} could not be read."
        return sentence


def run(arguments: argparse.Namespace) -> int:
    from memdet.inference.detector import Detector
    from memdet.inference.drawings import DRAWN_FOLDER
    from memdet.inference.inputs import expanded, input_files
    from memdet.inference.labels import LabelFolder
    from memdet.inference.outputs import OutputFolder, json_list
    from memdet.inference.stream import is_stream

    # An address may hold an equals sign too.
    overrides = [word for word in arguments.images if is_override(word) and not is_stream(word)]
    sources = [word for word in arguments.images if word not in overrides]
    if not sources:
        raise InputError("No image or folder is given.")
    if arguments.label_format and not arguments.labels:
        raise InputError("--label-format needs --labels DIR, which says where to write the labels.")
    drawn = None
    if arguments.output and not arguments.no_draw:
        drawn = arguments.output / DRAWN_FOLDER

    # The sources are looked at before the model is loaded, which takes a while.
    stream = _stream_among(sources)
    paths = [] if stream else expanded([Path(word) for word in sources])
    inputs = stream or input_files(paths, drawn, arguments.labels)

    know_registered_names(arguments)
    options = {"weights": arguments.weights, "device": arguments.device, "overrides": overrides}
    detector = Detector.load(arguments.run, **options, tile_size=arguments.tile_size)
    classes = arguments.classes and detector.class_ids(_classes(arguments.classes, detector.classes))
    thresholds = detector.thresholds(arguments.threshold, recall=arguments.recall, precision=arguments.precision)
    threshold_text = thresholds.describe(detector.classes) + _reason_for_threshold(detector, arguments)
    print(f"Using {detector.describe()}, at threshold {threshold_text}.", file=sys.stderr)

    with ExitStack() as stack:
        writers: list[Callable[[Result], None]] = []
        if arguments.labels:
            label_format = arguments.label_format or DEFAULT_LABEL_FORMAT
            labels = LabelFolder(arguments.labels, paths, detector.classes, label_format, overwrite=arguments.overwrite)
            if paths:
                labels.require_own_names(input_files(paths, drawn, arguments.labels))
            writers.append(labels.add)
        if arguments.output:
            folder = OutputFolder(
                arguments.output, detector.classes, draw=bool(drawn), table=True, overwrite=arguments.overwrite
            )
            writers.append(stack.enter_context(folder).add)
        if arguments.json:
            append = stack.enter_context(json_list(sys.stdout))
            writers.insert(0, lambda result: append(result.to_json()))
        else:
            writers.insert(0, _print)

        batch_size = arguments.batch_size or detector.predictor.default_batch_size
        results = detector.predict_all(
            inputs, thresholds, batch_size=batch_size, classes=classes, rate_doubt=bool(arguments.labels)
        )
        tally = _write_all(results, writers, stream)
        notes = labels.finish() if arguments.labels else []

    print(f"{tally.describe()} {_where_results_are(arguments)}", file=sys.stderr)
    for note in notes:
        print(note, file=sys.stderr)
    return InputError.exit_status if tally.unreadable else 0


def _stream_among(sources: list[str]) -> "Stream | None":
    from memdet.inference.stream import Stream, is_stream

    streams = [Stream(word) for word in sources if is_stream(word)]
    if not streams:
        return None
    if len(sources) > 1:
        raise InputError(f"{streams[0].path} is a camera or a stream, which may never end. Give it alone.")
    return streams[0]


def _write_all(
    results: Iterator["Result"], writers: list[Callable[["Result"], None]], stream: "Stream | None"
) -> Tally:
    tally = Tally()
    earlier_handler = signal.getsignal(signal.SIGTERM)
    takes_sigterm = stream is not None and threading.current_thread() is threading.main_thread()
    if takes_sigterm:  # a service manager stops a camera in this way, and the recording must not be lost
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    if stream:
        print(f"Reading {stream.path}. Press Ctrl-C to stop.", file=sys.stderr)
    try:
        for result in results:
            if stream and result.error and not tally.frames:
                raise DataError(str(result.error))  # it could not be opened, so earlier results are not replaced
            tally.add(result)
            if result.error:
                print(f"memdet: skipped {result.error}", file=sys.stderr)
            for write in writers:
                write(result)
            if stream:
                sys.stdout.flush()  # for a program that reads the results through a pipe
    except KeyboardInterrupt:
        if not (stream and tally.frames):  # for a stream, Ctrl-C is the usual end
            raise
    finally:
        if takes_sigterm:
            signal.signal(signal.SIGTERM, earlier_handler)
    return tally


def _where_results_are(arguments: argparse.Namespace) -> str:
    folders = [str(folder) for folder in (arguments.output, arguments.labels) if folder]
    if not folders:
        return "--output DIR saves and draws them."
    return f"The results are in {' and '.join(folders)}."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _classes(words: list[str], known: list[str]) -> list[str | int]:
    """Return the names and indices that --classes lists. A class's own name may hold a comma, or be a number."""
    names = []
    for word in words:
        if word in known:
            names.append(word.strip())
        else:
            names += [name.strip() for name in word.split(",") if name.strip()]

    classes: list[str | int] = []
    for name in names:
        is_index = name.isdecimal() and name not in known
        classes.append(int(name) if is_index else name)
    return classes


def _reason_for_threshold(detector: "Detector", arguments: argparse.Namespace) -> str:
    from memdet.inference.thresholds import Goal

    if arguments.threshold is not None:
        return ""
    if detector.run is None and detector.description is not None:
        return " (stored in the file)"
    if detector.summary is None or detector.summary.operating_point is None:
        return " (the default)"
    where = "on the training images" if detector.summary.on_training_images else "in validation"
    goal = Goal.of(None, arguments.recall, arguments.precision)
    if goal is None:
        return f" (the best F1 {where})"
    point = detector.operating_point_for(goal)
    return f" (precision {100 * point['precision']:.1f} and recall {100 * point['recall']:.1f} {where})"


def _print(result: "Result") -> None:
    if result.error is not None:
        return
    counts = Counter(detection.label for detection in result.detections)
    listed = ", ".join(f"{count} {label}" for label, count in counts.most_common())
    print(f"{result.name}: {listed or 'nothing'}")
