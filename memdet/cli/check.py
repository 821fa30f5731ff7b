"""`memdet check`: count a dataset and list its problems."""

import argparse
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from memdet.cli.selection import add_registration, add_val_data, know_registered_names
from memdet.data.options import CHOICES, PREFIX, DatasetOptions
from memdet.data.problems import IMAGE_ERRORS, Problem, by_kind, heading
from memdet.errors import ConfigError, DataError, InputError

SHOWN_PER_KIND = 10
OPTION_FLAGS = {
    "format": "which labels to read, where a folder holds several kinds",
    "classes": "those to keep, as [cat,dog], or new names, as '{kitten: cat, bird: null}'",
    "class_list": "the file that names the classes of YOLO or of masks, where several disagree",
    "splits": "whether the names of folders or of label files give the splits, or none do",
    "crowd": "read iscrowd=1 as ordinary objects, or as regions to ignore even if most are",
    "encoding": "the label files' code page, such as cp1251 or gbk",
    "orientation": "whether labels are for a rotated photo's pixels as stored, or upright",
    "levels": "the values of deep pixels that become black and white, as [LOW,HIGH]",
    "bands": "the one or three bands or pages to use, counted from 0, as [2,1,0]",
    "colours": "whether transparency and HDR are shown as a viewer does, or the values are taken as stored",
}
SPLIT_ROWS = {
    "images": "images",
    "background_images": "  with no object",
    "objects": "objects",
    "masks": "  with a mask",
    "crowd": "  crowd regions",
}
SIZE_ROWS = {"image_width": "image width", "image_height": "image height", "object_size": "object, sqrt(w*h)"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        metavar="DATA",
        nargs="*",
        help=f"a dataset's folder, label file, zip or name; several are joined. Also KEY=VALUE, for {PREFIX}*",
    )
    parser.add_argument("--data", action="append", default=[], help="the same, as `memdet train` takes it")
    add_val_data(parser)
    add_registration(parser)
    for key, text in OPTION_FLAGS.items():
        parser.add_argument(f"--{key.replace('_', '-')}", choices=CHOICES.get(key), help=text)
    parser.add_argument("--output", type=Path, metavar="PATH", help="a folder, .jpg or .png for the sheet of samples")
    parser.add_argument("--overwrite", action="store_true", help="also replace a file that memdet did not write")
    parser.add_argument("--all", action="store_true", help=f"list every problem, not {SHOWN_PER_KIND} of each kind")
    parser.add_argument("--json", action="store_true", help="print only JSON, with every problem")


def run(arguments: argparse.Namespace) -> int:
    from memdet.data.annotations.records import Dataset
    from memdet.data.checks.labels import check_dataset
    from memdet.data.checks.preview import sheet_path, write_sheet
    from memdet.data.checks.scan import survey_images
    from memdet.data.checks.statistics import summarise, tile_choices
    from memdet.data.datasets.catalog import read_dataset
    from memdet.data.progress import waiting
    from memdet.data.splits.splitting import split_images

    overrides = [word for word in arguments.words if re.match(r"[\w.]+=", word) and not os.path.exists(word)]
    sources = [word for word in arguments.words if word not in overrides] + arguments.data
    if not sources:
        raise InputError("Name a dataset: memdet check DATA")
    know_registered_names(arguments)
    try:
        with waiting("Reading labels"):
            dataset = read_dataset(sources, _options(arguments, overrides))
    except DataError as error:
        if arguments.json:
            source = " + ".join(sources)
            problem = Problem("unreadable-labels", source, str(error))
            print(json.dumps(summarise(Dataset([], {}, "unknown", source, []), [problem]), indent=2))
        raise
    val_sources = [os.path.abspath(source) for source in arguments.val_data or ()]
    sheet = sheet_path([*(dataset.joined or [dataset.source]), *val_sources], arguments.output, arguments.overwrite)
    survey = survey_images(dataset, progress=True)
    splitting = split_images(survey)
    problems = [*check_dataset(dataset, survey), *splitting.problems]
    has_sheet = write_sheet(survey, problems, sheet)
    pixels = {**survey.rule.keys(), "deep_images": survey.deep_images, "note": survey.note}
    summary = {**summarise(survey.dataset, problems), "pixels": pixels, "sheet": str(sheet) if has_sheet else None}
    summary["tiles"] = tile_choices(survey.dataset)
    summary["scoring"] = {
        "held_out": splitting.held_out,
        "on_training_images": sorted(splitting.on_training_images),
        "notes": splitting.notes,
    }
    errors = [problem for problem in problems if problem.severity == "error"]
    if arguments.json:
        print(json.dumps(summary, indent=2))
    else:
        shown = len(problems) if arguments.all else SHOWN_PER_KIND
        print(*_figures(summary), *_problems(problems, shown), *_verdict(summary, errors), sep="\n")
    return DataError.exit_status if errors else 0


