"""Which config a command starts from: a preset, a config file, or a run's own record."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from memdet.config.architecture import architecture_of
from memdet.config.completing import draft_of
from memdet.config.draft import Change, Draft, writable_copy
from memdet.config.files import load_config, run_registration
from memdet.config.lazy import as_config, target_of
from memdet.config.presets import is_own_model, load_preset, split_preset
from memdet.config.selection import Selection
from memdet.errors import ConfigError, InputError
from memdet.jobs.resolve.reading import SOURCE, DataReader
from memdet.jobs.resolve.recommend import FOR_A_CPU, Recommendation, card_to_train_on, recommend
from memdet.jobs.resolve.record import require_transform, stored_config
from memdet.models.pretrained.sources import KEYWORDS
from memdet.models.registry import MODELS
from memdet.runs.description import RunDescription
from memdet.runs.folder import named_folder
from memdet.runs.layout import CONFIG_FILE, has_detectron2_config, holds_run
from memdet.runs.stopped import how_to_resume, last_run_on, stopped_runs

OUTPUT = "train.output_dir"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    draft: Draft
    record: RunDescription | None = None  # if the draft was made from a run's record


def starting_point(selection: Selection, given: Mapping[str, Any], resume: bool, reader: DataReader) -> Start:
    """`given` is what the selection's flags and overrides set."""
    if selection.register is not None:
        run_registration(selection.register)
    if isinstance(selection.preset, Mapping):
        return _from_loaded_config(selection)
    if selection.config_file is not None:
        return _from_file(selection, given, reader)
    if selection.preset:
        return _from_preset(selection.preset, selection.recipe, given)

    if resume and given.get(OUTPUT):
        output = Path(str(given[OUTPUT])).expanduser()
        if reader.comm.on_main(lambda: holds_run(output)):
            return _from_record(output, given, reader)
        if SOURCE not in given and str(output) != "auto":
            raise InputError(f"There is no run in {output} to resume. To start one there, give --preset or --data.")

    if resume and SOURCE in given and OUTPUT not in given:
        folder = reader.comm.on_main(lambda: last_run_on(given[SOURCE]))
        if folder:  # whatever preset is recommended today, or for this card
            start = _from_record(folder, given, reader)
            start.draft.apply([Change(OUTPUT, str(folder), f"The last run on this data is {folder}.", announce=True)])
            return start

    preset = _preset_for(given, selection.recipe, reader)
    if resume and SOURCE not in given and OUTPUT not in given:
        reader.comm.on_main(lambda: _require_only_run(named_folder(None, preset)))
    return _from_preset(preset, selection.recipe, given)


def _from_loaded_config(selection: Selection) -> Start:
    if selection.config_file is not None or selection.recipe:
        raise ConfigError("A loaded config goes without config_file and recipe.")
    loaded: Any = selection.preset
    config = writable_copy(loaded if isinstance(loaded, DictConfig) else as_config(loaded))
    cls = target_of(config.get("model"))
    name = "config"
    if isinstance(cls, type):
        name = MODELS.name_of(cls) or getattr(cls, "family", "") or name
    return Start(draft_of(name, config, name))


def _from_file(selection: Selection, given: Mapping[str, Any], reader: DataReader) -> Start:
    assert selection.config_file is not None
    if selection.preset or selection.recipe:
        raise ConfigError("--config-file goes without --preset and --recipe. A config file can load a preset.")
    path = Path(selection.config_file).expanduser()
    is_record = path.name == CONFIG_FILE and path.is_file() and not has_detectron2_config(path.parent)
    if not is_record:
        return Start(draft_of(path.stem, load_config(path), selection.config_file))

    start = _from_record(path.parent, given, reader)
    assert start.record is not None
    if reader.purpose == "train":
        require_transform(path.parent, start.record, start.draft, given)
    start.draft.apply([Change(OUTPUT, "auto", "A run that is repeated gets a folder of its own.")])
    return start


def _from_preset(preset: str, recipe: str | None, given: Mapping[str, Any]) -> Start:
    name, tier = (preset, None) if is_own_model(preset) else split_preset(preset)
    gpu = given.get("train.gpu", tier)
    if tier and str(gpu).lower().removesuffix("gb") != tier:
        raise ConfigError(f"--preset {preset} means --gpu {tier}, but --gpu is {gpu}. Give only one.")
    return Start(draft_of(name, load_preset(preset, recipe or "finetune"), name))


def _from_record(folder: Path, given: Mapping[str, Any], reader: DataReader) -> Start:
    record = reader.comm.on_main(lambda: RunDescription.read(folder, allow_detectron2=True))
    name = folder.resolve().name
    draft = draft_of(name, stored_config(folder, record, given), name, is_record=True)
    return Start(draft, record)


def _preset_for(given: Mapping[str, Any], recipe: str | None, reader: DataReader) -> str:
    """Pick a preset for the weights, or else for the card and the data. With no data to train on, it is the demo."""
    weights = str(given.get("train.init_checkpoint", "none"))
    architecture = None
    if weights not in KEYWORDS:
        architecture = reader.comm.on_main(lambda: architecture_of(weights))  # other machines may lack the file
    if architecture and architecture.preset:
        picked = Recommendation(architecture.preset, f"it is the one that fits {weights}")
    elif SOURCE in given or reader.purpose == "plan":
        picked = _recommended(given, recipe, reader)
    else:
        return "demo"
    logger.info("No --preset was given, so this is %s: %s.", picked.preset, picked.reason)
    return picked.preset


def _recommended(given: Mapping[str, Any], recipe: str | None, reader: DataReader) -> Recommendation:
    card = card_to_train_on(str(given.get("train.gpu", "auto")), str(given.get("train.device", "auto")))
    if card is None:
        return FOR_A_CPU
    data = reader.for_given(given)
    return reader.comm.on_main(lambda: recommend(card, data, given, recipe))  # the ranks' cards may differ


def _require_only_run(folder: Path) -> None:
    """A bare `--resume` means the demo's last run, but only if it cannot mean another."""
    stopped = stopped_runs()
    if not holds_run(folder) or any(run != folder for run in stopped):
        raise InputError(how_to_resume(stopped))
