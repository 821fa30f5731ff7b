"""report.html: the course of a run, with everything that it shows held in the one file."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache, lru_cache
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2

from memdet import __version__
from memdet.manifest import Manifest
from memdet.report.charts import INK, MUTED, PALETTE, Chart, Line, data_uri
from memdet.report.files import CURVE_FILE, save_picture
from memdet.report.history import History
from memdet.runs.description import RunDescription
from memdet.runs.layout import CONFIG_FILE, PLAN_FILE, SAMPLE_FILE
from memdet.runs.summary import ON_TRAINING_IMAGES
from memdet.units import GIB, format_size

SLOW_DATA_SHARE = 0.15  # above this share of a step, more workers are worth suggesting
AP_CURVES = {"bbox/AP": "box AP", "bbox/AP50": "box AP50", "segm/AP": "mask AP", "segm/AP50": "mask AP50"}
MEMORY_KINDS = (  # label, its name in metrics.json, its name in plan.json
    ("allocated", "peak_memory_bytes", "peak_allocated_bytes"),
    ("reserved", "peak_reserved_bytes", "peak_reserved_bytes"),
)


def render_page(
    folder: Path,
    classes: Sequence[str],
    history: History,
    evaluation: dict[str, Any] | None,
    running: bool,
    test_scores: Mapping[str, float | None],
    on_training_images: Collection[str],
) -> str:
    config_text = _read_if_there(folder / CONFIG_FILE)
    run = _description(folder, config_text)
    plan = json.loads(_read_if_there(folder / PLAN_FILE) or "{}")
    return fill_page(
        name=folder.resolve().name,
        running=running,
        step=history.step,
        steps_per_epoch=history.steps_per_epoch,
        last_step=run.setting("train").get("max_iter"),
        facts=_facts(run, plan, history, classes),
        headlines=headlines_of(history, evaluation),
        test_headlines=_ap_headlines(test_scores),
        on_training_images=on_training_images,
        progress=_progress_charts(history, evaluation),
        costs=_over_epochs(history, _time_chart(history), _memory_chart(history, plan)),
        memory=_memory_rows(history, plan),
        plan=plan,
        evaluation=evaluation,
        samples=[data_uri("image/jpeg", path.read_bytes()) for path in sorted(folder.glob(SAMPLE_FILE.format("*")))],
        run=run,
        config_name=CONFIG_FILE,
        config_text=config_text,
    )


def write_curves(manifest: Manifest, history: History, evaluation: dict[str, Any] | None) -> None:
    for chart in [*_progress_charts(history, evaluation), *(evaluation["charts"] if evaluation else ())]:
        save_picture(chart.picture(), manifest.free_path(CURVE_FILE.format(chart.name)), manifest)


def fill_page(**content: Any) -> str:
    written = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M")
    page = _template().render(version=__version__, written=written, caveat=ON_TRAINING_IMAGES, **content)
    return page.encode(errors="replace").decode()  # a path may be any bytes


@cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent, encoding="utf-8")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters["score"] = lambda value: "–" if value is None else f"{value:.1f}"
    environment.filters["size"] = lambda value: format_size(value) if value else "–"
    environment.filters["count"] = "{:,}".format
    return environment.get_template("page.html")


def _read_if_there(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


@lru_cache(maxsize=1)
def _description(folder: Path, text: str) -> RunDescription:
    """Parse it again only when its text has changed."""
    return (
        RunDescription.read(folder, allow_detectron2=True)
        if text
        else RunDescription(family="", arguments={}, classes=[])
    )


def _facts(run: RunDescription, plan: dict[str, Any], history: History, classes: Sequence[str]) -> list[str]:
    """What ran, which is not the plan after a recovery, or where the plan is for another machine."""
    facts = {
        "{}": run.family,
        "{} class" if len(classes) == 1 else "{} classes": len(classes),
        "{} pixels": run.arguments.get("image_size"),
        "batch {}": run.setting("dataloader", "train").get("total_batch_size"),
        "micro-batch {:g}": history.last("micro_batch_size"),
        "checkpointing {} (planned)": plan.get("checkpointing"),
        "{} precision": run.precision,
    }
    return [wording.format(value) for wording, value in facts.items() if value]


def headlines_of(history: History, evaluation: dict[str, Any] | None) -> list[tuple[str, str]]:
    scores = evaluation["summary"].scores if evaluation else {name: history.last(name) for name in AP_CURVES}
    headlines = _ap_headlines(scores)
    if evaluation and (point := evaluation["summary"].operating_point):
        shares = {"precision": "precision", "recall": "recall", "f1": "best F1" if evaluation["is_tuned"] else "F1"}
        headlines += [(label, f"{100 * point[name]:.1f}") for name, label in shares.items() if point[name] is not None]
        headlines.append(("at threshold", f"{point['threshold']:g}"))
    if not headlines and (loss := history.last("total_loss")) is not None:
        headlines.append(("loss", f"{loss:.3g}"))
    return headlines


def _ap_headlines(scores: Mapping[str, float | None]) -> list[tuple[str, str]]:
    return [(label, f"{scores[name]:.1f}") for name, label in AP_CURVES.items() if scores.get(name) is not None]


def _over_epochs(history: History, *charts: Chart) -> list[Chart]:
    return [replace(chart, steps_per_epoch=history.steps_per_epoch) for chart in charts if chart]


def _progress_charts(history: History, evaluation: dict[str, Any] | None) -> list[Chart]:
    def positive(name: str) -> dict[int, float]:
        return {step: value for step, value in history.series(name).items() if value > 0}

    names = [name for name in history.names if name.startswith("loss")]
    parts = [Line(name.removeprefix("loss_"), colour, positive(name)) for name, colour in zip(names, cycle(PALETTE))]
    scores = [Line(AP_CURVES[name], colour, history.series(name)) for name, colour in zip(AP_CURVES, cycle(PALETTE))]
    best_step = evaluation["summary"].step if evaluation else None
    note = "" if best_step is None else "The dotted line marks the evaluation detailed below."
    images = "training" if evaluation and evaluation["summary"].on_training_images else "validation"
    return _over_epochs(
        history,
        Chart("loss", "Loss", [Line("total", INK, history.series("total_loss"))]),
        Chart("ap", f"Average precision on the {images} images", scores, y_top=100, mark_x=best_step, note=note),
        Chart("loss_parts", "Parts of the loss", parts, logarithmic=True),
        Chart("learning_rate", "Learning rate", [Line("learning rate", PALETTE[3], history.series("lr"))]),
    )


def _time_chart(history: History) -> Chart:
    step_seconds, data_seconds = history.mean("time"), history.mean("data_time")
    note = ""
    if step_seconds and data_seconds is not None:
        share = min(data_seconds / step_seconds, 1)
        note = f"A step takes {step_seconds:.3g} s: {1 - share:.0%} model, {share:.0%} data."
        if share > SLOW_DATA_SHARE:
            note += " Raise dataloader.train.num_workers, or store the images at a smaller size."

    def line(label: str, colour: str, name: str) -> Line:
        points = history.series(name)
        if len(points) > 2:
            points.pop(1, None)  # the first step starts the workers, and would flatten the rest
        return Line(label, colour, points, filled=True)

    lines = [line("whole step", PALETTE[0], "time"), line("waiting for data", PALETTE[1], "data_time")]
    return Chart("time", "Where the time goes", lines, y_label="seconds per step", note=note)


def _memory_chart(history: History, plan: dict[str, Any]) -> Chart:
    def level(name: str) -> dict[int, float]:
        return dict.fromkeys((0, history.step), plan[name] / GIB) if plan.get(name) else {}

    lines = []
    for (label, logged_as, planned_as), colour in zip(MEMORY_KINDS, cycle(PALETTE)):
        if measured := {step: value / GIB for step, value in history.series(logged_as).items()}:
            lines.append(Line(label, colour, measured, peaks=True))
            lines.append(Line(f"{label}, planned", colour, level(planned_as), dashed=True))
    if lines:
        lines.append(Line("budget", MUTED, level("budget_bytes"), dashed=True))
    return Chart("memory", "Peak memory", lines, y_label="GiB")


def _memory_rows(history: History, plan: dict[str, Any]) -> list[dict[str, Any]]:
    rows = [
        {
            "label": label,
            "planned": plan.get(planned_as),
            "measured": max(history.series(logged_as).values(), default=0),
        }
        for label, logged_as, planned_as in MEMORY_KINDS
    ]
    return [row for row in rows if row["planned"] or row["measured"]]
