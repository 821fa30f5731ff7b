import json
import shutil

import pytest
import tiny
import torch
import yaml
from run_checks import assert_identical, keys_from_weights, killed_at
from safetensors.torch import load_file

import memdet
from memdet.config.selection import Selection
from memdet.engine.step import TrainStep
from memdet.errors import WeightsError
from memdet.jobs.resolve import resolve
from memdet.models.exporting import exporter_for


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.scenes(tmp_path_factory.mktemp("data"), train=2, val=1)


@pytest.fixture(scope="module", params=["small", "yolos"])
def first(request, data, tmp_path_factory):
    selection = tiny.selection(request.param, data, tmp_path_factory.mktemp("first"), {"train.max_iter": 1})
    return selection["preset"], memdet.train(**selection, batch_size=1).folder


def again(data, weights, folder, steps=1, **flags):
    overrides = {"train.max_iter": steps, "train.device": "cpu", "train.output_dir": str(folder), "optimizer.lr": 1e-9}
    memdet.train(data=data, weights=weights, batch_size=1, overrides=overrides, **flags)
    return stored(folder)


def stored(folder):
    return yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))


def chosen(weights, preset=None, overrides=()):
    resolved = resolve(Selection(preset, weights=weights, overrides=overrides))
    return resolved.name, keys_from_weights(resolved)


def test_with_no_preset_a_run_gives_its_model_input_size_and_weights_to_the_next(first, data, tmp_path):
    second = again(data, first[1], tmp_path)
    assert second["arguments"] == stored(first[1])["arguments"]
    assert second["train"]["image_size"] == 96
    torch.testing.assert_close(*(load_file(run / "model_final.safetensors") for run in (tmp_path, first[1])))


def test_so_it_does_with_its_preset_named_and_resuming_does_not_need_it(first, data, tmp_path):
    preset, folder = first
    start, expected = shutil.copytree(folder, tmp_path / "start"), stored(folder)["arguments"]
    assert again(data, start, tmp_path / "run", preset=preset)["arguments"] == expected
    shutil.rmtree(start)
    assert again(data, start, tmp_path / "run", 2, preset=preset, resume=True)["arguments"] == expected


def test_a_checkpoint_in_a_run_stands_for_it_and_what_the_user_sets_wins(first):
    name, keys = chosen(next(first[1].glob("checkpoint_*.pt")), overrides=["train.image_size=128"])
    assert (name, keys["model.width"]) == (first[0], 32)
    assert "train.image_size" not in keys


def test_a_run_of_another_preset_does_not_overrule_the_one_that_is_named(first):
    assert chosen(first[1], "vitdet_b")[1] == chosen(first[1], "yolos_base")[1] == {}


LARGE = {"model.width": 1024, "model.heads": 16, "model.depth": 24, "model.global_blocks": [5, 11, 17, 23]}


@pytest.mark.parametrize(
    ("backbone", "preset", "expected"),
    [
        (("dinov2", 768, 12, 12), None, ("vitdet_s", {"model.width": 768, "model.heads": 12})),
        (("dinov2", 1024, 24, 16), "vitdet_s", ("vitdet_s", LARGE | {"train.freeze_blocks": 12})),
        (("dinov2", 768, 12, 12), "vitdet_b", ("vitdet_b", {"model.class_token": True})),
        (("vit_mae", 768, 12, 12), None, ("vitdet_b", {})),
        (("vit_mae", 1280, 32, 16), None, ("vitdet_h", {})),
        (("vit", 192, 12, 3), None, ("vitdet_s", {"model.width": 192, "model.heads": 3})),
        (("yolos", 384, 12, 6), None, ("yolos_small", {})),
    ],
)
def test_a_config_json_chooses_the_preset_and_the_vits_size(tmp_path, backbone, preset, expected):
    config = dict(zip(("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads"), backbone, strict=True))
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (tmp_path / "model.safetensors").touch()
    assert chosen(tmp_path, preset) == expected


@pytest.mark.parametrize(("head", "preset"), [("", "vitdet_l"), ("roi_heads.box_head.2.fc1.bias", "cascade_vitdet_l")])
def test_a_bare_file_chooses_by_its_shapes(tmp_path, head, preset):
    prefix = "backbone.net." if head else ""
    tensors = {f"{prefix}blocks.{index}.norm1.bias": torch.zeros(1) for index in range(24)}
    tensors |= {f"{prefix}pos_embed": torch.zeros(1, 2, 1024), head or "cls_token": torch.zeros(1)}
    torch.save({"model": tensors}, tmp_path / "weights.pth")
    assert chosen(tmp_path / "weights.pth") == (preset, {})


def test_another_size_of_dinov2_trains_with_no_preset(data, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    dino = Dinov2Model(Dinov2Config(hidden_size=48, num_hidden_layers=4, num_attention_heads=3, image_size=42))
    dino.save_pretrained(tmp_path / "dino")
    overrides = {"train.max_iter": 1, "train.image_size": 64, "train.output_dir": str(tmp_path / "run")}
    memdet.train(data=data, weights=tmp_path / "dino", batch_size=1, overrides=overrides | {"train.device": "cpu"})

    frozen = load_file(tmp_path / "run" / "model_final.safetensors")["backbone.net.blocks.1.mlp.fc1.weight"]
    assert frozen.equal(dino.encoder.layer[1].mlp.fc1.weight)


def hub_folder(folder, **config):
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "model.safetensors").touch()
    return folder


