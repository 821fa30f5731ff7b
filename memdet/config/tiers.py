"""Reading configs/tiers, which tools/tune_presets.py writes."""

from dataclasses import dataclass, field
from pathlib import Path

import yaml

from memdet.config.files import configs_folder
from memdet.config.presets import PRESETS
from memdet.units import GIB

TIERS_GB = (6, 8, 12, 16, 24)
MODELS = [name for name in PRESETS if name != "demo"]
# The authors' AP on COCO, of boxes and of masks. The sources are detectron2's projects/ViTDet, Fang et al. 2021,
# Carion et al. 2020, and the README of the rfdetr package, which gives no box AP for its models with masks.
PUBLISHED_AP = {
    **{"vitdet_b": 51.6, "vitdet_l": 55.5, "vitdet_h": 56.7},
    **{"cascade_vitdet_b": 54.0, "cascade_vitdet_l": 57.6, "cascade_vitdet_h": 58.7},
    **{"yolos_tiny": 28.7, "yolos_small": 36.1, "yolos_base": 42.0, "detr_r50": 42.0},
    **{"rfdetr_nano": 48.4, "rfdetr_small": 53.0, "rfdetr_medium": 54.7, "rfdetr_large": 56.5},
}
PUBLISHED_MASK_AP = {
    **{"vitdet_b": 45.9, "vitdet_l": 49.2, "vitdet_h": 50.2},
    **{"cascade_vitdet_b": 46.7, "cascade_vitdet_l": 50.0, "cascade_vitdet_h": 51.0},
    **{"rfdetr_seg_nano": 40.3, "rfdetr_seg_small": 43.1, "rfdetr_seg_medium": 45.3, "rfdetr_seg_large": 47.1},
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
        """Name what is kept in RAM and not on the card, if anything is."""
        if self.optimizer_state != "host":
            return ""
        return "state and gradients" if self.offload_gradients else "state"


@dataclass(frozen=True)
class Tier:
    """The settings of every preset for one size of card."""

    budget_gib: float
    presets: dict[str, Tuned]


def tier_path(size_gb: int) -> Path:
    return configs_folder() / "tiers" / f"{size_gb}gb.yaml"


def load_tier(size_gb: int) -> Tier:
    content = yaml.safe_load(tier_path(size_gb).read_text(encoding="utf-8"))
    presets = {name: Tuned(**settings) for name, settings in content["presets"].items()}
    return Tier(content["budget_gib"], presets)


def tier_within(budget_bytes: int) -> int | None:
    """Return the size of the largest tier whose settings fit this budget."""
    fitting = [size for size in TIERS_GB if load_tier(size).budget_gib * GIB <= budget_bytes]
    return max(fitting, default=None)