def _options(arguments: argparse.Namespace, overrides: list[str]) -> DatasetOptions:
    from memdet.config.overrides import parse_overrides

    flags = [f"{PREFIX}{key}={value}" for key in OPTION_FLAGS if (value := getattr(arguments, key)) is not None]
    keys = parse_overrides(flags)
    if arguments.val_data:
        keys |= parse_overrides({f"{PREFIX}val_data": arguments.val_data})
    for key, value in parse_overrides(overrides).items():
        if not key.startswith(PREFIX):
            raise ConfigError(f"memdet check takes the keys that begin with '{PREFIX}', and not '{key}'.")
        if keys.setdefault(key, value) != value:
            raise ConfigError(
                f"--{key.removeprefix(PREFIX).replace('_', '-')} and {key} set the same thing. Give only one."
            )
    return DatasetOptions.of({key.removeprefix(PREFIX): value for key, value in keys.items()})


def _figures(summary: dict[str, Any]) -> Iterator[str]:
    splits = summary["splits"]
    yield f"{summary['source']} ({summary['format']})"
    if splits:
        rows = [(title, [split[key] for split in splits.values()]) for key, title in SPLIT_ROWS.items()]
        rows = [(title, values) for title, values in rows if any(values) or not title.startswith(" ")]
        rows.append((f"classes: {len(summary['classes']):,}", []))
        rows += [(f"  {name}", [split["per_class"][name] for split in splits.values()]) for name in summary["classes"]]
        yield from _table("", list(splits), rows)
    if sizes := [(title, list(summary[key].values())) for key, title in SIZE_ROWS.items() if summary[key]]:
        yield from _table("in pixels", ["least", "5%", "median", "95%", "most"], sizes)
    if summary["densest"]["objects"]:
        yield f"\nMost objects in one image: {summary['densest']['objects']:,}, in {summary['densest']['file']}"
    if any(choice["tile_size"] for choice in summary["tiles"]):
        yield "\nWhat train.tile_size=auto chooses:"
        for choice in summary["tiles"]:
            shown = f"tiles of {choice['tile_size']} pixels" if choice["tile_size"] else "whole images"
            yield f"  at train.image_size={choice['image_size']}, {shown}: {choice['reason']}"
    elif summary["tiles"]:
        yield f"\ntrain.tile_size=auto chooses whole images, not tiles: {summary['tiles'][0]['reason']}."
    if summary["pixels"]["note"]:
        yield f"\n{summary['pixels']['note']}"


def _table(corner: str, columns: Sequence[str], rows: Sequence[tuple[str, Sequence[float]]]) -> Iterator[str]:
    from rich.cells import cell_len

    lines = [(corner, columns), *((title, [f"{value:,.0f}" for value in values]) for title, values in rows)]
    width = max(cell_len(title) for title, _ in lines)
    yield ""
    for title, cells in lines:
        yield (title + " " * (width - cell_len(title)) + "".join(f"{cell:>11}" for cell in cells)).rstrip()


def _problems(problems: list[Problem], shown: int) -> Iterator[str]:
    for kind, group in by_kind(problems).items():
        yield f"\n{group[0].severity.upper()}: {heading(kind, len(group))}"
        yield from (f"  {problem}" for problem in group[:shown])
        if len(group) > shown:
            yield f"  and {len(group) - shown:,} more, which --all lists"


def _verdict(summary: dict[str, Any], errors: list[Problem]) -> Iterator[str]:
    yield ""
    if summary["sheet"]:
        yield f"Samples with their labels drawn: {summary['sheet']}"
    if not errors:
        yield " ".join(["Ready to train.", *summary["scoring"]["notes"]])
        return
    yield f"Not ready to train: {len(errors):,} error{'s' if len(errors) > 1 else ''}."
    if any(error.kind in IMAGE_ERRORS for error in errors):
        yield "To train without the images that are missing or bad, set dataloader.dataset.skip_bad_images=True."
