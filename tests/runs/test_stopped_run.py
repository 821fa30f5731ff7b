"""Trying a run that has not finished."""

import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file
from saved_runs import photo

import memdet
from memdet.cli import main
from memdet.errors import WeightsError
from memdet.runs.run import Run


@pytest.fixture(scope="module")
def finished(tmp_path_factory, no_report):
    folder = tmp_path_factory.mktemp("stopped")
    overrides = {"train.max_iter": 2, "train.checkpointer.period": 1, "train.ema.enabled": True, "optimizer.lr": 0.01}
    return memdet.train(**tiny.selection("vitdet", tiny.scenes(folder / "data"), folder / "run", overrides)).folder


@pytest.fixture
def killed(finished, tmp_path):
    """The same run, as a kill leaves it just after its last checkpoint."""
    return shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("model_*", "progress.json"))


def test_a_checkpoint_gives_the_averaged_weights_that_the_run_would_have_saved(finished, killed):
    saved = load_file(finished / "model_final.safetensors")
    trained = torch.load(killed / "checkpoint_0000002.pt", weights_only=True)["model"]
    assert any(not torch.equal(saved[name], trained[name]) for name in saved)
    for path in (killed, killed / "checkpoint_0000002.pt"):
        torch.testing.assert_close(Run.open(path).load_model().state_dict(), saved, rtol=0, atol=0)


def test_each_command_takes_the_last_whole_checkpoint_and_says_so(killed, tmp_path, capsys):
    last = killed / "checkpoint_0000002.pt"
    last.write_bytes(last.read_bytes()[:5000])
    for command, *words in (
        ["predict", photo(tmp_path / "a.png")],
        ["eval"],
        ["audit"],
        ["export", "--format", "detectron2", "--output", tmp_path / "exported"],
    ):
        assert main([command, str(killed), *map(str, words)]) == 0
        remarks = capsys.readouterr().err
        assert "0000002.pt is damaged" in remarks and "not finished. These are the weights in its last" in remarks
    assert Run.open(killed).weights_path.name == "checkpoint_0000001.pt"


def test_the_best_weights_so_far_come_first_and_the_checkpoint_is_offered(finished, killed, caplog):
    assert Run.open(finished).choice == "best" and "not finished" not in caplog.text
    shutil.copy(finished / "model_best.safetensors", killed)
    assert Run.open(killed).choice == "best"
    assert "--weights last takes the checkpoint of step 2" in caplog.text
    assert Run.open(killed, "last").weights_path.name == "checkpoint_0000002.pt"
    with pytest.raises(WeightsError, match="give --weights last"):
        Run.open(killed, "final")
