"""Runs side by side: their scores, their time, and the settings in which they differ."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memdet.config.differences import differing_settings
from memdet.report.history import History
from memdet.runs.checkpoints import label_fingerprints
from memdet.runs.description import RunDescription
from memdet.runs.layout import METRICS_FILE
from memdet.runs.summary import Summary, read_summaries
from memdet.tables import format_table
from memdet.units import format_duration

SHAPES = {"bbox": "box", "segm": "mask", "obb": "oriented"}  # the kinds of score, and what a reader calls them
HEADLINE_SCORES = ("AP", "AP50", "AP75")
LONGEST_CELL = 44  # in a console; the page and the JSON have the whole value
ABSENT = "-"

Scores = dict[str, float | None]


@dataclass(frozen=True)
class ComparedRun:
    """One run, as `memdet compare --json` prints it."""

    run: str  # its folder, as it was given
    scores: Scores  # of its best weights, on the validation images; empty before its first validation
    test_scores: Scores  # of the same weights, if the data has a test split
    settings: dict[str, Any]  # only those in which the runs differ
    steps: int  # that it has done
    planned_steps: int | None
    best_step: int | None
    epochs: float | None
    step_seconds: float | None
    training_seconds: float | None  # of all its steps, without validation
    trained_on: str | None  # cpu or cuda


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[list[str]]  # each is a label, and then a cell for each run


@dataclass(frozen=True)
class Comparison:
    """What `memdet.compare` returns. Printing it gives the table that the command shows."""

    runs: list[ComparedRun]
    warnings: list[str]  # why some scores cannot be compared

    @property
    def names(self) -> list[str]:
        """The folders' own names, unless two share one."""
        names = [Path(run.run).resolve().name for run in self.runs]
        if len(set(names)) == len(names):
            return names
        return [run.run for run in self.runs]

    @property
    def sections(self) -> list[Section]:
        scores = [run.scores for run in self.runs]
        test_scores = [run.test_scores for run in self.runs]
        sections = [
            Section("Validation scores of the best weights", _headline_rows(scores)),
            Section("Validation AP by class", _class_rows(scores)),
            Section("Test scores of the best weights", _headline_rows(test_scores)),
            Section("Length and time", self._time_rows()),
            Section("Settings that differ", self._setting_rows()),
        ]
        return [section for section in sections if section.rows]

    def __str__(self) -> str:
        rows = [["", *self.names]]
        for section in self.sections:
            rows += [[], [section.title]]
            for label, *cells in section.rows:
                rows.append([f"  {label}", *map(_shortened, cells)])
        if not self.runs[0].settings:
            rows += [[], ["The runs have the same settings."]]
        return format_table(rows)

    def _time_rows(self) -> list[list[str]]:
        def row(label: str, field: str, show: Callable[[Any], str]) -> list[str]:
            values = [getattr(run, field) for run in self.runs]
            return [label, *(ABSENT if value is None else show(value) for value in values)]

        return [
            ["steps", *map(_steps_done, self.runs)],
            row("epochs", "epochs", "{:.1f}".format),
            row("best at step", "best_step", "{:,}".format),
            row("time of a step", "step_seconds", format_duration),
            row("time without validation", "training_seconds", format_duration),
            row("device", "trained_on", str),
        ]

    def _setting_rows(self) -> list[list[str]]:
        return [[key, *(_setting_text(key, run.settings[key]) for run in self.runs)] for key in self.runs[0].settings]


@dataclass(frozen=True)
class RunFiles:
    """What a comparison reads of a run. It needs no weights, so it opens any run."""

    folder: Path
    record: RunDescription
    history: History
    summaries: dict[str, Summary]

    @classmethod
    def read(cls, folder: Path) -> "RunFiles":
        record = RunDescription.read(folder, allow_detectron2=True)
        history = History()
        history.add_logged(folder / METRICS_FILE, steps=sys.maxsize)
        return cls(folder, record, history, read_summaries(folder))


def compare_runs(runs: Sequence[RunFiles]) -> Comparison:
    settings = differing_settings([run.record for run in runs])
    compared = [_describe(run, own) for run, own in zip(runs, settings, strict=True)]
    return Comparison(compared, _warnings(runs))


