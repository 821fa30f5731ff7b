"""The config is resolved once, says why, and is then frozen."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import ReadonlyConfigError
from run_checks import assert_identical

import memdet
from memdet.api.show_config import config_as_yaml
from memdet.cli import main
from memdet.config import load_preset
from memdet.config.architecture import architecture_of
from memdet.config.draft import Change
from memdet.config.selection import Selection
from memdet.jobs.resolve import resolve
from memdet.jobs.resolve.start import starting_point
from memdet.log import Collected, notes_to

BATCH = "dataloader.train.total_batch_size"
RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.scenes(tmp_path_factory.mktemp("scenes"))


def test_a_resolved_config_cannot_be_written_and_a_change_makes_another():
    resolved = resolve(Selection("vitdet_s"))
    with pytest.raises(ReadonlyConfigError):
        resolved.config.train.image_size = 320

    smaller = resolved.with_changes([Change("train.image_size", 320, "A test.")])

    assert (smaller.settings.image_size, smaller.config.model.image_size) == (320, 320)
    assert resolved.config.model.image_size == 640
    with pytest.raises(ReadonlyConfigError):
        smaller.config.model.width = 8


def test_print_config_gives_the_reason_beside_each_derived_value_and_is_still_yaml(data):
    overrides = {"train.output_dir": "two\nlines"}
    text = config_as_yaml(Selection("vitdet_s", data=data, batch_size=3, epochs=2, overrides=overrides), resume=False)
    lines = [line.strip() for line in text.splitlines()]
    assert "num_classes: 3  # The data has this many classes." in lines
    assert "max_iter: 4  # This is 2 epochs of 6 images, at 3 in a step." in lines
    assert "total_batch_size: 3  # You set this." in lines
    assert "seed: 0" in lines
    assert any(line.startswith("anchor_size:") and "# Most objects are" in line for line in lines)
    assert yaml.safe_load(text)["train"]["output_dir"] == "two\nlines"


def test_a_run_is_repeated_from_its_own_record_bit_for_bit(data, tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    overrides = {"model.anchor_size": "auto", "train.max_iter": None, "train.epochs": 1}
    first = memdet.train(**tiny.selection("vitdet", data, "first", overrides, batch_size=3)).folder

    assert main(["train", "--config-file", str(first / "config.yaml")]) == 0

    assert_identical(Path("output/first"), first)
    longer = resolve(Selection(config_file=first / "config.yaml", epochs=3))
    assert (longer.settings.max_iter, longer.config.lr_multiplier.max_iter) == (6, 6)


@pytest.mark.parametrize(("own_rate", "expected"), [(1e-3, 2e-3), (5e-3, 5e-3)], ids=["as it was", "edited since"])
def test_a_rate_that_format_1_fitted_to_the_batch_is_kept_with_its_config_named_again(
    own_rate, expected, data, tmp_path
):
    run = shutil.copytree(RELEASED / "yolos", tmp_path / "run")
    record = yaml.safe_load((run / "config.yaml").read_bytes())
    record["optimizer"]["lr"], record["dataloader"]["train"]["total_batch_size"] = 2e-3, 8
    (run / "config.yaml").write_text(yaml.safe_dump(record), encoding="utf-8")
    config = load_preset("yolos_tiny")
    config.optimizer.lr, config.dataloader.train.total_batch_size = own_rate, 2

    resumed = resolve(Selection(config, data=data, batch_size=8, output=run), resume=True)

    assert resumed.config.optimizer.lr == expected


def stored_run(name, folder, values):
    """Copy a released run, and give its record these values."""
    run = shutil.copytree(RELEASED / name, folder / "run")
    record = OmegaConf.load(run / "config.yaml")
    for key, value in values.items():
        OmegaConf.update(record, key, value)
    OmegaConf.save(record, run / "config.yaml")
    return run


@pytest.mark.parametrize(("batch", "stored_rate", "stored_steps"), [(4, 3e-4, 800), (16, 6e-4, 200), (1, 1.5e-4, 3200)])
def test_an_earlier_rfdetr_keeps_the_rate_and_steps_that_were_fitted_from_a_batch_of_four(
    batch, stored_rate, stored_steps, data, tmp_path
):
    stored = {BATCH: batch, "optimizer.lr": stored_rate, "train.max_iter": stored_steps}
    run = stored_run("rfdetr", tmp_path, stored)
    config = load_preset("rfdetr_nano")
    config.optimizer.lr, config.train.max_iter = 3e-4, 800

    resumed = resolve(Selection(config, data=data, batch_size=batch, output=run), resume=True)

    assert {key: OmegaConf.select(resumed.config, key) for key in stored} == stored


def test_an_earlier_run_keeps_its_presets_steps_beside_a_batch_that_its_file_set(data, tmp_path):
    stored = {BATCH: 16, "optimizer.lr": 1e-4, "train.max_iter": 184_375}
    run = stored_run("vitdet", tmp_path, stored)
    config = load_preset("vitdet_b", "coco")
    config.dataloader.train.total_batch_size = 16

    said = Collected()
    with notes_to(said):
        resumed = resolve(Selection(config, data=data, output=run), resume=True)

    assert {key: OmegaConf.select(resumed.config, key) for key in stored} == stored
    assert not any("learning rate goes" in note for note in said.notes)
    assert resolve(Selection(config, data=data)).settings.max_iter == 4 * 184_375


def test_a_rate_that_is_halved_in_a_new_runs_file_is_not_taken_for_one_that_was_fitted(data, tmp_path):
    of_today = {"dataloader.dataset.corners": "auto", "dataloader.dataset.dont_care": "ignore"}
    run = stored_run("yolos", tmp_path, {BATCH: 32, "optimizer.lr": 2e-4} | of_today)
    config = load_preset("yolos_tiny")
    config.optimizer.lr = 1e-4

    assert resolve(Selection(config, data=data, batch_size=32, output=run), resume=True).config.optimizer.lr == 1e-4


def test_an_earlier_run_keeps_its_anchors_when_its_preset_is_named(data, tmp_path):
    run = stored_run("vitdet", tmp_path, {"arguments.anchor_size": 12, "model.anchor_size": 12})
    command = {"preset": "vitdet_s", "data": data, "image_size": 32}  # at which the objects are tiny

    assert resolve(Selection(**command, output=run), resume=True).config.model.anchor_size == 12
    assert resolve(Selection(**command)).config.model.anchor_size < 12


def test_a_rank_that_lacks_the_weights_takes_the_preset_that_the_main_rank_found(tmp_path):
    found_by_main = architecture_of(str(RELEASED / "yolos"))
    reader = SimpleNamespace(purpose="train", comm=SimpleNamespace(on_main=lambda _: found_by_main))
    selection = Selection(weights=tmp_path / "only on the main machine")

    start = starting_point(selection, selection.changes(), False, reader)

    assert start.draft.name.startswith("yolos_")
