"""What holds for every family in the table, and that one line there is all that a new one needs."""

import shutil
from pathlib import Path

import pytest
import tiny
from run_checks import assert_identical, killed_at
from saved_runs import photo

import memdet
from memdet import export
from memdet.config import presets
from memdet.config.lazy import target_of
from memdet.engine.optimizer import parameter_groups
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError
from memdet.models import FAMILIES, build_model, model_class, register_model

TOY = Path(__file__).with_name("toy_family")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_presets_and_is_rebuilt_from_its_arguments(family):
    names = [name for name, its_family in presets.PRESETS.items() if its_family == family]
    assert {target_of(presets.load_preset(name).model) for name in names} == {model_class(family)}
    model = tiny.model(family)
    build_model(model.family, model.arguments).load_state_dict(model.state_dict())
    assert model.free_on_resume <= set(model.arguments)
    assert model.no_weight_decay() < dict(model.named_parameters()).keys()


def test_smaller_presets_follow_from_the_names():
    assert presets.smaller_presets("cascade_vitdet_l") == ["cascade_vitdet_b", "vitdet_b", "vitdet_s"]
    assert presets.smaller_presets("yolos_base") == ["yolos_small", "yolos_tiny"]
    assert presets.smaller_presets("demo") == presets.smaller_presets("my_config") == []


@pytest.fixture
def toy_family(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TOY)  # the package
    configs = shutil.copytree(presets.configs_folder(), tmp_path / "configs")
    (configs / "toy").mkdir()
    shutil.copy(TOY / "toy_small.py", configs / "toy")  # the config
    monkeypatch.setitem(FAMILIES, "toy", "toy_detector:Toy")  # the line
    register_model("toy", "toy_detector:Toy")

    monkeypatch.setattr(presets, "configs_folder", lambda: configs)
    for name, family in presets.find_presets().items():  # as importing memdet does
        monkeypatch.setitem(presets.PRESETS, name, family)


def test_a_new_family_plans_trains_resumes_predicts_and_exports(toy_family, no_report, tmp_path):
    data = tiny.scenes(tmp_path / "data")
    plan = memdet.plan("toy_small", gpu=12, data=data)
    assert plan.fits and plan.micro_batch_size == 2

    overrides = {"train.max_iter": 4, "train.device": "cpu", "train.checkpointer.period": 2}
    whole, broken = ({"train.output_dir": str(tmp_path / name)} for name in ("whole", "broken"))
    memdet.train("toy_small", data=data, overrides=overrides | whole)
    with killed_at(TrainStep, "update", 3):
        memdet.train("toy_small", data=data, overrides=overrides | broken)
    memdet.train(resume=True, overrides=broken)
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    memdet.train(resume=True, overrides=broken | {"train.max_iter": 5, "model.box_weight": 2.0})
    with pytest.raises(ConfigError, match="box_side"):
        memdet.train(resume=True, overrides=broken | {"model.box_side": 0.9})

    detector = memdet.Detector.load(tmp_path / "whole", device="cpu")
    model = detector.model
    assert len(detector(photo(), threshold=0).detections) == model.arguments["max_detections"] > 2
    assert model.arguments["box_side"] != 0.2
    undecayed = {item for group in parameter_groups(model, 1.0) if "weight_decay" in group for item in group["params"]}
    assert undecayed == {model.offset, *model.head[0].parameters()}

    pytest.importorskip("onnxruntime")
    count = model.arguments["max_detections"]
    assert f"gives {count} of the source model's {count} " in export(detector, "onnx", tmp_path / "toy.onnx").notes[0]
