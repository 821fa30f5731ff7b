"""Every preset and tier's plan against PyTorch's real allocator, on a simulated card. It needs Linux and g++.

python benchmarks/allocator.py [--presets NAME ...] [--tiers GB ...] [--card NAME] [--attention FORM] [KEY=VALUE ...]

Each case sets a run up as `memdet train` does, with the tier's settings, and takes the steps that a plan replays. The
card computes no values, and is large enough that the allocator never has to give anything back. The exit status is 1
if a plan is under the allocator's peak, or more than 3% over it.
"""

import argparse
import logging
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import simulated_card

from memdet.units import MIB

MOST_EXCESS = 0.03
CARD_MIB = 64 * 1024
ROW = "{:<18}{:<18}{:>11}{:>11}{:>9}{:>11}{:>11}{:>9}  {}"


def cases(preset: str, tiers_gb: list[int]) -> list[tuple[int, dict[str, Any]]]:
    """Return tiers with their settings, as overrides.

    Tiers with the same settings differ only in the room left for CUDA graphs, so their least and greatest are taken.
    """
    from memdet.config.tiers import load_tier

    keys = ("micro_batch_size", "checkpointing", "optimizer_state", "offload_gradients")
    tiers_by_settings = defaultdict(list)
    for size_gb in sorted(tiers_gb):
        tuned = load_tier(size_gb).presets[preset]
        tiers_by_settings[tuple((f"train.{key}", getattr(tuned, key)) for key in keys)].append(size_gb)
    return [
        (size_gb, {"train.gpu": size_gb, **dict(settings)})
        for settings, sizes in tiers_by_settings.items()
        for size_gb in sorted({sizes[0], sizes[-1]})
    ]


def peaks(preset: str, overrides: dict[str, Any], with_values: bool = False) -> list[tuple[int, int]]:
    """Return the planned and the allocator's bytes, first allocated and then reserved.

    A model whose sizes depend on values needs real weights, `with_values`, and a card that computes them.
    """
    import torch

    from memdet.api import setup
    from memdet.distributed.comm import ALONE
    from memdet.engine.host_memory import HostMemory
    from memdet.engine.logging import RunLog
    from memdet.memory.trace import release_cached_memory
    from memdet.memory.trace.skipping import build_weightless
    from memdet.planner.measure import run_as_planned
    from memdet.planner.tiers import preset_job

    def untouched_slab(_: HostMemory, size_bytes: int, dtype: torch.dtype) -> torch.Tensor:
        """Zeroing offloaded state would take gigabytes of RAM, which a dry card never reads."""
        return torch.empty(size_bytes // dtype.itemsize, dtype=dtype, pin_memory=True)

    release_cached_memory()
    job = preset_job(preset, overrides=overrides)
    device = setup.select_device(job.settings, ALONE)
    if with_values:
        torch.manual_seed(0)
        model = job.build_model().to(device)
    else:
        model = build_weightless(job.build_model).to_empty(device=device)
    with patch.object(HostMemory, "_pinned_slab", untouched_slab):
        state, plan = setup.build_state(job, model, RunLog(ALONE))
    if plan is None:
        raise SystemExit(f"{preset} could not be planned. `memdet plan --preset {preset}` says why.")

    torch.cuda.reset_peak_memory_stats()
    setup.try_worst_batch(job, state)
    run_as_planned(job, state.train_step, state.recovery.memory)
    return [
        (plan.peak_allocated_bytes, torch.cuda.max_memory_allocated()),
        (plan.peak_reserved_bytes, torch.cuda.max_memory_reserved()),
    ]


def report(preset: str, size_gb: int | str, pairs: list[tuple[int, int]]) -> bool:
    """Print a case's row, and return whether its plan holds."""
    cells, excesses = [], []
    for planned_bytes, real_bytes in pairs:
        excesses.append(planned_bytes / real_bytes - 1)
        cells += [f"{planned_bytes / MIB:.1f}", f"{real_bytes / MIB:.1f}", f"{excesses[-1]:+.2%}"]
    verdict = "UNDER" if min(excesses) < 0 else "OVER" if max(excesses) > MOST_EXCESS else ""
    print(ROW.format(preset, size_gb, *cells, verdict).rstrip(), flush=True)
    return not verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every case; give them before the flags")
    parser.add_argument("--presets", nargs="+", metavar="NAME", help="by default all")
    parser.add_argument("--tiers", nargs="+", type=int, metavar="GB", help="by default all")
    parser.add_argument("--card", choices=simulated_card.MODELS, default="3060")
    parser.add_argument("--attention", choices=("folded", "triton"), default="folded", help="ViTDet's")
    arguments = parser.parse_args()
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        os.environ.pop(name, None)  # plans are for the default allocator, which is all that Windows has
    card = simulated_card.install(arguments.card, CARD_MIB, dry=True)

    # Only now, since the card has to be there before torch is imported.
    from memdet.config.overrides import parse_overrides
    from memdet.config.tiers import MODELS, TIERS_GB

    presets, tiers_gb = arguments.presets or MODELS, arguments.tiers or list(TIERS_GB)
    for given, known in (presets, MODELS), (tiers_gb, TIERS_GB):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]} is none of {', '.join(map(str, known))}")
    common = {"train.attention": arguments.attention, **parse_overrides(arguments.overrides)}
    logging.basicConfig(level=logging.WARNING, format="%(message)s")

    print(f"Simulated {card.model.name}, {arguments.attention} attention. Peaks in MiB, planned and by the allocator.")
    print(ROW.format("preset", "tier, GB", "planned", "allocated", "", "planned", "reserved", "", "").rstrip())
    holds = [
        report(preset, size_gb, peaks(preset, settings | common))
        for preset in presets
        for size_gb, settings in cases(preset, tiers_gb)
    ]
    print(f"{sum(holds)} of {len(holds)} plans are at most {MOST_EXCESS:.0%} over, and not under.")
    for fault in card.faults():
        print(fault)
    return 0 if all(holds) and not card.faults() else 1


if __name__ == "__main__":
    sys.exit(main())
