"""The tuner against real steps, and configs/tiers against hand arithmetic and today's code."""

from dataclasses import replace

import pytest
import tiny
from profiled_steps import profiled_peak_bytes

from memdet.config.tiers import MODELS, TIERS_GB, load_tier
from memdet.execution import DeviceProfile, MemorySettings
from memdet.memory.cards import find_card
from memdet.planner.tiers import preset_costs, settings_of, tune
from memdet.units import GIB

# From the ViTDet and YOLOS papers: millions of parameters, the ViT's width and depth, and its tokens at full size.
PUBLISHED = {
    "vitdet_b": (111, 768, 12, 64 * 64),
    "vitdet_l": (331, 1024, 24, 64 * 64),
    "vitdet_h": (662, 1280, 32, 64 * 64),
    "cascade_vitdet_b": (141, 768, 12, 64 * 64),
    "cascade_vitdet_l": (361, 1024, 24, 64 * 64),
    "cascade_vitdet_h": (692, 1280, 32, 64 * 64),
    "yolos_small": (30, 384, 12, 50 * 83),
    "yolos_base": (127, 768, 12, 50 * 83),
}
PUBLISHED_SIZES = {"yolos_tiny": 1013, "yolos_small": 1333, "yolos_base": 1333, "vitdet_s": 640}
PUBLISHED_SIZES |= {"rfdetr_nano": 384, "rfdetr_small": 512, "rfdetr_medium": 576, "rfdetr_large": 704}
PUBLISHED_SIZES |= {"rfdetr_seg_nano": 312, "rfdetr_seg_small": 384, "rfdetr_seg_medium": 432, "rfdetr_seg_large": 504}
PUBLISHED_SIZES |= {"detr_r50": 1333}
STATE_BYTES = {"": 16, "state": 8, "state and gradients": 4}  # on the card for a parameter, by what is on the host
# What backward needs of a block, for each token and channel: the inputs of two norms (1 + 1), of the projection (1),
# of attention (3), of its output layer (1), and of the MLP's three stages (1 + 4 + 4), in two bytes at the least.
BLOCK_BYTES = 2 * 16
# Each tier takes a trace of its own. One tool writes them all, so the smallest shows whether the others are stale.
CHECKED_AT_EVERY_TIER = {"vitdet_s", "vitdet_b", "yolos_small", "rfdetr_small"}


@pytest.mark.parametrize("size_gb", TIERS_GB)
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_tier_holds_what_arithmetic_says_and_gives_up_no_more_than_it_must(name, size_gb):
    (millions, width, depth, tokens), tuned = PUBLISHED[name], load_tier(size_gb).presets[name]
    recomputed = {"none": 0, "full": depth}.get(tuned.checkpointing, tuned.checkpointing)
    kept_bytes = tuned.micro_batch_size * max(depth - recomputed, 0) * tokens * width * BLOCK_BYTES
    least_gib = (1e6 * millions * STATE_BYTES[tuned.on_host] + kept_bytes) / GIB
    budget_gib = size_gb - min(2, size_gb / 4)
    assert least_gib < tuned.reserved_gib <= budget_gib
    if recomputed:  # then one block fewer does not fit, and a block is well under a GiB
        assert tuned.reserved_gib > budget_gib - 1
    if tuned.on_host:  # then these settings would not fit with all state on the card
        assert tuned.reserved_gib + tuned.host_gib > budget_gib
    assert tuned.optimizer_state != "8bit" and tuned.million_parameters == pytest.approx(millions, abs=1)
    assert tuned.host_gib == pytest.approx(1e6 * millions * (16 - STATE_BYTES[tuned.on_host]) / GIB, abs=0.1)


def test_tuned_settings_really_fit_and_the_next_costlier_ones_do_not():
    overrides = {f"model.{name}": value for name, value in tiny.YOLOS.items()}
    overrides |= {"model.width": 96, "model.depth": 3, "train.image_size": 384}
    costs = preset_costs("yolos_tiny", DeviceProfile(), 5, overrides)
    candidates = MemorySettings(1, 1), MemorySettings(1), MemorySettings(3), MemorySettings(4)
    real = [profiled_peak_bytes(costs.job, memory) for memory in candidates]
    for fitting in (0, 2):
        assert settings_of(tune(costs, (real[fitting] + real[fitting + 1]) // 2), costs) == candidates[fitting]


@pytest.mark.parametrize(
    "name", [name if name == "vitdet_s" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_the_tiers_are_up_to_date_on_both_systems(name):
    """When this fails, run tools/tune_presets.py."""
    on_windows = preset_costs(name, find_card(12).target(system="windows"))
    # Linux has the flash kernel for YOLOS, and Triton's for ViTDet.
    on_linux = preset_costs(name, replace(find_card(12).target(system="linux"), attention="triton"))
    assert on_windows.job.settings.image_size == PUBLISHED_SIZES.get(name, 1024)
    sizes_gb = TIERS_GB if name in CHECKED_AT_EVERY_TIER else [min(TIERS_GB)]
    for tier in map(load_tier, sizes_gb):
        tuned = tier.presets[name]
        reserved = [c.footprint(settings_of(tuned, c)).peak_reserved_bytes / GIB for c in (on_windows, on_linux)]
        assert max(reserved) <= tier.budget_gib
        assert reserved[0] == pytest.approx(tuned.reserved_gib, abs=0.3)
