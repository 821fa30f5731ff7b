"""Reading configs/tiers, which tools/tune_presets.py writes."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from memdet.config.presets import PRESETS, configs_folder

TIERS_GB = (12, 16, 24)
MODELS = [name for name in PRESETS if name != "demo"]
VITDET_B_BUDGET_BYTES = 4 * 2**30  # from here it fits with fp32 state


@dataclass(frozen=True)
class Tuned:
    """One preset's settings, under the names of their `train` keys, and what they are predicted to cost."""

    micro_batch_size: int
    checkpointing: str | int
    optimizer_state: str
    reserved_gib: float
    relative_cost: float


@dataclass(frozen=True)
class Tier:
    budget_gib: float
    recommended: str
    presets: dict[str, Tuned]


def tier_path(size_gb: int) -> Path:
    return configs_folder() / "tiers" / f"{size_gb}gb.yaml"


def load_tier(size_gb: int) -> Tier:
    content = yaml.safe_load(tier_path(size_gb).read_text(encoding="utf-8"))
    presets = {name: Tuned(**settings) for name, settings in content["presets"].items()}
    return Tier(content["budget_gib"], content["recommended"], presets)


def tier_within(budget_bytes: int) -> int | None:
    """Return the size of the largest tier whose settings fit this budget."""
    return max((size for size in TIERS_GB if load_tier(size).budget_gib * 2**30 <= budget_bytes), default=None)


def recommended_for(budget_bytes: int) -> str:
    if size_gb := tier_within(budget_bytes):
        return load_tier(size_gb).recommended
    return "vitdet_b" if budget_bytes >= VITDET_B_BUDGET_BYTES else "vitdet_s"
