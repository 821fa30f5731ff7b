"""Reading configs/tiers, which tools/tune_presets.py writes."""

from dataclasses import dataclass, field
from pathlib import Path

import yaml

from memdet.config.presets import PRESETS, configs_folder

TIERS_GB = (6, 8, 12, 16, 24)
MODELS = [name for name in PRESETS if name != "demo"]
VITDET_B_BUDGET_BYTES = 4 * 2**30  # from here it fits with fp32 state
# COCO box AP by the authors: detectron2's projects/ViTDet, Fang et al. 2021, Carion et al. 2020, and Roboflow.
PUBLISHED_AP = {
    **{"vitdet_b": 51.6, "vitdet_l": 55.5, "vitdet_h": 56.7},
    **{"cascade_vitdet_b": 54.0, "cascade_vitdet_l": 57.6, "cascade_vitdet_h": 58.7},
    **{"yolos_tiny": 28.7, "yolos_small": 36.1, "yolos_base": 42.0, "detr_r50": 42.0},
    **{"rfdetr_nano": 48.4, "rfdetr_small": 53.0, "rfdetr_medium": 54.7, "rfdetr_large": 56.5},
}
# COCO mask AP, from the README of the rfdetr package. It gives no box AP for these.
PUBLISHED_MASK_AP = {
    "rfdetr_seg_nano": 40.3,
    "rfdetr_seg_small": 43.1,
    "rfdetr_seg_medium": 45.3,
    "rfdetr_seg_large": 47.1,
}


@dataclass(frozen=True)
class Tuned:
    """One preset's settings, under the names of their `train` keys, and what they are predicted to cost."""

    micro_batch_size: int
    checkpointing: str | int
    optimizer_state: str
    offload_gradients: bool
    reserved_gib: float
    host_gib: float  # of state in the host's RAM
    transfer_seconds: float  # in a step
    gflop_per_image: int  # recomputation included
    million_parameters: int
    timing: dict[str, list[float]] = field(default_factory=dict)  # what memdet.timing.scaling needs

    @property
    def on_host(self) -> str:
        return "" if self.optimizer_state != "host" else "state and gradients" if self.offload_gradients else "state"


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
