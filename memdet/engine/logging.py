"""Where memdet's log records go during a run: the console, above its progress bars, and log.txt."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from memdet.distributed.comm import Communicator
from memdet.runs.logs import LogFiles
from memdet.runs.summary import ON_TRAINING_IMAGES

HEADLINE_SCORES = ("AP", "AP50", "AP75")
MOST_CLASSES_SHOWN = 20

logger = logging.getLogger(__name__)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit, before the run is saved: Ctrl-C ends `tee` first


class RunLog(logging.Handler):
    """Only the main rank prints and writes. With several ranks, their warnings wait for `gather_warnings`."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
        self.comm = comm
        self.files: LogFiles | None = None
        self.console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not comm.is_main)
        self._early_lines: list[str] | None = []  # until the run has a folder
        self._warnings: list[str] = []
        # On a narrow terminal only the status gives way.
        self._bars = Progress(
            BarColumn(10),
            TextColumn("{task.description}", table_column=Column(no_wrap=True)),
            TextColumn("{task.fields[status]}", table_column=Column(no_wrap=True, overflow="ellipsis", ratio=1)),
            console=self.console,
            transient=True,
            expand=True,
        )

    def write_to(self, folder: Path | None) -> None:
        """Start log.txt, with all that has been logged so far."""
        early_lines = self._early_lines
        self._early_lines = None
        self.files = None
        if folder and self.comm.is_main:
            self.files = LogFiles(folder)
            if early_lines:
                self.files.append_text("\n".join(early_lines))

    def emit(self, record: logging.LogRecord) -> None:
        if self.comm.world_size > 1 and record.levelno >= logging.WARNING:
            self._warnings.append(record.getMessage())
            return
        is_shown_by_bar = self.console.is_terminal and getattr(record, "shown_by_bar", False)
        if not is_shown_by_bar:
            encoding = self.console.encoding  # on Windows it may lack the letters of a class's name
            printable = record.getMessage().encode(encoding, "backslashreplace").decode(encoding)
            with suppress(OSError):  # a closed terminal must not keep the run from being saved
                self.console.print(printable)
        if self.files:
            self.files.append_text(self.format(record))
        elif self._early_lines is not None:
            self._early_lines.append(self.format(record))

    def gather_warnings(self) -> None:
        """Log once what all ranks warned of, and the rest under their ranks. Every rank calls this."""
        warnings_by_rank = self.comm.all_gather(self._warnings)
        self._warnings = []
        for rank, messages in enumerate(warnings_by_rank):
            for message in messages:
                is_common = all(message in others for others in warnings_by_rank)
                if not is_common:
                    logger.info("Rank %d: %s", rank, message)
                elif rank == 0:
                    logger.info(message)

    def close(self) -> None:
        for message in self._warnings:  # the run has failed, so the other ranks cannot be asked
            logger.info(message)
        super().close()

    @contextmanager
    def bar(self) -> Iterator[Callable[..., None]]:
        """Yield a function that takes `description`, `total`, `completed` and `status`."""
        task = self._bars.add_task("", total=None, status="")
        starts = self.comm.is_main and self.console.is_terminal and not self._bars.live.is_started
        if starts:
            self._bars.start()
        try:
            yield lambda **fields: self._bars.update(task, **fields)
        finally:
            self._bars.remove_task(task)
            if starts:
                self._bars.stop()


def log_table(rows: Mapping[str, str]) -> None:
    width = max(map(len, rows), default=0)
    for label, text in rows.items():
        logger.info("  %-*s  %s", width, label, text)


def with_caveat(scores: Mapping[str, float | None], on_training_images: bool) -> dict[str, float | None]:
    """Return scores for metrics.json and callbacks. They get one more key if they are on training images."""
    if on_training_images:
        return {**scores, "on_training_images": True}
    return dict(scores)


def log_scores(
    heading: str, scores: Mapping[str, float | None], per_class: bool, on_training_images: bool = False
) -> None:
    """Log a row of scores for each task, such as `bbox` and `segm`."""
    scores_by_task: dict[str, dict[str, float | None]] = {}
    for key, score in scores.items():
        task, _, name = key.partition("/")
        scores_by_task.setdefault(task, {})[name] = score

    logger.info(heading)
    log_table({task: _score_row(task_scores, per_class) for task, task_scores in scores_by_task.items()})
    if on_training_images:
        logger.info("  %s", ON_TRAINING_IMAGES)


def _score_row(scores: Mapping[str, float | None], per_class: bool) -> str:
    shown = [name for name in scores if name in HEADLINE_SCORES]
    by_class = [name for name in scores if name.startswith("AP-")]
    if per_class and len(by_class) <= MOST_CLASSES_SHOWN:
        shown += by_class
    if not shown:  # a detectron2 evaluator's own scores, such as mIoU
        shown = [name for name in scores if "-" not in name]

    cells = []
    for name in shown:
        score = scores[name]
        cells.append(f"{name} -" if score is None else f"{name} {score:.1f}")
    return "  ".join(cells)
