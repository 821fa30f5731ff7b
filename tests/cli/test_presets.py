import json
import re
from pathlib import Path

import pytest
import tiny

from memdet.cli import main
from memdet.config import PRESETS, load_preset
from memdet.config.selection import Selection
from memdet.config.tiers import MODELS, load_tier
from memdet.jobs.resolve import resolve

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"


def offered(capsys, *words):
    assert main(["presets", "--json", *words]) == 0
    return {row["name"]: row for row in json.loads(capsys.readouterr().out)}


def test_the_table_is_for_this_data_and_recommends_what_train_takes(tmp_path, capsys):
    data = tiny.scenes(tmp_path)  # six images to train on, with masks
    rows = offered(capsys, "--gpu=RTX 3060", f"--data={data}")
    assert list(rows) == MODELS
    assert (rows["vitdet_s"]["steps"], rows["vitdet_b"]["steps"]) == (24 * 6 / 2, 24 * 6 / 8)
    assert rows["vitdet_b"]["reserved_gib"] == load_tier(12).presets["vitdet_b"].reserved_gib

    (recommended,) = (row for row in rows.values() if row["recommended"])
    assert recommended["predicts_masks"]
    assert resolve(Selection(gpu="RTX 3060", data=data), "plan").name == recommended["name"]


def test_the_table_has_a_row_for_every_preset_and_says_why_it_recommends_one(capsys):
    assert main(["presets", "--gpu=6"]) == 0
    shown = capsys.readouterr().out
    assert [line.split()[0] for line in shown.split("\n\n")[1].splitlines()[1:]] == MODELS
    assert re.search(r"vitdet_b +51.6 +45.9 +yes +24 .* \d.\d GiB +CC BY-SA 3.0", shown)
    assert re.search(r"\n\* rfdetr_\w+ is recommended, because it has the highest published box AP", shown)


def test_a_card_below_the_tiers_is_planned_for(capsys, monkeypatch):
    monkeypatch.setattr("memdet.jobs.resolve.choices.MODELS", ["vitdet_s"])
    leaner = offered(capsys, "--gpu=1.3")["vitdet_s"]["reserved_gib"]
    assert leaner <= 0.75 * 1.3 < load_tier(6).presets["vitdet_s"].reserved_gib


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "demo"])
def test_the_manual_shows_each_presets_defaults(name):
    defaults = MANUAL.read_text(encoding="utf-8").partition("## Default length and learning rate")[2]
    row = next(line for line in defaults.splitlines() if f"`{name}`" in line.partition(" | ")[0])
    epochs, batch, rate = (float(cell) for cell in row.split("|")[2:5])
    config = load_preset(name)
    assert (epochs, batch, rate) == (config.train.epochs, config.dataloader.train.total_batch_size, config.optimizer.lr)
