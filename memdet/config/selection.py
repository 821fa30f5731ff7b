"""From what the user chose (a preset or a file, flags, overrides) to one config."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from memdet.config.defaults import DERIVED_KEYS, auto, copy_default, model_defaults, take_defaults
from memdet.config.detectron2 import AUGMENTATIONS, adopt, refuse_preset_keys, step_aside
from memdet.config.failures import detectron2_failure
from memdet.config.kinds import check_calls
from memdet.config.lazy import (
    TARGET,
    LazyCall,
    arguments_of,
    as_config,
    configs_folder,
    load_config,
    run_registration,
    target_of,
    to_plain,
)
from memdet.config.overrides import FLAGS, apply_override, parse_overrides, refuse_unknown_keys
from memdet.config.presets import closest_preset, load_preset, split_preset
from memdet.config.settings import Settings
from memdet.data.augmentation.base import FILLED_BY_A_JOB, OPTIONAL_KEYS, BaseAugmentation
from memdet.errors import ConfigError
from memdet.models import SPECS, model_class
from memdet.models.protocol import DetectionModel

SECTIONS = ("model", "dataloader", "optimizer", "lr_multiplier", "train")
PLAIN_SECTIONS = {"train": "train.py", "dataloader": "data.py"}
BATCH = "dataloader.train.total_batch_size"
PathOrName = str | os.PathLike[str]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """The command line's SELECT flags and overrides."""

    preset: str | DictConfig | None = None  # a name, or a config that is loaded already
    config_file: PathOrName | None = None
    recipe: str | None = None
    gpu: str | float | None = None
    data: PathOrName | Sequence[PathOrName] | None = None
    weights: PathOrName | None = None
    batch_size: int | None = None
    micro_batch: int | str | None = None
    overrides: Sequence[str] | Mapping[str, Any] = ()
    register: PathOrName | None = None  # a file that registers datasets
    epochs: float | None = None
    lr: float | None = None
    image_size: int | None = None
    device: str | None = None
    output: PathOrName | None = None
    val_data: PathOrName | Sequence[PathOrName] | None = None

    def changes(self) -> dict[str, Any]:
        """Return the flags and the overrides alike, by config key."""
        flags = {key: getattr(self, flag[2:].replace("-", "_")) for key, flag in FLAGS.items()}
        changes = parse_overrides({key: value for key, value in flags.items() if value is not None})
        for key, value in parse_overrides(self.overrides).items():
            if str(changes.setdefault(key, value)) != str(value):
                raise ConfigError(f"{FLAGS[key]} {changes[key]} and {key}={value} set the same thing. Give only one.")
        return changes


@dataclass(frozen=True)
class Resolved:
    name: str  # the preset, or the config file's stem
    config: DictConfig
    explicit: frozenset[str] = frozenset()  # the keys that flags and overrides set
    is_detectron2: bool = False  # a config for detectron2, whose model is not memdet's
    auto: frozenset[str] = frozenset()  # the keys that nobody has set, and that the weights or the data may decide


def resolve(selection: Selection, base: tuple[str, DictConfig] | None = None) -> Resolved:
    """`base` is a name and a config that stand in for the preset or the file."""
    changes = selection.changes()
    if selection.register is not None:
        run_registration(selection.register)
    name, config = base or _load(selection, changes)
    is_detectron2 = _is_for_detectron2(config, selection.config_file or name)
    _complete(config, selection.config_file or name, is_detectron2)
    if is_detectron2:
        refuse_preset_keys(config, changes)
    elif base is None:
        _complete_model(config.model)

    batch_before = OmegaConf.select(config, BATCH)
    for key, value in changes.items():
        apply_override(config, key, value, is_detectron2)
    if is_detectron2:
        step_aside(config)
    else:
        _restore_defaults(config)
    defaults = take_defaults(config)
    if is_detectron2:
        defaults = {AUGMENTATIONS: None}  # nothing is rescaled, but the data may rule out a flip
    if base is not None and "model.num_classes" not in changes:
        defaults["model.num_classes"] = None  # resuming compares the classes by name, and says more than a count can

    # Epochs replace a length in steps, unless that was set as well.
    has_own_epochs = changes.get("train.epochs") is not None or "train.max_iter" in defaults
    if has_own_epochs and config.train.epochs is not None and "train.max_iter" not in changes:
        config.train.max_iter = None
    settings = Settings.of(config)
    for section in SECTIONS:
        check_calls(config[section], section)
    if "train.freeze_blocks" in defaults:
        _thaw(config, settings, defaults)
    _follow_batch(config, batch_before, settings.total_batch_size, defaults, is_detectron2)
    return Resolved(name, config, frozenset(changes), is_detectron2, frozenset(defaults))


def _load(selection: Selection, changes: Mapping[str, Any]) -> tuple[str, DictConfig]:
    if isinstance(selection.preset, Mapping):
        if selection.config_file is not None or selection.recipe:
            raise ConfigError("A loaded config goes without config_file and recipe.")
        config = deepcopy(selection.preset if isinstance(selection.preset, DictConfig) else as_config(selection.preset))
        return getattr(target_of(config.get("model")), "family", "config"), config
    if selection.config_file is not None:
        if selection.preset or selection.recipe:
            raise ConfigError("--config-file goes without --preset and --recipe. A config file can load a preset.")
        return Path(selection.config_file).stem, load_config(selection.config_file)
    preset = selection.preset or "demo"
    name, tier = split_preset(preset)
    if tier and str(changes.get("train.gpu", tier)).lower().removesuffix("gb") != tier:
        raise ConfigError(f"--preset {preset} means --gpu {tier}, but --gpu is {changes['train.gpu']}. Give only one.")
    return name, load_preset(preset, selection.recipe or "finetune")


