import functools
import os
import pickle

import detectron2_source
import pytest
import tiny
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from safetensors.torch import save_file

from memdet.config import instantiate, load_preset
from memdet.config.architecture import architecture_of
from memdet.errors import WeightsError
from memdet.execution import DeviceProfile, Execution
from memdet.models.pretrained.checkpoint_files import read_tensors
from memdet.models.pretrained.coco import COCO_CLASSES
from memdet.models.pretrained.loading import resized_patch_kernel
from memdet.models.pretrained.sources import Pretrained
from memdet.models.vitdet.export_attention import TraceableAttention
from memdet.runs.run import describe_run
from memdet.runs.weights import with_run

OTHER_CLASSES = ["resistor", "diode"]


def write_pickle(path, tensors, protocol=pickle.HIGHEST_PROTOCOL):
    """In the form of detectron2's model zoo."""
    content = {"model": {name: value.numpy() for name, value in tensors.items()}, "__author__": "tests"}
    path.write_bytes(pickle.dumps(content, protocol))
    return str(path)


def changed(model, reference):
    theirs = reference.state_dict()
    return {name for name, value in model.state_dict().items() if name not in theirs or not value.equal(theirs[name])}


def test_a_stem_added_to_a_trained_detector_starts_by_changing_nothing(tmp_path):
    trained, with_stem = tiny.model().eval(), tiny.model(seed=1, stem_channels=6).eval()
    for norm in (with_stem.backbone.stem.out_4.norm, with_stem.backbone.stem.out_8.norm):
        norm.reset_parameters()
    source, image = write_pickle(tmp_path / "w.pkl", trained.state_dict()), tiny.sample(0).image

    with pytest.raises(WeightsError, match=r"model\.stem_channels=0"):
        with_stem.load_pretrained(source, ["a", "b", "c"], may_reset=False)
    assert "no stem" in "".join(with_stem.load_pretrained(source, ["a", "b", "c"]))
    torch.testing.assert_close(*(model.detect([image], Execution())[0].arrays() for model in (with_stem, trained)))


def test_a_class_pool_added_to_a_trained_detector_starts_by_changing_nothing(tmp_path):
    trained, pooling = tiny.model().eval(), tiny.model(seed=1, class_pool=2).eval()
    source, image = write_pickle(tmp_path / "w.pkl", trained.state_dict()), tiny.sample(0).image
    pooling.load_pretrained(source, ["a", "b", "c"], may_reset=False)
    torch.testing.assert_close(*(model.detect([image], Execution())[0].arrays() for model in (pooling, trained)))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_of_arrays_is_read(tmp_path, protocol):
    tensors = {"a.weight": torch.randn(2, 3)}
    write_pickle(tmp_path / "w.pkl", tensors, protocol)
    torch.testing.assert_close(read_tensors(tmp_path / "w.pkl"), tensors)