RF_VIT = dict(hidden_size=384, num_hidden_layers=12, num_attention_heads=6, patch_size=16, num_windows=2)
RF_BASE = RF_VIT | dict(patch_size=14, num_windows=4, image_size=518, out_features=["stage2", "stage11"])


@pytest.mark.parametrize(
    ("config", "preset", "keys"),
    [
        (dict(model_type="detr", backbone="resnet50", dilation=False), "detr_r50", {}),
        (
            dict(model_type="detr", backbone="resnet101", dilation=True),
            "detr_r50",
            {"model.resnet_blocks": [3, 4, 23, 3], "model.dilation": True},
        ),
        (
            dict(model_type="rf_detr", decoder_layers=4, backbone_config=RF_VIT | {"image_size": 704}),
            "rfdetr_large",
            {},
        ),
        (
            dict(model_type="rf_detr", decoder_layers=3, backbone_config=RF_BASE),
            "rfdetr_small",
            {"model.patch_size": 14, "model.windows": 4, "model.position_size": 518, "model.taps": [2, 11]}
            | {"train.image_size": 560},
        ),
    ],
)
def test_a_detector_of_the_hub_chooses_its_preset_and_shape(tmp_path, config, preset, keys):
    assert chosen(hub_folder(tmp_path, **config)) == (preset, keys)


@pytest.mark.parametrize("preset", [None, "detr_r50"])
@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (dict(model_type="rt_detr"), "is RT-DETR, which has BatchNorm, and denoising queries"),
        (dict(model_type="d_fine"), "is D-FINE, .* how a batch is split"),
        (dict(model_type="detr", architectures=["DetrForSegmentation"]), "predicts masks"),
        (dict(model_type="detr", backbone="convnext_tiny"), "has backbone=convnext_tiny"),
        (dict(model_type="detr", position_embedding_type="learned"), "only with sine"),
    ],
)
def test_other_detectors_are_refused_with_the_reason(tmp_path, config, reason, preset):
    with pytest.raises(WeightsError, match=reason):
        chosen(hub_folder(tmp_path, **config), preset)


@pytest.mark.parametrize("kind", ["rfdetr", "detr"])
def test_a_folder_of_transformers_trains_with_no_preset_and_resumes_exactly(kind, data, tmp_path, no_report):
    source = tiny.model(kind)
    source.network.save_pretrained(tmp_path / "hub")
    keys = {"train.max_iter": 3, "train.device": "cpu", "train.image_size": 96, "train.checkpointer.period": 1}
    keys |= {"train.freeze_blocks": 1, "train.ema.enabled": True, "train.eval_period": 0}

    def train(name, **flags):
        overrides = keys | {"train.output_dir": str(tmp_path / name)}
        return memdet.train(data=data, weights=tmp_path / "hub", batch_size=1, overrides=overrides, **flags).folder

    with killed_at(TrainStep, "update", 2):
        train("broken")
    assert_identical(train("broken", resume=True), train("whole"))
    trained = load_file(tmp_path / "whole" / "model_final.safetensors")
    same = [name for name, tensor in source.state_dict().items() if tensor.equal(trained[name])]
    first, last = (
        (".layer.0.mlp", ".layer.2.mlp") if kind == "rfdetr" else ("s.0.layers.0.layer.0.c", "s.3.layers.0.layer.0.c")
    )
    assert any(first in name for name in same) and not any(last in name for name in same)


@pytest.mark.parametrize("layers", [3, 12])
def test_the_depth_of_detrs_encoder_leaves_its_resnet_frozen_as_it_was(layers, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "detr", "encoder_layers": layers}), "utf-8")
    (tmp_path / "model.safetensors").touch()
    name, keys = chosen(tmp_path)
    assert (name, keys["model.depth"]) == ("detr_r50", layers) and "train.freeze_blocks" not in keys
    assert resolve(Selection(name, overrides={"model.depth": layers})).config.train.freeze_blocks == 1


@pytest.mark.parametrize("has_config", [True, False])
def test_a_vit_with_relative_positions_passes_on_its_windows(has_config, tmp_path):
    from transformers import SamVisionConfig, SamVisionModel

    shape = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, mlp_dim=128, image_size=96)
    SamVisionModel(SamVisionConfig(**shape, window_size=3, global_attn_indexes=[1])).save_pretrained(tmp_path)
    if not has_config:
        (tmp_path / "config.json").unlink()
    expected = dict(heads=2, window_size=3, global_blocks=[1], global_up_to=0, position_grid=6, class_token=False)
    assert chosen(tmp_path)[1].items() >= {f"model.{name}": value for name, value in expected.items()}.items()


def test_an_export_for_detectron2_gives_its_model_back(tmp_path):
    model = tiny.model("small", pixel_mean=[100.0, 110.0, 120.0], square_pad=False).eval()
    exporter_for(model).write_library_config(tmp_path, ["a", "b", "c"])
    torch.save({"model": model.state_dict()}, tmp_path / "model.pth")
    image = tiny.sample(0).image
    found = memdet.Detector.load(tmp_path, device="cpu").predict(image, 0)
    assert found == memdet.Detector(model, ["a", "b", "c"], device="cpu").predict(image, 0)
