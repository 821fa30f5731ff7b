"""The config files that ship with memdet. The name of a registered model stands for a preset too."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from omegaconf import DictConfig

from memdet.config.defaults import mark_group
from memdet.config.files import configs_folder, load_config
from memdet.config.lazy import TARGET, as_config, to_plain
from memdet.config.registered import complete_own_model, constructor_defaults, named_parameters, takes_any_keyword
from memdet.errors import ConfigError
from memdet.models import FAMILIES
from memdet.models.registry import MODELS

# The last word of a preset's name, from the smallest model to the largest.
SIZES = ("nano", "tiny", "s", "small", "medium", "b", "base", "l", "large", "h", "huge")
RECIPES = ("finetune", "coco")
ADDRESSES = ("coco_weights", "backbone_weights")  # of the published weights, among the model's arguments
SHORT_SIDE_RANGE = ("min_short", "max_short")  # among the augmentation's


def find_presets() -> dict[str, str]:
    """Return each preset's family. A family's presets are the files in its folder under configs/."""
    presets = {}
    for family in FAMILIES:
        names = [path.stem for path in (configs_folder() / family).glob("[!_]*.py")]
        for name in sorted(names, key=_place_in_family):
            presets[name] = family
    if "demo" in presets:
        presets["demo"] = presets.pop("demo")  # it goes last
    return presets


def _place_in_family(name: str) -> tuple[int, str, int, str]:
    """Plain names come before longer ones, such as cascade_vitdet_b, and each line of models goes by size."""
    line, _, size = name.rpartition("_")
    size_rank = SIZES.index(size) if size in SIZES else len(SIZES)
    return name.count("_"), line, size_rank, name


PRESETS = find_presets()
MODELS.reserved.update(PRESETS)


def smaller_presets(name: str) -> list[str]:
    """List what to fall back on, nearest first: its line's smaller sizes, then the same without the first word."""
    if name not in PRESETS:
        return []
    line = [other for other in PRESETS if other.rpartition("_")[0] == name.rpartition("_")[0]]
    smaller = list(reversed(line[: line.index(name)]))
    without_first_word = line[0].partition("_")[2]  # vitdet_b, for cascade_vitdet_b
    if without_first_word in PRESETS:
        smaller += [without_first_word, *smaller_presets(without_first_word)]
    return smaller


def split_preset(name: str) -> tuple[str, str | None]:
    """Turn `vitdet_b_12gb` into the preset and the card's size. A plain name has no size."""
    preset, gpu = name.lower(), None
    with_size = re.fullmatch(r"(.+)_(\d+)gb", preset)
    if with_size:
        preset, gpu = with_size[1], with_size[2]
    if preset in PRESETS:
        return preset, gpu

    nearest = get_close_matches(preset, PRESETS, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    raise ConfigError(
        f"Unknown preset '{name}'.{hint} The presets are {', '.join(PRESETS)}. "
        f"If it is a model of your own: {MODELS.how_to_register(name)}"
    )


def load_preset(name: str, recipe: str = "finetune") -> DictConfig:
    """Return a fresh copy of a preset, with its defaults for fine-tuning or its published `coco` recipe."""
    if recipe not in RECIPES:
        raise ConfigError(f"Unknown recipe '{recipe}'. The recipes are {' and '.join(RECIPES)}.")
    if is_own_model(name):
        return _preset_of_own_model(name, recipe)
    preset, gpu = split_preset(name)
    folder = "coco" if recipe == "coco" else PRESETS[preset]
    path = configs_folder() / folder / f"{preset}.py"
    if recipe == "coco" and not path.is_file():
        raise ConfigError(f"{preset} has no published COCO recipe.")
    config = load_config(path)
    # The starting weights may change these, unless the user sets them.
    mark_group(config.model, list(config.model))
    mark_group(config.train, ["image_size"])
    mark_group(config.dataloader.train.augmentation, list(SHORT_SIDE_RANGE))
    if gpu:
        config.train.gpu = gpu
    return config


def is_own_model(name: str) -> bool:
    """Say whether a user, or an installed package, has registered a model under this name."""
    return name.lower() not in MODELS.reserved and MODELS.find(name) is not None


def _preset_of_own_model(name: str, recipe: str) -> DictConfig:
    """Put a registered class into the preset that it was registered with, or else into the one that suits it."""
    cls = MODELS.find(name)
    base = MODELS.entries[name].preset
    if base is None and cls.family in FAMILIES:
        base = next(preset for preset, family in PRESETS.items() if family == cls.family)

    if base is None:
        if recipe == "coco":
            raise ConfigError(f"{name} has no published COCO recipe.")
        config = load_config(configs_folder() / "common" / "registered.py")
    else:
        config = load_preset(split_preset(base)[0], recipe)

    defaults = constructor_defaults(cls)
    if base is not None and PRESETS[split_preset(base)[0]] == cls.family:
        for argument in list(config.model):
            is_taken = takes_any_keyword(cls) or argument in named_parameters(cls)
            if argument in defaults or not is_taken:  # the constructor's own default wins over the preset's value
                del config.model[argument]
        config.model[TARGET] = cls
    else:  # the preset gives the recipe alone
        config.model = as_config({TARGET: cls})
        config.train.update(init_checkpoint="none", freeze_blocks=0)
    if defaults.get("image_size"):
        config.train.image_size = defaults["image_size"]
        config.model.image_size = "${train.image_size}"

    complete_own_model(config.model)
    mark_group(config.model, list(config.model))
    mark_group(config.train, ["image_size"])
    return config


def closest_preset(family: str, arguments: Mapping[str, Any]) -> str:
    """Return the family's preset with the same published weights, else with the most arguments in common.

    Of those arguments, `masks` comes first, since a family may have one line of presets with masks and one without.
    """
    likeness = {}
    for preset in PRESETS:
        if PRESETS[preset] == family:
            own = to_plain(load_config(configs_folder() / family / f"{preset}.py").model)
            shared = [name for name, value in arguments.items() if own.get(name) == value]
            likeness[preset] = len(set(shared) & set(ADDRESSES)), "masks" in shared, len(shared)
    return max(likeness, key=likeness.__getitem__, default="")