@pytest.mark.parametrize(("name", "save"), [("w.pkl", pickle.dump), ("w.pth", torch.save)])
def test_code_in_a_checkpoint_is_refused_and_not_run(tmp_path, name, save):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with (tmp_path / name).open("wb") as file:
        save({"model": Payload()}, file)
    with pytest.raises(WeightsError, match=name):
        read_tensors(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["w.pkl", "w.pth", "w.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(WeightsError, match=name):
        tiny.model().load_pretrained(str(tmp_path / name), OTHER_CLASSES)


@pytest.mark.parametrize("kind", ["vitdet", "cascade"])
def test_fine_tuning_from_coco_resets_the_class_layers_and_nothing_else(tmp_path, kind):
    published = tiny.model(kind, num_classes=80)
    path = write_pickle(tmp_path / "coco.pkl", published.state_dict())
    model = tiny.model(kind, seed=1, num_classes=2, coco_weights=path)

    notes = model.load_pretrained("coco", OTHER_CLASSES)

    layers = {name.split(".")[-2] for name in changed(model, published)}
    assert layers == {"cls_score", "predictor"} | ({"bbox_pred"} if kind == "vitdet" else set())
    assert "reset" in notes[0]
    with pytest.raises(WeightsError, match="would be random"):
        model.load_pretrained("coco", OTHER_CLASSES, may_reset=False)


def test_classes_that_the_weights_know_keep_their_rows(tmp_path):
    published = tiny.model(num_classes=80, class_pool=2)
    source = write_pickle(tmp_path / "coco.pkl", published.state_dict())
    model = tiny.model(seed=1, num_classes=2, class_pool=2, coco_weights=source)
    model.load_pretrained("coco", ["dog", "person"])

    features, rows = torch.randn(5, 32), [COCO_CLASSES.index("dog"), 0]
    logits, deltas = published.roi_heads.box_predictor(features)
    torch.testing.assert_close(model.roi_heads.box_predictor(features), (logits[:, [*rows, 80]], deltas[:, rows]))
    ours, theirs = (each.roi_heads.box_predictor.cls_token_score.weight for each in (model, published))
    assert ours.equal(theirs[rows])


def test_a_mask_head_is_dropped_or_added_aloud(tmp_path):
    for theirs, mine in ((True, False), (False, True)):
        path = write_pickle(tmp_path / "w.pkl", tiny.model(masks=theirs).state_dict())
        assert "mask head" in tiny.model(seed=1, masks=mine).load_pretrained(path, list("abc"))[0]


@pytest.mark.parametrize("other", [dict(depth=2), dict(depth=4), dict(width=64), dict(cascade=True), dict(box_convs=1)])
def test_weights_of_another_model_are_refused_and_change_nothing(tmp_path, other):
    path = write_pickle(tmp_path / "other.pkl", tiny.model(seed=1, **other).state_dict())
    model = tiny.model()
    with pytest.raises(WeightsError, match=r"other\.pkl does not fit"):
        model.load_pretrained(path, list("abc"))
    assert not changed(model, tiny.model())


def test_at_another_input_size_the_loaded_model_computes_what_the_original_does(tmp_path):
    original, model = tiny.model().eval(), tiny.model(seed=1, image_size=160).eval()
    notes = model.load_pretrained(write_pickle(tmp_path / "w.pkl", original.state_dict()), list("abc"))
    pixels = torch.randn(1, 3, 160, 160)
    torch.testing.assert_close(model.backbone(pixels, Execution()), original.backbone(pixels, Execution()))
    assert "resized" in notes[-1]


def test_yolos_loads_a_transformers_folder_and_replaces_only_the_class_layer(tmp_path):
    published = tiny.model("yolos", num_classes=91)
    published.network.save_pretrained(tmp_path)
    model = tiny.model("yolos", seed=1, num_classes=2)
    model.load_pretrained(str(tmp_path), OTHER_CLASSES)
    assert changed(model, published) == {f"class_labels_classifier.layers.2.{name}" for name in ("weight", "bias")}


def test_yolos_takes_more_tokens_and_another_grid(tmp_path):
    published = tiny.model("yolos")
    published.network.save_pretrained(tmp_path)
    model = tiny.model("yolos", seed=1, detection_tokens=30, position_size=[128, 128])
    model.load_pretrained(str(tmp_path), [f"LABEL_{index}" for index in range(3)])

    pixels = torch.randn(1, 3, 128, 128)
    tokens, expected = model.network.vit.embeddings(pixels), published.network.vit.embeddings(pixels)
    torch.testing.assert_close(tokens[:, : expected.shape[1]], expected)
    assert len(tokens[0, -30:].unique(dim=0)) == 30


def test_yolos_from_a_plain_vit_gets_its_blocks_and_a_warning(tmp_path):
    from transformers import ViTConfig, ViTModel

    config = ViTConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128, image_size=48)
    vit = ViTModel(config).eval()
    vit.save_pretrained(tmp_path)
    model = tiny.model("yolos", mid_positions=False).eval()

    (warning,) = model.load_pretrained(str(tmp_path), list("abc"))

    outputs = vit(torch.randn(1, 3, 48, 48), output_hidden_states=True)
    encoded = model.network.vit.encoder(outputs.hidden_states[0], 48, 48).last_hidden_state
    torch.testing.assert_close(model.network.vit.layernorm(encoded), outputs.last_hidden_state)
    assert "very slowly" in warning


def test_a_converted_dinov2_computes_the_originals_blocks(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    dino = Dinov2Model(Dinov2Config(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, image_size=42)).eval()
    with torch.no_grad():
        for parameter in dino.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    dino.save_pretrained(tmp_path)
    vit = tiny.model(global_up_to=96, class_token=True).eval()
    vit.load_pretrained(str(tmp_path), list("abc"))
    for block in vit.backbone.net.blocks:
        block.attn.rel_pos_h.data.zero_(), block.attn.rel_pos_w.data.zero_()

    # Given each 16-pixel patch shrunk to 14.
    patches = F.interpolate((large := torch.randn(9, 3, 16, 16)), (14, 14), mode="bicubic")
    images = [p.unflatten(0, (3, 3)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)[None] for p in (large, patches)]
    expected = dino.encoder(dino.embeddings(images[1])).last_hidden_state[:, 1:]
    torch.testing.assert_close(vit.backbone.net(images[0], Execution()).flatten(2).mT, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("attention", ["folded", "chunked"])
@pytest.mark.parametrize("has_config", [True, False])
def test_dinov2_with_registers_and_swiglu_sets_the_model_and_gives_its_features(has_config, attention, tmp_path):
    from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

    shape = dict(hidden_size=64, num_hidden_layers=3, num_attention_heads=1, image_size=48, patch_size=16)
    dino = Dinov2WithRegistersModel(Dinov2WithRegistersConfig(**shape, num_register_tokens=3, use_swiglu_ffn=True))
    with torch.no_grad():
        for parameter in dino.eval().parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    dino.save_pretrained(tmp_path)
    if not has_config:
        (tmp_path / "config.json").unlink()

    implied = architecture_of(str(tmp_path)).input_arguments
    assert implied == {"class_token": True, "register_tokens": 3, "swiglu": True}
    model = tiny.model(width=64, heads=1, global_up_to=96, **implied).eval()
    model.load_pretrained(str(tmp_path), list("abc"))
    for block in model.backbone.net.blocks:
        block.attn.rel_pos_h.data.zero_(), block.attn.rel_pos_w.data.zero_()

    pixels = torch.randn(2, 3, 48, 48)
    expected = dino(pixels, output_hidden_states=True).hidden_states[-1][:, 4:]
    found = model.backbone.net(pixels, Execution(DeviceProfile(attention=attention))).flatten(2).mT
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_attention_of_an_onnx_graph_treats_registers_as_the_models_own_does():
    block = tiny.model(class_token=True, register_tokens=2).backbone.net.blocks[0]  # which has windows of 3
    tokens = torch.randn(2, 3 + 4 * 5, 32)
    expected = block.attn(tokens, (4, 5), DeviceProfile())
    torch.testing.assert_close(TraceableAttention(block.attn, 3)(tokens, (4, 5)), expected, atol=1e-5, rtol=1e-5)


def sam_encoder():
    from transformers import SamVisionConfig, SamVisionModel

    shape = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, mlp_dim=128, image_size=96)
    sam = SamVisionModel(SamVisionConfig(**shape, window_size=3, global_attn_indexes=[1], output_channels=8)).eval()
    with torch.no_grad():
        for parameter in sam.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return sam


def test_a_vit_with_relative_positions_computes_the_originals_features(tmp_path):
    sam, model = sam_encoder(), tiny.model(position_grid=6).eval()
    sam.save_pretrained(tmp_path)

    (note,) = model.load_pretrained(str(tmp_path), list("abc"))

    pixels = torch.randn(1, 3, 96, 96)
    expected = sam(pixels, output_hidden_states=True).hidden_states[-1].permute(0, 3, 1, 2)
    torch.testing.assert_close(model.backbone.net(pixels, Execution()), expected, atol=1e-4, rtol=1e-4)
    assert "no use for 6 of the file's tensors: neck" in note


@pytest.mark.parametrize("prefix", ["", "backbone.net.", "image_encoder."])
def test_relative_positions_are_loaded_under_any_usual_prefix(tmp_path, prefix):
    source, model = tiny.model().backbone.net, tiny.model(seed=1)
    torch.save({prefix + name: tensor for name, tensor in source.state_dict().items()}, tmp_path / "vit.pth")
    model.load_pretrained(str(tmp_path / "vit.pth"), list("abc"))
    assert not changed(model.backbone.net, source)


@pytest.mark.parametrize(
    ("kind", "is_backbone"), [*((kind, False) for kind in tiny.KINDS), ("vitdet", True), ("yolos", True)]
)
def test_a_surplus_tensor_is_named_in_a_note_or_an_error(kind, is_backbone):
    tensors = tiny.model().backbone.net.state_dict() if is_backbone else tiny.model(kind).state_dict()
    tensors = {name: tensor for name, tensor in tensors.items() if not (is_backbone and "rel_pos" in name)}
    tensors |= (
        {"cls_token": torch.zeros(1, 1, 32), "norm.weight": torch.ones(32), "norm.bias": torch.ones(32)}
        if is_backbone
        else {}
    )
    source = Pretrained("the file", tensors | {"adapter.weight": torch.ones(2)})
    try:
        said = " ".join(tiny.model(kind, **({"depth": 3} if is_backbone else {})).load_pretrained(source, list("abc")))
    except WeightsError as error:
        said = str(error)
    assert "adapter" in said


def test_a_model_without_registers_refuses_a_backbone_that_has_them(tmp_path):
    from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

    config = Dinov2WithRegistersConfig(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, image_size=42)
    Dinov2WithRegistersModel(config).save_pretrained(tmp_path)
    for kind in ("small", "yolos"):
        with pytest.raises(WeightsError, match=r"has register tokens.*facebook/dinov2-small"):
            tiny.model(kind, depth=3).load_pretrained(str(tmp_path), list("abc"))


def test_a_checkpoint_of_detectron2s_trainer_is_read_though_its_optimizer_holds_a_config(tmp_path):
    trained, model = tiny.model(), tiny.model(seed=1)
    config = OmegaConf.create({"optimizer": {"lr": 1e-4, "betas": [0.9, 0.999]}})
    optimizer = {"state": {}, "param_groups": [{"lr": 1e-4, "betas": config.optimizer.betas, "params": [0]}]}
    content = {"model": trained.state_dict(), "trainer": {"_trainer": {"optimizer": optimizer}}, "iteration": 9}
    torch.save(content, tmp_path / "model_final.pth")
    (tmp_path / "config.yaml").write_text("model: {_target_: !!python/name:torch.nn.Linear ''}", encoding="utf-8")

    model.load_pretrained(with_run(str(tmp_path)), list("abc"), may_reset=False)

    assert not changed(model, trained)


def test_a_pickle_of_tensors_is_read(tmp_path):
    tensors = {"a.weight": torch.randn(2, 3)}
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"model": tensors}))
    torch.testing.assert_close(read_tensors(tmp_path / "w.pkl"), tensors)


