"""Cards by size, by name or as found in this machine, and how much of each a run may plan on."""

import math
import os
import platform
from dataclasses import dataclass

import torch

from memdet.devices import best_precision, driver_cards
from memdet.execution import THIS_SYSTEM, DeviceProfile, Precision, System
from memdet.memory.catalog import ASSUMED_CAPABILITY, SET_ASIDE_BYTES, budget_of_size, is_auto, read_card
from memdet.units import GIB, MIB, round_up

COMMON_SIZES_GB = (6, 8, 12, 16, 24, 32, 48, 80)
# Kept out of what is free now, for kernels yet to load and a desktop that grows (ComfyUI's model_management.py).
MARGIN_BYTES: dict[System, int] = {"windows": 700 * MIB, "linux": 400 * MIB}


@dataclass(frozen=True)
class Card:
    """A card that was named, or one that is in this machine."""

    name: str
    total_bytes: int
    capability: tuple[int, int] = ASSUMED_CAPABILITY
    free_bytes: int | None = None  # this and the next are known only for a card in this machine
    processors: int = 0

    @property
    def is_installed(self) -> bool:
        return self.free_bytes is not None

    @property
    def usable_bytes(self) -> int:
        """The most that the allocator may reserve. Beyond it, Windows would spill to RAM instead of raising."""
        available_bytes = self.total_bytes if self.free_bytes is None else self.free_bytes
        return max(available_bytes - MARGIN_BYTES[THIS_SYSTEM], 0)

    @property
    def idle_budget_bytes(self) -> int:
        """The budget when no other job holds the card."""
        if not self.is_installed:
            return budget_of_size(self.total_bytes)
        # A real card shows up to some 500 MiB less than its nominal size, and should get the budget of its tier.
        return budget_of_size(round_up(self.total_bytes, GIB))

    @property
    def budget_bytes(self) -> int:
        """The reserved memory that a plan may count on."""
        if not self.is_installed:
            return self.idle_budget_bytes
        return min(self.idle_budget_bytes, self.usable_bytes)

    @property
    def precision(self) -> Precision:
        return best_precision(self.name, self.capability)

    def target(self, precision: Precision | None = None, system: System = THIS_SYSTEM) -> DeviceProfile:
        return DeviceProfile("cuda", self.capability, system, precision or self.precision)


def find_card(gpu: str | float) -> Card | None:
    """Read a size in GB, a card's name with or without a size, or `auto`, which gives None where there is no card."""
    if is_auto(gpu):
        return installed_card()
    return Card(*read_card(gpu))


def installed_card(index: int | None = None) -> Card | None:
    """Describe a card in this machine. What this process has reserved counts as free."""
    if not torch.cuda.is_available():
        return None
    if index is None:
        index = torch.cuda.current_device()
    properties = torch.cuda.get_device_properties(index)
    free_bytes, _ = torch.cuda.mem_get_info(index)
    # On Windows that figure is a budget for this process, which ignores all others.
    by_driver = driver_cards().get(f"GPU-{properties.uuid}")
    if by_driver:
        free_bytes = min(free_bytes, by_driver.free_bytes)
    free_bytes += torch.cuda.memory_reserved(index)
    capability = (properties.major, properties.minor)
    return Card(properties.name, properties.total_memory, capability, free_bytes, properties.multi_processor_count)


def smallest_card_gb(reserved_bytes: int) -> int:
    """Return the smallest common size whose budget holds this much."""
    for size_gb in COMMON_SIZES_GB:
        if budget_of_size(size_gb * GIB) >= reserved_bytes:
            return size_gb
    return math.ceil((reserved_bytes + SET_ASIDE_BYTES) / GIB)


def prefer_expandable_segments() -> None:
    """Let the allocator grow its segments, which wastes less memory. Call this before CUDA starts.

    Plans do not count on it: Windows lacks it, and under WSL it can fail.
    """
    is_native_linux = platform.system() == "Linux" and "microsoft" not in platform.release().lower()
    is_set_by_user = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ)
    if is_native_linux and not torch.version.hip and not is_set_by_user:
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
