"""The page of `memdet compare --output`: the table, and the runs' curves drawn over one another."""

from collections.abc import Callable, Sequence
from itertools import cycle

from memdet.report.charts import PALETTE, Chart, Line
from memdet.report.comparison import SHAPES, Comparison, RunFiles
from memdet.report.history import History
from memdet.report.page import fill_page

Points = dict[float, float] | dict[int, float]


def render_comparison(comparison: Comparison, runs: Sequence[RunFiles]) -> str:
    def lines(points_of: Callable[[History], Points]) -> list[Line]:
        named = zip(comparison.names, runs, cycle(PALETTE), strict=False)
        return [Line(name, colour, points_of(run.history)) for name, run, colour in named]

    def by_step(metric: str) -> list[Line]:
        return lines(lambda history: history.series(metric))

    charts = []
    for shape, word in SHAPES.items():
        charts.append(Chart(shape, f"Validation {word} AP", by_step(f"{shape}/AP"), y_label="AP"))
    charts += [
        Chart("minutes", "Validation box AP by training time", lines(_box_ap_by_minute), "minutes", "AP"),
        Chart("loss", "Training loss", by_step("total_loss"), note="The losses of two families are not comparable."),
        Chart("rate", "Learning rate", by_step("lr")),
    ]
    return fill_page("comparison.html", comparison=comparison, charts=list(filter(None, charts)))


def _box_ap_by_minute(history: History) -> Points:
    """Models with unlike steps are fairly compared by what they reach in the same time."""
    step_seconds = history.mean("time")
    if not step_seconds:
        return {}
    return {step * step_seconds / 60: score for step, score in history.series("bbox/AP").items()}