def test_a_16_pixel_kernel_is_left_alone():
    kernel = torch.randn(4, 3, 16, 16)
    assert resized_patch_kernel(kernel) is kernel


@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_vitdet_s_starts_with_dinov2s_features(real_data):
    from transformers import Dinov2Model

    import memdet
    from memdet.models.inputs import normalised_batch

    model = instantiate(load_preset("vitdet_s").model, taps=0).eval()
    model.load_pretrained("backbone", list("abc"))
    dino = Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    image = torch.tensor(memdet.read_image(min((real_data / "microcontrollers/test").glob("*.jpg")))).permute(2, 0, 1)
    pixels = normalised_batch([image], image.shape[1:], torch.zeros(()))
    mine, theirs = (F.interpolate(pixels, (18 * side, 24 * side), mode="bicubic", antialias=True) for side in (16, 14))

    found = dino.layernorm(model.backbone.net(mine, Execution()).flatten(2).mT)
    expected = dino(theirs).last_hidden_state[:, 1:]

    # Unrelated patches agree to about 0.4, and without the class token these features agree to less than that.
    assert F.cosine_similarity(found, expected, dim=-1).mean() > 0.99


def test_weights_that_are_not_finite_are_refused(tmp_path):
    tensors = tiny.model().state_dict()
    tensors["backbone.net.pos_embed"][0, 0, 0] = torch.nan
    save_file(tensors, tmp_path / "w.safetensors")
    with pytest.raises(WeightsError, match="not finite"):
        tiny.model().load_pretrained(str(tmp_path / "w.safetensors"), list("abc"))


