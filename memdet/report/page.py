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
from memdet.report.sections import describe_mistakes
from memdet.runs.description import RunDescription
from memdet.runs.layout import CONFIG_FILE, PLAN_FILE, SAMPLE_FILE
from memdet.runs.summary import ON_TRAINING_IMAGES
from memdet.units import GIB, format_size

SLOW_DATA_SHARE = 0.15  # above this share of a step, more workers are worth suggesting
AP_CURVES = {
    "obb/AP": "oriented AP",
    "obb/AP50": "oriented AP50",
    "bbox/AP": "box AP",
    "bbox/AP50": "box AP50",
    "segm/AP": "mask AP",
    "segm/AP50": "mask AP50",
}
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
    """Return the page of a run, from its files in `folder` and from what training has reported so far."""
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
    """Save the charts as pictures of their own."""
    charts = _progress_charts(history, evaluation)
    if evaluation:
        charts += evaluation["charts"]
    for chart in charts:
        save_picture(chart.picture(), manifest.free_path(CURVE_FILE.format(chart.name)), manifest)


def fill_page(template: str = "page.html", /, **content: Any) -> str:
    """Render one of the templates in this folder. Whatever text it is given stays text."""
    written = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M")
    shared = {"version": __version__, "written": written, "caveat": ON_TRAINING_IMAGES}
    page = _environment().get_template(template).render(**shared, **content)
    return page.encode(errors="replace").decode()  # a path may be any bytes


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent, encoding="utf-8")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters["score"] = lambda value: "–" if value is None else f"{value:.1f}"
    environment.filters["percent"] = lambda value: "–" if value is None else f"{100 * value:.1f}"
    environment.filters["size"] = lambda value: format_size(value) if value else "–"
    environment.filters["count"] = "{:,}".format
    environment.filters["mistakes"] = describe_mistakes
    return environment


def _read_if_there(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


@lru_cache(maxsize=1)
def _description(folder: Path, text: str) -> RunDescription:
    """Read a run's config.yaml. Its `text` is an argument so that it is parsed again only when it has changed."""
    if not text:
        return RunDescription(family="", arguments={}, classes=[])
    return RunDescription.read(folder, allow_detectron2=True)


def _facts(run: RunDescription, plan: dict[str, Any], history: History, classes: Sequence[str]) -> list[str]:
    """Describe what really ran, which differs from the plan after a recovery, or if the plan is for another machine."""
    class_noun = "class" if len(classes) == 1 else "classes"
    values_by_wording = {
        "{}": run.family,
        "{} " + class_noun: len(classes),
        "{} pixels": run.arguments.get("image_size"),
        "batch {}": run.setting("dataloader", "train").get("total_batch_size"),
        "micro-batch {:g}": history.last("micro_batch_size"),
        "checkpointing {} (planned)": plan.get("checkpointing"),
        "{} precision": run.precision,
    }
    return [wording.format(value) for wording, value in values_by_wording.items() if value]


def headlines_of(history: History, evaluation: dict[str, Any] | None) -> list[tuple[str, str]]:
    """Return the large figures at the top of the page, each as a label and a value."""
    if evaluation:
        headlines = _ap_headlines(evaluation["summary"].scores) + _threshold_headlines(evaluation)
    else:
        headlines = _ap_headlines({name: history.last(name) for name in AP_CURVES})
    loss = history.last("total_loss")
    if not headlines and loss is not None:
        headlines.append(("loss", f"{loss:.3g}"))
    return headlines


def _ap_headlines(scores: Mapping[str, float | None]) -> list[tuple[str, str]]:
    return [(label, f"{scores[name]:.1f}") for name, label in AP_CURVES.items() if scores.get(name) is not None]


def _threshold_headlines(evaluation: dict[str, Any]) -> list[tuple[str, str]]:
    point = evaluation["summary"].operating_point
    if not point:
        return []
    labels = {"precision": "precision", "recall": "recall", "f1": "best F1" if evaluation["is_tuned"] else "F1"}
    headlines = [(label, f"{100 * point[name]:.1f}") for name, label in labels.items() if point[name] is not None]
    if evaluation["has_one_threshold"]:
        headlines.append(("at threshold", f"{point['threshold']:g}"))
    return headlines


def _over_epochs(history: History, *charts: Chart) -> list[Chart]:
    """Leave out the empty charts, and give the others an axis of epochs."""
    return [replace(chart, steps_per_epoch=history.steps_per_epoch) for chart in charts if chart]


def _progress_charts(history: History, evaluation: dict[str, Any] | None) -> list[Chart]:
    loss_names = [name for name in history.names if name.startswith("loss")]
    loss_lines = []
    for name, colour in zip(loss_names, cycle(PALETTE)):
        positive = {step: value for step, value in history.series(name).items() if value > 0}  # the axis is logarithmic
        loss_lines.append(Line(name.removeprefix("loss_"), colour, positive))
    return _over_epochs(
        history,
        Chart("loss", "Loss", [Line("total", INK, history.series("total_loss"))]),
        _ap_chart(history, evaluation),
        Chart("loss_parts", "Parts of the loss", loss_lines, logarithmic=True),
        Chart("learning_rate", "Learning rate", [Line("learning rate", PALETTE[3], history.series("lr"))]),
    )


def _ap_chart(history: History, evaluation: dict[str, Any] | None) -> Chart:
    logged = [name for name in AP_CURVES if history.series(name)]
    lines = [Line(AP_CURVES[name], colour, history.series(name)) for name, colour in zip(logged, cycle(PALETTE))]
    chart = Chart("ap", "Average precision on the validation images", lines, y_top=100)
    if not evaluation:
        return chart
    summary = evaluation["summary"]
    if summary.on_training_images:
        chart = replace(chart, title="Average precision on the training images")
    return replace(chart, mark_x=summary.step, note="The dotted line marks the evaluation detailed below.")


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
    def planned_level(name: str) -> dict[int, float]:
        if not plan.get(name):
            return {}
        return dict.fromkeys((0, history.step), plan[name] / GIB)

    lines = []
    for (label, logged_as, planned_as), colour in zip(MEMORY_KINDS, cycle(PALETTE)):
        measured = {step: value / GIB for step, value in history.series(logged_as).items()}
        if measured:
            lines.append(Line(label, colour, measured, peaks=True))
            lines.append(Line(f"{label}, planned", colour, planned_level(planned_as), dashed=True))
    if lines:
        lines.append(Line("budget", MUTED, planned_level("budget_bytes"), dashed=True))
    return Chart("memory", "Peak memory", lines, y_label="GiB")


def _memory_rows(history: History, plan: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for label, logged_as, planned_as in MEMORY_KINDS:
        planned = plan.get(planned_as)
        measured = max(history.series(logged_as).values(), default=0)
        if planned or measured:
            rows.append({"label": label, "planned": planned, "measured": measured})
    return rows
