"""The augmentation's optional keys, from a config to a run and back."""

import re
import shutil
from dataclasses import dataclass
from multiprocessing.context import SpawnContext
from pathlib import Path

import pytest
import tiny
import torch
from run_checks import assert_identical, killed_at
from torchvision.transforms import v2

import memdet
from memdet.cli import main
from memdet.config import LazyCall as L
from memdet.config.presets import PRESETS
from memdet.config.selection import Selection
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError
from memdet.jobs.build import open_job
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve
from memdet.models.vitdet.model import ViTDet

ROOT, KEYS = Path(__file__).parents[2], "dataloader.train.augmentation."
OLD_CONFIG = ROOT / "tests/released/user_config.py"
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/augmentation.md").read_text(encoding="utf-8"), re.S)


@dataclass
class Darken:
    by: int

    def __call__(self, image, target):
        return image // self.by, target


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.scenes(tmp_path_factory.mktemp("data"))


def config_with(folder, code):
    """A config of release 0.1.0, which knows none of these keys, with some more lines."""
    own = "from memdet.config.lazy import as_config\ndataloader = as_config(dataloader)\n"
    (folder / "mine.py").write_text(OLD_CONFIG.read_text(encoding="utf-8") + own + code, encoding="utf-8")
    return folder / "mine.py"


@pytest.mark.parametrize(
    "choice",
    [*({"preset": name} for name in PRESETS), {"preset": "vitdet_b", "recipe": "coco"}, {"config_file": OLD_CONFIG}],
)
def test_every_config_takes_the_keys_and_the_plan_counts_a_mosaics_objects(choice):
    values = {"extra": v2.RandomInvert(), "mosaic": 0.5, "rotation": 5, "quarter_turns": True}
    job = PresetJob(resolve(Selection(**choice, overrides={KEYS + k: v for k, v in values.items()})), objects=7)
    assert {name: getattr(job.augmentation, name) for name in values} == values
    assert len(job.worst_samples(1)[0].instances) == job.augmentation.most_objects == 28


@pytest.mark.parametrize(
    "extra", [Darken(128), L(Darken)(by=128), (L(v2.Compose)(transforms=[L(v2.Identity)()]), Darken(2), Darken(64))]
)
def test_a_transform_is_an_object_or_a_lazy_call_or_several(data, extra):
    job = open_job(resolve(Selection(config_file=OLD_CONFIG, data=data, overrides={KEYS + "extra": extra})))
    assert max(sample.image.max() for sample in next(job.batches(0, job.build_model().device))) == 1


@pytest.mark.parametrize(("theirs", "ours"), [("degrees", "rotation"), ("rotate", "rotation"), ("mosaic", "mosaic")])
def test_other_toolkits_names_are_answered(theirs, ours):
    with pytest.raises(ConfigError, match=f"Did you mean '{KEYS}{ours}'"):
        resolve(Selection("demo", overrides=[f"{theirs}=1"]))


def recording(losses, taught):
    """A model's `losses` that also keeps the real samples, which have a file, and not the planner's."""

    def record(model, samples, *arguments):
        taught.extend(sample for sample in samples if sample.file_name)
        return losses(model, samples, *arguments)

    return record


@pytest.mark.parametrize("example", EXAMPLES, ids=["torchvision", "albumentations", "function"])
def test_the_manuals_examples_change_what_the_model_is_taught(data, tmp_path, example, monkeypatch, no_report, caplog):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    if "albumentations" in example:
        pytest.importorskip("albumentations")
    monkeypatch.setattr(ViTDet, "losses", recording(ViTDet.losses, taught := []))
    run = memdet.train(config_file=config_with(tmp_path, example), data=data, output=tmp_path / "run")

    plain = open_job(resolve(Selection(config_file=OLD_CONFIG, data=data))).batches(0, torch.device("cpu"))
    without = {sample.seed: sample.image for _, samples in zip(taught, plain, strict=False) for sample in samples}
    assert any(not sample.image.equal(without[sample.seed]) for sample in taught)
    assert "cannot be repeated" not in (run.folder / "log.txt").read_text(encoding="utf-8")


def test_an_unsuitable_transform_ends_the_command_before_a_run_is_begun(data, tmp_path, capsys):
    config = config_with(tmp_path, f"{KEYS}extra = lambda image, target: (image / 255, target)")
    assert main(["train", f"--config-file={config}", f"--data={data}", f"--output={tmp_path / 'run'}"]) == 2
    assert f"{KEYS}extra (<lambda>) returned float64 pixels" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.windows
def test_resuming_is_exact_with_the_config_and_never_drops_the_transform_unasked(
    data, tmp_path, no_report, monkeypatch
):
    lazily = f"from torchvision.transforms import v2\n{KEYS}extra = [cut_off_the_top, L(v2.ColorJitter)(hue=0.2)]\n"
    flags = {"config_file": config_with(tmp_path, EXAMPLES[-1] + lazily), "data": data}
    overrides = {"train.checkpointer.period": 1, "train.log_period": 1, KEYS + "mosaic": 0.5}
    whole, run = memdet.train(**flags, overrides=overrides, output=tmp_path / "whole").folder, tmp_path / "run"
    with killed_at(TrainStep, "update", 2):
        memdet.train(**flags, overrides=overrides, output=run)
    without = shutil.copytree(run, tmp_path / "without")
    early = shutil.copytree(run, tmp_path / "early", ignore=shutil.ignore_patterns("checkpoint_*"))

    for folder in (run, early):
        with pytest.raises(ConfigError, match=rf"repeat the --config-file.*{KEYS}extra=None"):
            memdet.train(resume=True, output=folder)
    assert memdet.train(resume=True, eval_only=True, output=run).scores
    memdet.train(resume=True, output=without, overrides=[KEYS + "extra=None"])
    assert f"{KEYS}extra.0 was mine.cut_off_the_top" in (without / "log.txt").read_text(encoding="utf-8")

    monkeypatch.setattr("multiprocessing.get_context", lambda _: SpawnContext())
    memdet.train(**flags, overrides=overrides | {"dataloader.train.num_workers": 1}, output=run, resume=True)
    assert_identical(run, whole)
    flags["config_file"].unlink()
    assert main(["eval", str(run)]) == 0
