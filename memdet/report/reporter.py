"""What training calls to keep the pictures and the report current."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from memdet.evaluation.analysis import summarise
from memdet.evaluation.scoring import Evaluation, Record
from memdet.files import write_text
from memdet.inference.thresholds import Thresholds
from memdet.manifest import Manifest
from memdet.report.history import History
from memdet.report.page import render_page, write_curves
from memdet.report.pictures import write_comparisons, write_example, write_samples
from memdet.report.sections import evaluation_section
from memdet.runs.layout import COMPARISON_FILE, METRICS_FILE, REPORT_FILE
from memdet.runs.summary import Summary, read_summaries, write_summaries
from memdet.structures import Instances, Sample

MOST_SAMPLES = 8

logger = logging.getLogger(__name__)


class Reporter:
    """Keeps a run's report, pictures and evaluation.json up to date.

    Nothing here can end a run: a failure is logged once, and the next call tries again.
    Iterations count from 0, as in metrics.json, and `resumed_at` is the first that is still to be run.
    `on_training_images` are the splits in which only training images can be scored.
    """

    def __init__(
        self,
        folder: Path,
        classes: Sequence[str],
        resumed_at: int | None = None,
        on_training_images: Collection[str] = (),
    ) -> None:
        self.folder = Path(folder)
        self.classes = list(classes)
        self._history = History()
        self._on_training_images = on_training_images
        self._test_scores: Mapping[str, float | None] = {}
        self._summaries: dict[str, Summary] = {}
        self._evaluation_section: dict[str, Any] | None = None  # changes only with an evaluation, so it is kept
        self._failed: set[str] = set()
        self._samples_wanted = 0 if resumed_at else MOST_SAMPLES
        self._closed = False
        if resumed_at:
            with self._surviving("read the earlier part of the run for the report"):
                self._history.add_logged(self.folder / METRICS_FILE, resumed_at)
                # The best weights outlive the checkpoint that the run resumes from; the final ones are made again.
                stored = read_summaries(self.folder)
                if "best" in stored:
                    self._summaries["best"] = stored["best"]

    def log_scalars(self, iteration: int, values: Mapping[str, Any]) -> None:
        self._history.add(iteration, values)

    def show_samples(self, samples: Sequence[Sample]) -> None:
        """Draw the first few samples that are given, over any number of calls."""
        wanted = samples[: self._samples_wanted]
        with self._surviving("draw the training samples"):
            write_samples(self.folder, self.classes, wanted, first_number=MOST_SAMPLES - self._samples_wanted + 1)
        self._samples_wanted -= len(wanted)

    def show_evaluation(
        self,
        iteration: int,
        evaluation: Evaluation,
        records: Sequence[Record],
        predictions: Sequence[Instances],
        *,
        is_best: bool,
        is_final: bool,
    ) -> None:
        """Record an evaluation. The report details the best one, since those are the weights that `predict` takes."""
        self._history.add(iteration, evaluation.scores)
        if not is_best and not is_final:
            return
        with self._surviving("keep the evaluation for the report"):
            summary = summarise(iteration + 1, evaluation, records, predictions)
            summary = replace(summary, on_training_images="val" in self._on_training_images)
            if is_best:
                self._summaries["best"] = summary
            if is_final:
                self._summaries["final"] = summary
            self._evaluation_section = None
            write_summaries(self.folder, self._summaries)
            if summary is self._detailed_summary:
                with self._surviving("draw the predictions"):
                    thresholds = Thresholds(summary.threshold)
                    write_comparisons(self._picture_path, self.classes, summary, records, predictions, thresholds)
                write_example(self.folder, records)

    def show_test(
        self,
        scores: Mapping[str, float | None],
        details: tuple[Evaluation, Sequence[Record], Sequence[Instances]] | None,
    ) -> None:
        """Record how the best weights do on the test split, at the threshold that validation chose."""
        self._test_scores = scores
        best = self._detailed_summary
        if details is None or best is None:
            return
        evaluation, records, predictions = details
        with self._surviving("keep the test scores"):
            summary = summarise(best.step, evaluation, records, predictions, Thresholds(best.threshold))
            self._summaries["test"] = replace(summary, on_training_images="test" in self._on_training_images)
            write_summaries(self.folder, self._summaries)

    def write(self) -> None:
        with self._surviving(f"write {REPORT_FILE}"):
            if self._evaluation_section is None and self._detailed_summary is not None:
                self._evaluation_section = evaluation_section(self._picture_path, self.classes, self._detailed_summary)
            page = render_page(
                self.folder,
                self.classes,
                self._history,
                self._evaluation_section,
                running=not self._closed,
                test_scores=self._test_scores,
                on_training_images=self._on_training_images,
            )
            write_text(self.folder / REPORT_FILE, page)
        if self._closed:
            with self._surviving("draw the curves"):
                write_curves(Manifest(self.folder, "train"), self._history, self._evaluation_section)

    def close(self) -> None:
        """Write the report a last time, as a page that no longer reloads itself, and its curves as pictures."""
        self._closed = True
        self.write()

    def _picture_path(self, kind: str, number: int) -> Path:
        return self.folder / COMPARISON_FILE.format(kind, number)

    @property
    def _detailed_summary(self) -> Summary | None:
        return self._summaries.get("best") or self._summaries.get("final")

    @contextmanager
    def _surviving(self, task: str) -> Iterator[None]:
        """Turn any failure of a task into a warning, the first time that the task fails."""
        try:
            yield
        except Exception as error:
            if task not in self._failed:
                logger.warning("Could not %s (%s: %s). Training goes on.", task, type(error).__name__, error)
                logger.debug("The failure in full:", exc_info=True)
            self._failed.add(task)
