"""The recommendation's rule, on made-up presets, and that `train` follows it."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import fake_cards
import pytest
import tiny

from memdet.config.selection import Selection
from memdet.config.tiers import Tuned
from memdet.jobs.resolve import recommend, resolve
from memdet.jobs.resolve.choices import APACHE, Choice
from memdet.memory.cards import find_card

AT_FULL_SPEED = Tuned(4, "none", "fp32", False, 3.0, 0.0, 0.0, 100, 30)


def choice(name, box_ap, hours, mask_ap=None, licence=APACHE, family="rfdetr", fits=True, tuned=AT_FULL_SPEED):
    masks, oriented = mask_ap is not None, family == "vitdet"
    return Choice(name, family, box_ap, mask_ap, masks, oriented, name, licence, 1, 1, 1, 3600 * hours, fits, tuned)


CHOICES = [
    choice("weak", 30, 0.5),
    choice("quick", 48, 1),
    choice("good", 56, 3),
    choice("too_large", 60, 3, fits=False),
    choice("segmenter", None, 4, mask_ap=45),
    choice("restricted", 57, 5, mask_ap=49, licence="CC BY-SA 3.0", family="vitdet"),
    choice("offloaded", 58, 9, 51, "CC BY-SA 3.0", "vitdet", tuned=replace(AT_FULL_SPEED, optimizer_state="host")),
]


def best(slower=1, given=None, **facts):
    data = SimpleNamespace(**{"has_masks": False, "is_oriented": False} | facts)
    choices = [replace(each, total_seconds=slower * each.total_seconds) for each in CHOICES]
    return recommend.best_of(choices, find_card("12"), data, given or {})


@pytest.fixture(autouse=True)
def online(monkeypatch):
    monkeypatch.setattr(recommend, "is_offline_mode", lambda: False)


@pytest.mark.parametrize(
    ("case", "preset", "reason"),
    [
        ({}, "good", "highest published box AP (56.0) of the presets that fit the 12 GB card, have Apache-2.0"),
        ({"slower": 10}, "quick", "train on this data within 12 hours"),
        ({"slower": 20}, "quick", "no accurate preset trains on this data within 12 hours"),
        ({"has_masks": True}, "segmenter", "predict masks"),
        ({"has_masks": True, "given": {"model.masks": False}}, "good", "box AP"),
        ({"is_oriented": True}, "restricted", "predict oriented boxes"),
        ({"given": {"train.init_checkpoint": "none"}}, "restricted", "without a detector's weights"),
    ],
)
def test_the_most_accurate_preset_that_suits_the_data_the_card_and_a_night_is_recommended(case, preset, reason):
    found = best(**case)
    assert found.preset == preset and reason in found.reason


def test_offline_only_weights_that_are_on_the_machine_count(monkeypatch):
    monkeypatch.setattr(recommend, "is_offline_mode", lambda: True)
    monkeypatch.setattr(recommend, "is_downloaded", lambda weights: weights == "weak")
    assert best().preset == "weak" and "offline" in best().reason


def test_a_key_or_a_recipe_that_only_some_presets_have_picks_among_those():
    assert "vitdet" in resolve(Selection(gpu=12, overrides=["model.roi_samples=64"]), "plan").name
    assert "vitdet" in resolve(Selection(gpu=12, overrides=["model.oriented=True"]), "plan").name
    assert resolve(Selection(gpu=12, recipe="coco"), "plan").config.dataloader.dataset.source == "coco"


def test_the_pick_goes_by_the_cards_size_and_not_by_what_is_free_just_now(monkeypatch):
    fake_cards.remove(monkeypatch)
    assert resolve(Selection(), "plan").name == "vitdet_s"
    named = resolve(Selection(gpu="RTX 4090"), "plan").name
    fake_cards.install(monkeypatch, "NVIDIA GeForce RTX 4090", total_mib=24111, free_mib=2000)
    assert resolve(Selection(), "plan").name == named != "vitdet_s"


def test_resuming_with_only_the_data_named_finds_the_run_whatever_is_recommended_today(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tiny.scenes(tmp_path / "data")
    run = shutil.copytree(Path(__file__).parents[1] / "released" / "yolos", Path("output/yolos_tiny"))
    record = (run / "config.yaml").read_text(encoding="utf-8")
    (run / "config.yaml").write_text(record.replace("source: scenes", f"source: '{data}'"), encoding="utf-8")

    resolved = resolve(Selection(data="data"), resume=True)

    assert resolved.folder == run and resolved.resumed.family == "yolos"
