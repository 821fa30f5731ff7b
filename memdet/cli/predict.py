"""`memdet predict`"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from memdet.cli.run_options import add_prediction_options, add_run, is_override
from memdet.cli.selection import know_registered_names
from memdet.errors import InputError

if TYPE_CHECKING:
    from memdet.inference.detector import Detector
    from memdet.inference.result import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "images",
        metavar="FILE_OR_FOLDER",
        nargs="+",
        help="images, videos, or folders of them; a KEY=VALUE, such as model.nms_threshold=0.3, is an override",
    )
    parser.add_argument("--threshold", metavar="T", type=_threshold, help="least score (default: the run's best F1)")
    parser.add_argument("--classes", metavar="A,B", action="append", help="keep only these classes")
    parser.add_argument("--labels", metavar="DIR", type=Path, help="write YOLO labels here, to correct and train on")
    parser.add_argument("--output", metavar="DIR", type=Path, help="write JSON, COCO results, a CSV and drawings here")
    parser.add_argument("--no-draw", action="store_true", help="with --output, leave out the drawings")
    parser.add_argument("--json", action="store_true", help="print the detections as JSON")
    add_prediction_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from memdet.inference.detector import Detector
    from memdet.inference.inputs import expanded, input_files
    from memdet.inference.labels import LabelFolder
    from memdet.inference.outputs import DRAWN_FOLDER, OutputFolder, json_list

    drawn = arguments.output / DRAWN_FOLDER if arguments.output and not arguments.no_draw else None
    overrides = [word for word in arguments.images if is_override(word)]
    if not (paths := expanded([Path(word) for word in arguments.images if word not in overrides])):
        raise InputError("No image or folder is given.")
    files = input_files(paths, drawn, arguments.labels)
    know_registered_names(arguments)
    options = {"weights": arguments.weights, "device": arguments.device, "overrides": overrides}
    detector = Detector.load(arguments.run, **options, tile_size=arguments.tile_size)
    classes = arguments.classes and detector.class_ids(_classes(arguments.classes, detector.classes))
    print(f"Using {detector.describe()}, at threshold {_explain(detector, arguments.threshold)}.", file=sys.stderr)

    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        writers: list[Callable[[Result], None]] = [_print]
        if arguments.labels:
            labels = LabelFolder(arguments.labels, paths, detector.classes, overwrite=arguments.overwrite)
            labels.require_own_names(input_files(paths, drawn, arguments.labels))
            writers.append(labels.add)
        if arguments.output:
            folder = OutputFolder(
                arguments.output, detector.classes, draw=bool(drawn), table=True, overwrite=arguments.overwrite
            )
            writers.append(stack.enter_context(folder).add)
        if arguments.json:
            append = stack.enter_context(json_list(sys.stdout))
            writers[0] = lambda result: append(result.to_json())
        batch_size = arguments.batch_size or detector.predictor.default_batch_size
        for result in detector.predict_all(files, arguments.threshold, batch_size=batch_size, classes=classes):
            counts.update(
                {
                    "bad" if result.error else "image" if result.frame is None else "frame": 1,
                    "object": len(result.detections),
                }
            )
            if result.error:
                print(f"memdet: skipped {result.error}", file=sys.stderr)
            for write in writers:
                write(result)

    bad = f" {counts['bad']} could not be read." if counts["bad"] else ""
    folders = " and ".join(str(folder) for folder in (arguments.output, arguments.labels) if folder)
    where = f"The results are in {folders}." if folders else "--output DIR saves and draws them."
    nouns = [noun for noun in ("image", "frame") if counts[noun]] or ["image"]
    objects, *seen = (f"{counts[noun]} {noun}{'s' * (counts[noun] != 1)}" for noun in ("object", *nouns))
    print(f"Found {objects} in {' and '.join(seen)}.{bad} {where}", file=sys.stderr)
    if arguments.labels and labels.kept:
        print(f"{labels.kept} label files were there already, and stay. --overwrite replaces them.", file=sys.stderr)
    return InputError.exit_status if counts["bad"] else 0


def _threshold(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a score between 0 and 1")


def _classes(words: list[str], known: list[str]) -> list[str | int]:
    """A name may hold a comma, or be a number."""
    names = [name.strip() for word in words for name in ([word] if word in known else word.split(",")) if name.strip()]
    return [int(name) if name.isdecimal() and name not in known else name for name in names]


def _explain(detector: "Detector", threshold: float | None) -> str:
    if threshold is not None:
        return f"{threshold:g}"
    if detector.run is None and detector.description is not None:
        return f"{detector.threshold:g} (stored in the file)"
    if detector.summary is None or detector.summary.operating_point is None:
        return f"{detector.threshold:g} (the default)"
    where = "on the training images" if detector.summary.on_training_images else "in validation"
    return f"{detector.threshold:g} (the best F1 {where})"


def _print(result: "Result") -> None:
    if result.error is None:
        labels = Counter(detection.label for detection in result.detections)
        print(f"{result.name}: {', '.join(f'{count} {label}' for label, count in labels.most_common()) or 'nothing'}")
