"""Plan presets for every tier, and write their rows in configs/tiers and in the tables of the manual."""

import argparse
import re
import time
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from memdet.config.tiers import MODELS, PUBLISHED_AP, TIERS_GB, Tier, Tuned, load_tier, tier_path
from memdet.files import write_text
from memdet.memory.cards import Card
from memdet.planner.tier_times import timings_of
from memdet.planner.tiers import preset_costs, settings_of, tune
from memdet.units import GIB, format_settings

CARDS = {size: Card(f"{size} GB", size * GIB) for size in TIERS_GB}
HEADER = "# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.\n"
HEADER += "# `timing` is in milliseconds on an RTX 3060, as memdet/timing/scaling.py explains.\n"
ROOT = Path(__file__).resolve().parents[1]
README_TIERS_GB = (6, 12, 24)
IN_README = ("vitdet_b", "vitdet_l", "cascade_vitdet_h", "rfdetr_small", "yolos_base")


def retune(name: str) -> None:
    """Plan a preset for each tier. One `Costs` serves all of them, which so share its traces."""
    costs = preset_costs(name, CARDS[TIERS_GB[0]].target(system="windows"))  # which has no flash attention
    rows = {}
    for size, card in CARDS.items():
        tuned = tune(costs, card.budget_bytes, card)
        if tuned is None:
            raise SystemExit(f"{name} no longer fits {size} GB. See `memdet plan --preset {name} --gpu {size}`.")
        print(f"{name}, {size} GB, after {time.process_time():.0f} s: {in_words(tuned)}", flush=True)
        rows[size] = tuned
    tiers = [(settings_of(tuned, costs), CARDS[size].budget_bytes) for size, tuned in rows.items()]
    for (size, tuned), timing in zip(rows.items(), timings_of(costs, tiers), strict=True):
        write_row(size, name, replace(tuned, timing=timing))


def write_row(size: int, name: str, tuned: Tuned) -> None:
    """Put a preset's row into a tier's file, and keep the other rows."""
    known = {}
    if tier_path(size).exists():
        known = load_tier(size).presets
    known[name] = tuned
    presets = {model: known[model] for model in MODELS if model in known}
    tier = Tier(CARDS[size].budget_bytes / GIB, presets)
    text = yaml.safe_dump(asdict(tier), sort_keys=False, default_flow_style=None, width=250)
    write_text(tier_path(size), HEADER + text)


def in_words(tuned: Tuned) -> str:
    return format_settings(tuned.micro_batch_size, tuned.checkpointing, tuned.optimizer_state, tuned.offload_gradients)


def write_tables() -> None:
    """Rewrite the table of every preset and tier in docs/models.md, and the README's shorter one."""
    tiers = [load_tier(size) for size in TIERS_GB]
    sizes = [f"{size} GB" for size in TIERS_GB]
    manual_rows = []
    readme_rows = []
    for name in tiers[0].presets:
        row = [tier.presets[name] for tier in tiers]
        by_size = dict(zip(TIERS_GB, row, strict=True))
        manual_rows.append([f"`{name}`", *(f"{tuned.reserved_gib:.1f} GiB, {in_words(tuned)}" for tuned in row)])
        if name in IN_README:
            readme_rows.append(
                [f"`{name}`", str(PUBLISHED_AP[name]), *(in_words(by_size[size]) for size in README_TIERS_GB)]
            )
    replace_table(ROOT / "docs" / "models.md", ["Preset", *sizes], manual_rows)
    readme_sizes = [f"{size} GB" for size in README_TIERS_GB]
    replace_table(ROOT / "README.md", ["Preset", "Published COCO AP", *readme_sizes], readme_rows)


def replace_table(page: Path, heading: list[str], rows: list[list[str]]) -> None:
    """Replace the table of presets that has a column for a tier."""
    lines = [heading, ["---"] * len(heading), *rows]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    text = page.read_text(encoding="utf-8")
    write_text(page, re.sub(r"^\| Preset .*\| 12 GB.*\n(\|.*\n)*", lambda _: table, text, flags=re.MULTILINE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", metavar="PRESET", help="those to plan again; by default all")
    names = parser.parse_args().presets or MODELS
    for name in names:
        if name not in MODELS:
            parser.error(f"{name} is none of {', '.join(MODELS)}")
    for name in names:
        retune(name)
    write_tables()


if __name__ == "__main__":
    main()
