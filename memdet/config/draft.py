"""A config on its way to being complete, and the frozen result.

Each stage of `memdet.jobs.resolve` reads the `Draft` and returns `Change`s. `Draft.apply` makes them, and keeps their
reasons. `Draft.freeze` then gives the `Resolved`, whose config is read-only.
"""

import logging
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from memdet.config.kinds import check_calls, why_unbuildable
from memdet.config.lazy import literal
from memdet.config.overrides import apply_override
from memdet.config.received import blaming, receive
from memdet.config.selection import SECTIONS
from memdet.config.settings import Settings
from memdet.data.loading.tiles import Tiling
from memdet.data.options import DatasetOptions
from memdet.data.prepare import PreparedData
from memdet.errors import ConfigError
from memdet.runs.description import RunDescription

REMOVED = ...  # the value of a change that takes its key out of the config

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Change:
    """A new value for one key, and the reason for it."""

    key: str
    value: Any
    reason: str  # a sentence, which --print-config shows beside the value
    announce: bool = False  # whether the log shows the reason too
    is_given: bool = False  # the user gave it in a flag or an override, so it may refer to other keys
    file: str | None = None  # the file that it was read from, which may be anyone's and is not trusted


@dataclass(frozen=True)
class Resolved:
    """A complete, read-only config, and what was learned while it was completed."""

    name: str  # the preset, or the config file's stem
    config: DictConfig
    settings: Settings
    is_detectron2: bool  # the config is written for detectron2, and its model is not memdet's
    explicit: frozenset[str]  # the keys that flags and overrides set
    reasons: Mapping[str, str]  # why each key that was changed has its value
    data: PreparedData | None = None
    tiling: Tiling | None = None
    most_objects: int | None = None  # in one image, or in one tile if there are tiles
    epoch_length: int | None = None  # the training images, or the tiles in an epoch if there are tiles
    folder: Path | None = None  # the run's, if it has one yet
    resumed: RunDescription | None = None  # the record of the run, if this one goes on from a checkpoint

    def with_changes(self, changes: Iterable[Change]) -> "Resolved":
        """Return a copy that has these changes, and is frozen as this one is."""
        draft = Draft(self.name, writable_copy(self.config), self.is_detectron2, reasons=dict(self.reasons))
        draft.apply(changes)
        changed = draft.freeze()
        return replace(self, config=changed.config, settings=changed.settings, reasons=changed.reasons)


@dataclass
class Draft:
    name: str
    config: DictConfig
    is_detectron2: bool
    explicit: frozenset[str] = frozenset()
    # The keys that nobody has set, and that may therefore be derived, each with the total batch that it was chosen for.
    defaults: dict[str, int | None] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    def get(self, key: str) -> Any:
        """Return the value of a dotted key, or None if the config has no such key."""
        return OmegaConf.select(self.config, key)

    def apply(self, changes: Iterable[Change]) -> None:
        """Make the changes. Nothing else gives a key of a loaded config a new value."""
        changes = list(changes)
        file = next((change.file for change in changes if change.file), None)
        was_buildable = file is not None and why_unbuildable(self.config.model) is None

        for change in changes:
            self._write(change)
        for reason in dict.fromkeys(change.reason for change in changes if change.announce):
            logger.info(reason)

        if file is not None:  # check now, while it is known whose values are at fault
            with blaming(file):
                self.check()
                if was_buildable:
                    self._require_buildable()

    def check(self) -> Settings:
        """Refuse any value of the wrong type or range, and return the settings that the engine reads."""
        settings = Settings.of(self.config)
        DatasetOptions.of(self.config.dataloader.dataset)
        for section in SECTIONS:
            for key, switch in check_calls(self.config[section], section).items():
                self._write(Change(key, switch, "A switch takes 0 for False and 1 for True."))
        return settings

    def freeze(self) -> Resolved:
        """End the draft. From here on, any write to its config raises an error."""
        settings = self.check()
        self._require_buildable()
        OmegaConf.set_readonly(self.config, True)
        return Resolved(self.name, self.config, settings, self.is_detectron2, self.explicit, self.reasons)

    def _write(self, change: Change) -> None:
        if change.is_given:
            apply_override(self.config, change.key, change.value, self.is_detectron2)
            self.reasons[change.key] = change.reason
            return

        group_key, _, last = change.key.rpartition(".")
        group = self.get(group_key)
        name: Any = int(last) if OmegaConf.is_list(group) else last
        is_news = change.announce or self.get(change.key) != change.value
        if change.value is REMOVED:
            del group[name]
        elif change.file:
            receive(group, {name: change.value}, change.file, group_key)
        else:
            group[name] = literal(change.value)
        if is_news:
            self.reasons[change.key] = change.reason

    def _require_buildable(self) -> None:
        fault = why_unbuildable(self.config.model)
        if fault:
            raise ConfigError(fault)


def writable_copy(config: DictConfig) -> DictConfig:
    copy = deepcopy(config)
    OmegaConf.set_readonly(copy, None)
    return copy
