import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file
from saved_runs import CLASSES, saved_run

from memdet.errors import InputError, MemdetError
from memdet.models import FAMILIES
from memdet.runs.run import Run, describe_run, save_weights


def edit_config(folder, **changes):
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")


@pytest.mark.parametrize("kind", [*FAMILIES, "cascade"])
def test_a_moved_run_rebuilds_its_model(tmp_path, kind):
    classes = ["yes", "007", "細胞 ${x}"]  # YAML would read the first two as a bool and a number
    moved = saved_run(tmp_path / "run", kind, classes).rename(tmp_path / "élan #2")

    run = Run.open(moved)

    assert run.classes == classes
    torch.testing.assert_close(run.load_model().state_dict(), tiny.model(kind).state_dict(), rtol=0, atol=0)


def test_the_best_weights_are_preferred_and_either_can_be_chosen(tmp_path):
    final, best = saved_run(tmp_path) / "model_final.safetensors", tmp_path / "model_best.safetensors"
    assert Run.open(tmp_path).weights_path == final
    with pytest.raises(InputError, match=r"has no model_best\.safetensors"):
        Run.open(tmp_path, "best")

    shutil.copy(final, best)
    assert Run.open(tmp_path).weights_path == best
    assert Run.open(tmp_path, "final").weights_path == Run.open(final).weights_path == final
    with pytest.raises(InputError, match="already names the weights"):
        Run.open(final, "best")


def test_the_config_is_stored_as_plain_data(tmp_path):
    config = {"train": {"where": Path("out"), "betas": (0.9, np.float64(0.5))}, "model": {"_target_": torch.nn.Linear}}
    describe_run(tmp_path, tiny.model(), CLASSES, config)
    stored = yaml.safe_load((tmp_path / "config.yaml").read_text(encoding="utf-8"))
    assert stored["train"] == {"where": "out", "betas": [0.9, 0.5]}
    assert stored["model"] == {"_target_": "torch.nn.modules.linear.Linear"}


def test_opening_a_run_calls_nothing_that_it_names(tmp_path):
    folder, marker = saved_run(tmp_path / "run"), tmp_path / "marker"
    edit_config(folder, model={"_target_": "os.mkdir", "path": str(marker)})
    Run.open(folder).load_model()

    with (folder / "config.yaml").open("a", encoding="utf-8") as file:
        file.write(f"extra: !!python/object/apply:os.mkdir ['{marker}']\n")
    with pytest.raises(InputError, match="not plain data"):
        Run.open(folder)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "Upgrade memdet"),
        ({"format_version": None}, "has no format_version"),
        ({"family": "detectron2"}, "--eval-only"),
        ({"family": "os"}, "the model 'os', which is not one of memdet's"),
        ({"arguments": None}, "'arguments' is missing"),
        ({"arguments": {"colour": 1}}, "Unknown model arguments: colour"),
        ({"arguments": {**tiny.VITDET, "image_size": 96, "num_classes": 3, "depth": 2}}, "tensors unexpected"),
        ({"classes": ["one"]}, "names 1 classes, but its model has 3"),
        ({"classes": [1, 2, 3]}, "must be text"),
    ],
)
def test_a_wrong_description_is_explained(tmp_path, changes, message):
    edit_config(saved_run(tmp_path), **changes)
    with pytest.raises(InputError, match=message) as caught:
        Run.open(tmp_path).load_model()
    assert str(tmp_path) in str(caught.value)


def test_what_is_not_a_whole_run_is_explained(tmp_path):
    weights = saved_run(tmp_path / "first") / "model_final.safetensors"
    with pytest.raises(InputError, match=r"not a run folder.*Did you mean .*first"):
        Run.open(tmp_path)
    with pytest.raises(InputError, match="no such run folder"):
        Run.open(tmp_path / "absent")
    with pytest.raises(InputError, match="neither a run folder"):
        Run.open(tmp_path / "first" / "config.yaml")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match="was not copied whole"):
        Run.open(weights).load_model()


def test_channels_last_and_shared_tensors_are_saved_as_an_ordinary_file(tmp_path):
    weight = torch.randn(4, 3, 2, 2)
    tensors = {"last": weight.to(memory_format=torch.channels_last), "a": weight, "b": weight, "n": torch.tensor(3)}
    save_weights(tmp_path / "w.safetensors", tensors)
    (tmp_path / "plain").touch()

    torch.testing.assert_close(load_file(tmp_path / "w.safetensors"), tensors)
    assert (tmp_path / "w.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_weights_that_are_not_finite_never_replace_good_ones(tmp_path):
    save_weights(tmp_path / "w.safetensors", {"w": torch.ones(2)})
    with pytest.raises(MemdetError, match="'w' holds NaN"):
        save_weights(tmp_path / "w.safetensors", {"w": torch.tensor([1, torch.inf])})
    assert load_file(tmp_path / "w.safetensors")["w"].tolist() == [1, 1]
    assert os.listdir(tmp_path) == ["w.safetensors"]