def upstream_shapes(names):
    from detectron2.config import instantiate as build

    shapes = []
    for name in names:
        config = detectron2_source.vitdet_config(name).model
        real_linspace = torch.linspace
        torch.linspace = functools.partial(real_linspace, device="cpu")  # its drop-path rates are read back
        with torch.device("meta"):
            shapes.append({key: list(value.shape) for key, value in build(config).state_dict().items()})
        torch.linspace = real_linspace
    return shapes


@pytest.mark.detectron2_main
def test_the_six_published_models_have_upstreams_keys_and_shapes():
    presets = [f"{cascade}vitdet_{size}" for cascade in ("", "cascade_") for size in "blh"]
    names = [
        name.replace("vitdet", "mask_rcnn_vitdet") + ("_75ep" if name[-1] == "h" else "_100ep") for name in presets
    ]
    for preset, expected in zip(presets, detectron2_source.in_subprocess(upstream_shapes, names), strict=True):
        with torch.device("meta"):
            state = instantiate(load_preset(preset).model).state_dict()
        assert {key: list(value.shape) for key, value in state.items()} == expected


def test_scoring_weights_on_only_some_of_their_classes_is_refused(tmp_path):
    path = write_pickle(tmp_path / "coco.pkl", tiny.model(num_classes=80).state_dict())
    with pytest.raises(WeightsError, match="memdet eval"):
        tiny.model(num_classes=1, coco_weights=path).load_pretrained("coco", ["person"], may_reset=False)


def test_a_run_with_other_anchors_is_a_start_but_is_not_scored(tmp_path):
    trained = tiny.model(anchor_size=8)
    describe_run(tmp_path, trained, list("abc"), {})
    save_file(trained.state_dict(), tmp_path / "model_final.safetensors")
    model = tiny.model(anchor_size=32)

    assert "model.anchor_size=8" in model.load_pretrained(with_run(str(tmp_path)), list("abc"))[-1]
    with pytest.raises(WeightsError, match=r"model\.anchor_size=8"):
        model.load_pretrained(with_run(str(tmp_path)), list("abc"), may_reset=False)
