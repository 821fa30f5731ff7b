"""Reading a config's dataset, as thoroughly as the command needs."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Literal

from memdet.config.draft import Draft
from memdet.config.lazy import to_plain
from memdet.data.options import PREFIX, DatasetOptions
from memdet.data.prepare import PreparedData, prepare_data
from memdet.distributed.comm import Communicator
from memdet.errors import DataError
from memdet.jobs.detectron2.catalog import know_catalog_names

# What the config is resolved for. `evaluate` is --eval-only, and `inspect` is --print-config.
Purpose = Literal["train", "evaluate", "plan", "inspect"]

SOURCE = "dataloader.dataset.source"
# A plan opens no image. An inspection opens them all, since the pixels decide some keys, but a bad one stops nothing.
VERIFY_IMAGES: dict[str, Any] = {"train": True, "evaluate": True, "plan": False, "inspect": "lenient"}

logger = logging.getLogger(__name__)


class DataReader:
    """Keeps the dataset that it read last, since the choice of a preset and the config both ask for it."""

    def __init__(self, purpose: Purpose, comm: Communicator) -> None:
        self.purpose = purpose
        self.comm = comm
        self._last: tuple[Any, PreparedData] | None = None

    def for_draft(self, draft: Draft) -> PreparedData | None:
        """Return the draft's data, and show its notes. Return None if the command can go without it, and has to."""
        needs_data = self.purpose in ("train", "evaluate")
        keys = to_plain(draft.config.dataloader.dataset)
        if keys["source"] is None:
            if draft.is_detectron2 or not needs_data:  # a detectron2 config has datasets of its own
                return None
            logger.info("No --data was given, so this run uses the built-in generated scenes.")
            keys["source"] = "demo"

        try:
            data = self.read(keys)
        except DataError:
            if needs_data or draft.is_detectron2 or SOURCE in draft.explicit:
                raise
            logger.info("The config's data, %s, could not be read, so this goes without it.", keys["source"])
            return None
        for note in data.notes:
            logger.info(note)
        return data

    def for_given(self, given: Mapping[str, Any]) -> PreparedData | None:
        """Return the data that flags and overrides name, if they do, before there is a config."""
        keys = {key.removeprefix(PREFIX): value for key, value in given.items() if key.startswith(PREFIX)}
        if keys.get("source") is None:
            return None
        return self.read(keys)

    def read(self, keys: Mapping[str, Any]) -> PreparedData:
        """`keys` are those of `dataloader.dataset`, with `source` among them."""
        request = keys["source"], DatasetOptions.of(keys)
        if self._last and self._last[0] == request:
            return self._last[1]

        know_catalog_names()
        data = prepare_data(
            keys["source"],
            verify_images=VERIFY_IMAGES[self.purpose],
            progress=self.comm.local_rank == 0,
            share=self._once_per_machine,
            **{name: value for name, value in keys.items() if name != "source"},
        )
        self._last = request, data
        return data

    def _once_per_machine(self, work: Callable[[], Any]) -> Any:
        comm = self.comm
        results = comm.all_gather(work() if comm.local_rank == 0 else None)
        return results[comm.rank - comm.local_rank]
