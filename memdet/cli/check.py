"""`memdet check`: count a dataset and list its problems."""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from memdet.cli.dataset_options import OPTION_FLAGS, add_dataset_options, dataset_keys, dataset_sources
from memdet.cli.selection import know_registered_names
from memdet.data.options import DatasetOptions
from memdet.data.problems import IMAGE_ERRORS, PROBLEMS_PAGE, Problem, by_kind, heading, stopping_errors
from memdet.errors import DataError

SHOWN_PER_KIND = 10
SPLIT_ROWS = {
    "images": "images",
    "background_images": "  with no object",
    "objects": "objects",
    "masks": "  with a mask",
    "turned": "  with a turned box",
    "crowd": "  crowd regions",
}
SIZE_ROWS = {"image_width": "image width", "image_height": "image height", "object_size": "object, sqrt(w*h)"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser, OPTION_FLAGS)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="PATH",
        help="where to draw sample images with their labels: a folder, .jpg or .png",
    )
    parser.add_argument("--overwrite", action="store_true", help="also replace a file that memdet did not write")
    parser.add_argument("--all", action="store_true", help=f"list every problem, not {SHOWN_PER_KIND} of each kind")
    parser.add_argument("--json", action="store_true", help="print only JSON, with every problem")


def run(arguments: argparse.Namespace) -> int:
    from memdet.data.annotations.records import Dataset
    from memdet.data.checks.labels import check_dataset, check_trainable
    from memdet.data.checks.preview import sheet_path, write_sheet
    from memdet.data.checks.scan import survey_images
    from memdet.data.checks.statistics import summarise, tile_choices
    from memdet.data.datasets.catalog import read_dataset
    from memdet.data.progress import waiting
    from memdet.data.splits.splitting import split_images

    sources = dataset_sources(arguments, "check")
    know_registered_names(arguments)
    try:
        with waiting("Reading labels"):
            dataset = read_dataset(sources, DatasetOptions.of(dataset_keys(arguments, "check")))
    except DataError as error:
        if arguments.json:  # a program that reads the JSON gets the error in the usual shape
            source = " + ".join(sources)
            problem = Problem("unreadable-labels", source, str(error))
            print(json.dumps(summarise(Dataset([], {}, "unknown", source, []), [problem]), indent=2))
        raise

    val_sources = [os.path.abspath(source) for source in arguments.val_data or ()]
    sheet = sheet_path([*(dataset.joined or [dataset.source]), *val_sources], arguments.output, arguments.overwrite)
    survey = survey_images(dataset, progress=True)
    splitting = split_images(survey)
    problems = [*check_dataset(dataset, survey), *splitting.problems]
    errors = stopping_errors(problems, dataset.options.skip_bad_images)
    if not errors:  # the images that are skipped may have held all the objects
        errors = check_trainable(dataset.source, splitting.splits)
        problems += errors
    has_sheet = write_sheet(survey, problems, sheet)

    summary = summarise(survey.dataset, problems)
    summary["pixels"] = {**survey.rule.keys(), "deep_images": survey.deep_images, "note": survey.note}
    summary["sheet"] = str(sheet) if has_sheet else None
    summary["tiles"] = tile_choices(survey.dataset)
    summary["scoring"] = {
        "held_out": splitting.held_out,
        "on_training_images": sorted(splitting.on_training_images),
        "notes": splitting.notes,
    }
    if arguments.json:
        print(json.dumps(summary, indent=2))
    else:
        most_shown = len(problems) if arguments.all else SHOWN_PER_KIND
        print(*_figures(summary), *_problems(problems, most_shown), *_verdict(summary, errors), sep="\n")
    return DataError.exit_status if errors else 0


def _figures(summary: dict[str, Any]) -> Iterator[str]:
    yield f"{summary['source']} ({summary['format']})"
    if summary["splits"]:
        yield from _table("", list(summary["splits"]), _count_rows(summary))
    size_rows = [(title, list(summary[key].values())) for key, title in SIZE_ROWS.items() if summary[key]]
    if size_rows:
        yield from _table("in pixels", ["least", "5%", "median", "95%", "most"], size_rows)
    densest = summary["densest"]
    if densest["objects"]:
        yield f"\nMost objects in one image: {densest['objects']:,}, in {densest['file']}"
    yield from _tile_choices(summary["tiles"])
    if summary["pixels"]["note"]:
        yield f"\n{summary['pixels']['note']}"


def _count_rows(summary: dict[str, Any]) -> list[tuple[str, list[int]]]:
    """Return each row's title, and its count for each split."""
    splits = summary["splits"].values()
    rows = []
    for key, title in SPLIT_ROWS.items():
        counts = [split[key] for split in splits]
        is_detail = title.startswith(" ")
        if any(counts) or not is_detail:
            rows.append((title, counts))
    rows.append((f"classes: {len(summary['classes']):,}", []))
    for name in summary["classes"]:
        rows.append((f"  {name}", [split["per_class"][name] for split in splits]))
    return rows


def _tile_choices(choices: list[dict[str, Any]]) -> Iterator[str]:
    if not choices:
        return
    if not any(choice["tile_size"] for choice in choices):
        yield f"\ntrain.tile_size=auto chooses whole images, not tiles: {choices[0]['reason']}."
        return
    yield "\nWhat train.tile_size=auto chooses:"
    for choice in choices:
        chosen = f"tiles of {choice['tile_size']} pixels" if choice["tile_size"] else "whole images"
        yield f"  at train.image_size={choice['image_size']}, {chosen}: {choice['reason']}"


def _table(corner: str, columns: Sequence[str], rows: Sequence[tuple[str, Sequence[float]]]) -> Iterator[str]:
    from rich.cells import cell_len  # a Chinese or Japanese letter is two cells wide

    lines = [(corner, columns)]
    for title, values in rows:
        lines.append((title, [f"{value:,.0f}" for value in values]))
    title_width = max(cell_len(title) for title, _ in lines)
    yield ""
    for title, cells in lines:
        padding = " " * (title_width - cell_len(title))
        numbers = "".join(f"{cell:>11}" for cell in cells)
        yield f"{title}{padding}{numbers}".rstrip()


def _problems(problems: list[Problem], most_shown: int) -> Iterator[str]:
    for kind, group in by_kind(problems).items():
        yield f"\n{group[0].severity.upper()}: {heading(kind, len(group))} [{kind}]"
        for problem in group[:most_shown]:
            yield f"  {problem}"
        if len(group) > most_shown:
            yield f"  and {len(group) - most_shown:,} more, which --all lists"
    if problems:
        yield f"\nThe manual's page {PROBLEMS_PAGE} explains each problem and its remedy, under the name in brackets."


def _verdict(summary: dict[str, Any], errors: list[Problem]) -> Iterator[str]:
    yield ""
    if summary["sheet"]:
        yield f"Samples with their labels drawn: {summary['sheet']}"
    if not errors:
        ready = "Ready to train."
        if any(problem["kind"] in IMAGE_ERRORS for problem in summary["problems"]):
            ready = "Ready to train, without the images that are missing or bad."
        yield " ".join([ready, *summary["scoring"]["notes"]])
        return
    noun = "errors" if len(errors) > 1 else "error"
    yield f"Not ready to train: {len(errors):,} {noun}."
    if any(error.kind in IMAGE_ERRORS for error in errors):
        yield "To train without the images that are missing or bad, set dataloader.dataset.skip_bad_images=True."