def _describe(run: RunFiles, settings: dict[str, Any]) -> ComparedRun:
    history = run.history
    best, test = run.summaries.get("best"), run.summaries.get("test")
    if best:
        best_step, scores = best.step, best.scores
    else:  # a run of a detectron2 config has only its log
        best_step, scores = _best_in_history(history)

    step_seconds = history.mean("time")
    planned_steps = run.record.value("train.max_iter")
    return ComparedRun(
        run=str(run.folder),
        scores=scores,
        test_scores=test.scores if test else {},
        settings=settings,
        steps=history.step,
        planned_steps=planned_steps if isinstance(planned_steps, int) else None,
        best_step=best_step,
        epochs=history.last("epoch"),
        step_seconds=step_seconds,
        training_seconds=None if step_seconds is None else step_seconds * history.step,
        trained_on=run.record.trained_on,
    )


def _best_in_history(history: History) -> tuple[Any, Scores]:
    """Return the step whose mean of box and mask AP is highest, as training picks it, and that step's scores."""
    box_ap, mask_ap = history.series("bbox/AP"), history.series("segm/AP")
    if not box_ap:
        return None, {}
    step = max(box_ap, key=lambda step: box_ap[step] + mask_ap.get(step, 0))
    return step, {name: history.series(name).get(step) for name in history.names if "/A" in name}


def _warnings(runs: Sequence[RunFiles]) -> list[str]:
    warnings = []
    for summary_name, split in (("best", "validation"), ("test", "test")):
        scored = [run for run in runs if summary_name in run.summaries]
        warnings += _other_images(scored, summary_name, split)
    warnings = warnings or _other_labels(runs)

    for run in runs:
        best = run.summaries.get("best")
        if best and best.on_training_images:
            warnings.append(f"{run.folder} was scored on its training images, so its scores are too high.")
        if not best and run.history.series("bbox/AP"):
            warnings.append(
                f"{run.folder} does not record which images it was scored on. Check that they are the same."
            )
    return warnings


def _other_images(runs: Sequence[RunFiles], summary_name: str, split: str) -> list[str]:
    by_images: dict[str, list[RunFiles]] = {}
    for run in runs:
        by_images.setdefault(run.summaries[summary_name].fingerprint, []).append(run)
    if len(by_images) < 2:
        return []

    groups = []
    for group in by_images.values():
        count = group[0].summaries[summary_name].image_count
        groups.append(f"{' and '.join(str(run.folder) for run in group)} on {count:,}")
    return [
        f"The runs were scored on different {split} images ({'; '.join(groups)}), so a difference in their scores may "
        "come from the images. To score them on the same ones, run `memdet eval RUN --data DATA` for each."
    ]


def _other_labels(runs: Sequence[RunFiles]) -> list[str]:
    """Two datasets may name their images alike, and labels may be corrected between two runs."""
    fingerprints = {label_fingerprints(run.folder).get("val") for run in runs} - {None}
    class_lists = {tuple(run.record.classes) for run in runs}
    if len(fingerprints) < 2 and len(class_lists) < 2:
        return []
    return [
        "The runs were scored on different images or labels, although the files have the same names, so a difference "
        "in their scores may come from the data."
    ]


def _headline_rows(scores: Sequence[Scores]) -> list[list[str]]:
    rows = []
    for shape, word in SHAPES.items():
        for name in HEADLINE_SCORES:
            rows += _score_row(f"{word} {name}", f"{shape}/{name}", scores)
    return rows


def _class_rows(scores: Sequence[Scores]) -> list[list[str]]:
    names: dict[str, None] = {}
    for own in scores:
        names |= dict.fromkeys(own)
    rows = []
    for shape, word in SHAPES.items():
        for name in names:
            if name.startswith(f"{shape}/AP-"):
                rows += _score_row(f"{name.removeprefix(f'{shape}/AP-')} ({word})", name, scores)
    return rows


def _score_row(label: str, name: str, scores: Sequence[Scores]) -> list[list[str]]:
    """Return the row of one score, or no row if no run has it."""
    values = [own.get(name) for own in scores]
    if all(value is None for value in values):
        return []
    return [[label, *(ABSENT if value is None else f"{value:.1f}" for value in values)]]


def _steps_done(run: ComparedRun) -> str:
    if run.planned_steps is not None and run.steps < run.planned_steps:
        return f"{run.steps:,} of {run.planned_steps:,}"
    return f"{run.steps:,}"


def _setting_text(key: str, value: Any) -> str:
    if value is None:
        return ABSENT
    if key.endswith("_target_") and str(value).startswith(("memdet.", "torch.")):
        return str(value).rpartition(".")[2]
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def _shortened(text: str) -> str:
    """Keep the end, since that is where two paths differ."""
    if len(text) <= LONGEST_CELL:
        return text
    return "..." + text[-(LONGEST_CELL - 3) :]
