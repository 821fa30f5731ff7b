"""The config files that ship with memdet."""

import re
from difflib import get_close_matches
from pathlib import Path

from omegaconf import DictConfig

from memdet.config.lazy import load_config
from memdet.errors import ConfigError

PRESETS = {
    **{f"vitdet_{size}": "vitdet" for size in "sblh"},
    **{f"cascade_vitdet_{size}": "vitdet" for size in "blh"},
    **{f"yolos_{size}": "yolos" for size in ("tiny", "small", "base")},
    "demo": "vitdet",
}
RECIPES = ("finetune", "coco")


def configs_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "configs"
    return in_wheel if (in_wheel / "common").is_dir() else package.parent / "configs"


def split_preset(name: str) -> tuple[str, str | None]:
    """Turn `vitdet_b_12gb` into the preset and the card's size."""
    tiered = re.fullmatch(r"(.+)_(\d+)gb", name.lower())
    preset, gpu = (tiered[1], tiered[2]) if tiered else (name.lower(), None)
    if preset not in PRESETS:
        nearest = "".join(f" Did you mean '{match}'?" for match in get_close_matches(preset, PRESETS, n=1))
        raise ConfigError(f"Unknown preset '{name}'.{nearest} The presets are {', '.join(PRESETS)}.")
    return preset, gpu


def load_preset(name: str, recipe: str = "finetune") -> DictConfig:
    """Return a fresh copy of a preset, with its defaults for fine-tuning or its published `coco` recipe."""
    preset, gpu = split_preset(name)
    if recipe not in RECIPES:
        raise ConfigError(f"Unknown recipe '{recipe}'. The recipes are {' and '.join(RECIPES)}.")
    path = configs_folder() / ("coco" if recipe == "coco" else PRESETS[preset]) / f"{preset}.py"
    if recipe == "coco" and not path.is_file():
        raise ConfigError(f"{preset} is memdet's own model and has no published COCO recipe.")
    config = load_config(path)
    if gpu:
        config.train.gpu = gpu
    return config