def _is_for_detectron2(config: DictConfig, source: PathOrName) -> bool:
    """Check that a config is whole, and say whose model it has."""
    if missing := [name for name in SECTIONS if name not in config]:
        raise ConfigError(f"{source} does not define {', '.join(missing)}. A config has {', '.join(SECTIONS)}.")
    try:
        model = target_of(config.model)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{source}: {detectron2_failure(error) or f'`model` cannot be found: {error}'}") from error
    return not (isinstance(model, type) and issubclass(model, DetectionModel))


def _complete(config: DictConfig, source: PathOrName, is_detectron2: bool) -> None:
    """Give a config the plain keys that it leaves out."""
    common = configs_folder() / "common"
    defaults = as_config({name: load_config(common / file)[name] for name, file in PLAIN_SECTIONS.items()})
    defaults.train.tile_size = None  # a config that was written without the key keeps its recipe
    if is_detectron2:
        adopt(config, defaults, source)
    else:
        if OmegaConf.select(config, f"dataloader.train.{TARGET}"):
            raise ConfigError(f"{source}: memdet's models use its own loader. Name detectron2's dataset with --data.")
        refuse_unknown_keys(config, defaults, source)
        _complete_augmentation(config)
    _fill(config, defaults)


def _complete_augmentation(config: DictConfig) -> None:
    """Name every key of one of memdet's augmentations that an override may set, or that the classes decide."""
    node = OmegaConf.select(config, "dataloader.train.augmentation")
    if not isinstance(node, DictConfig):
        return
    kind = target_of(node) or OmegaConf.get_type(node)
    if not (isinstance(kind, type) and issubclass(kind, BaseAugmentation)):
        return
    if TARGET not in node:  # an object, which omegaconf has taken apart into its fields
        arguments = {str(name): node[name] for name in node if name not in FILLED_BY_A_JOB}
        config.dataloader.train.augmentation = None
        config.dataloader.train.augmentation = LazyCall(kind)(**arguments)
        node = config.dataloader.train.augmentation
    for name, default in arguments_of(node).items():
        if name in OPTIONAL_KEYS and name not in node:
            node[name] = default


def _fill(node: DictConfig, defaults: DictConfig) -> None:
    for key, default in defaults.items():
        if key not in list(node):
            node[key] = default
        elif OmegaConf.is_dict(default) and OmegaConf.is_dict(node[key]):
            _fill(node[key], default)


def _complete_model(model: DictConfig) -> None:
    """What follows the data does so too if the config leaves it out. A subclass may set such arguments itself."""
    target = target_of(model)
    family = getattr(target, "family", None)
    if family in SPECS and target is model_class(family):
        for name, default in model_defaults(target).items():
            if name not in model:
                model[name] = auto(default)


def _restore_defaults(config: DictConfig) -> None:
    """The word `auto` stands for the default of the preset that the config is closest to."""
    keys = [key for key in DERIVED_KEYS if OmegaConf.select(config, key) == "auto"]
    if not keys:
        return
    name = closest_preset(getattr(target_of(config.model), "family", ""), to_plain(config.model))
    if not name:
        raise ConfigError(f"{keys[0]} is 'auto', but this model has no preset to take the value from.")
    preset = load_preset(name)
    for key in keys:
        if OmegaConf.select(preset, key) is not None:
            copy_default(config, preset, key)


def _thaw(config: DictConfig, settings: Settings, defaults: Collection[str]) -> None:
    """A preset freezes blocks of the backbone that it starts from, and of no other."""
    has_another_vit = target_of(config.model).has_vit and "model.depth" not in defaults
    if settings.freeze_blocks and (settings.init_checkpoint == "none" or has_another_vit):
        config.train.freeze_blocks = 0
        logger.info("This is not the preset's pretrained backbone, so no block is frozen (train.freeze_blocks).")


def _follow_batch(
    config: DictConfig, batch_before: Any, batch: int, defaults: Mapping[str, int | None], is_detectron2: bool
) -> None:
    """Fit a default rate and length to the total batch. `defaults` has the batch that each was chosen for."""
    rate_batch, length_batch = defaults.get("optimizer.lr"), defaults.get("train.max_iter")
    usual_batch = rate_batch or length_batch or batch_before
    if batch == usual_batch or not isinstance(usual_batch, int):
        return

    effects = []
    if is_detectron2:
        effects.append("a detectron2 config is never rescaled, so its length and learning rate do not follow")
    elif config.train.max_iter is None:
        effects.append("the epochs are kept")
    elif length_batch:
        config.train.max_iter = max(round(config.train.max_iter * length_batch / batch), 1)
        effects.append("the epochs are kept")
    if rate_batch:
        rate = config.optimizer.lr
        config.optimizer.lr = rate * (batch / rate_batch) ** 0.5  # the square root suits Adam
        effects.append(f"the learning rate goes from {rate:.3g} to {config.optimizer.lr:.3g}")

    followed = ", and ".join(effects) or "nothing else changes"
    logger.info(f"The total batch is {batch} instead of {usual_batch}: {followed}.")
    if batch < usual_batch:
        logger.info(f"To save memory alone, --micro-batch {batch} saves as much without changing the recipe.")
