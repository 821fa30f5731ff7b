"""What holds for every family in the table, and that a new one needs only the public interface."""

from pathlib import Path

import pytest
import tiny
from saved_runs import photo

import memdet
from memdet.config import presets
from memdet.config.lazy import target_of
from memdet.engine.optimizer import parameter_groups
from memdet.errors import ConfigError
from memdet.models import FAMILIES, build_model, model_class

TOY = Path(__file__).with_name("toy_family") / "toy_detector.py"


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


def test_a_model_that_overrides_the_defaults_is_asked_for_each(no_report, tmp_path):
    data = tiny.scenes(tmp_path / "data")
    plan = memdet.plan("toy", register=TOY, gpu=12, data=data, overrides={"train.checkpointing": "full"})
    assert plan.fits and plan.checkpointing == "full"

    run = memdet.train("toy", data=data, output=tmp_path / "run", device="cpu", overrides={"train.max_iter": 1})
    memdet.train(resume=True, output=run, overrides={"train.max_iter": 2, "model.box_weight": 2.0})
    with pytest.raises(ConfigError, match="box_side"):
        memdet.train(resume=True, output=run, overrides={"model.box_side": 0.9})

    detector = memdet.Detector.load(run, device="cpu")
    model = detector.model
    assert len(detector(photo(), threshold=0).detections) == model.max_detections > 2
    assert model.image_size == 64 and model.box_side != 0.2
    undecayed = {item for group in parameter_groups(model, 1.0) if "weight_decay" in group for item in group["params"]}
    assert undecayed == {model.offset, *model.head[0].parameters()}
