from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import memdet
from memdet.data.transforms import SquareJitter
from memdet.errors import WeightsError
from memdet.execution import Execution
from memdet.models.rfdetr.network import VIT

CLASSES = ["a", "b", "c"]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("side", [64, 128])
def test_outputs_on_a_square_equal_those_of_transformers_own_forward(training, side):
    model, pixels = tiny.model("rfdetr").double().train(training), torch.randn(2, 3, side, side).double()
    expected, groups = model.network(pixels), 2 if training else 1
    found = [
        each.unflatten(0, (3, groups)).transpose(1, 2).flatten(2, 3) for each in model.outputs(pixels, Execution())
    ]
    torch.testing.assert_close([each[-1] for each in found], [expected.logits, expected.pred_boxes], rtol=0, atol=1e-5)
    proposals = [expected.enc_outputs_class, expected.enc_outputs_coord_logits]
    torch.testing.assert_close([each[0] for each in found], proposals, rtol=0, atol=1e-5)


def with_plain_windows(encoder, pixels):
    """Cut each window from the grid by slicing, run it alone, and write it back."""
    vit, embeddings = encoder.backbone, encoder.backbone.embeddings
    grid = embeddings.patch_embeddings.projection(pixels)[0]
    table = embeddings.position_embeddings[:, 1:].unflatten(1, (4, 4)).permute(0, 3, 1, 2)
    grid = (grid + F.interpolate(table, grid.shape[1:], mode="bicubic", antialias=True)[0]).permute(1, 2, 0)
    height, width = grid.shape[0] // 2, grid.shape[1] // 2
    places = [(slice(y, y + height), slice(x, x + width)) for y in (0, height) for x in (0, width)]
    first = embeddings.cls_token[0] + embeddings.position_embeddings[0, :1]
    windows, maps = [torch.cat([first, grid[place].flatten(0, 1)]) for place in places], []
    for index, block in enumerate(vit.encoder.layer):
        block.global_attention = False  # so that it attends to just what it is given
        windows = block(torch.cat(windows)[None])[0].chunk(4) if index == 1 else [block(w[None])[0] for w in windows]
        if index in (0, 2):
            maps.append(torch.empty_like(grid))
            for place, window in zip(places, windows, strict=True):
                maps[-1][place] = vit.layernorm(window[1:]).view(height, width, -1)
    return encoder.projector([each.permute(2, 0, 1)[None] for each in maps]).flatten(2).mT


@pytest.mark.parametrize("size", [(64, 160), (192, 96), (32, 64)])
@torch.no_grad()
def test_a_rectangle_gives_the_features_of_plain_windows(size):
    model, pixels = tiny.model("rfdetr").double(), torch.randn(1, 3, *size).double()
    found = model._features(pixels, Execution(), model.constants(pixels))
    torch.testing.assert_close(found, with_plain_windows(model.network.model.backbone, pixels), rtol=0, atol=1e-5)


@pytest.mark.parametrize("keep_aspect", [False, True])
def test_training_shows_whole_windows_in_the_shape_that_testing_does(keep_aspect):
    model, jitter = tiny.model("rfdetr", image_size=384, keep_aspect=keep_aspect), SquareJitter(384, 5, keep_aspect)
    views = [jitter.view(300, 600, *map(np.random.default_rng, (seed, seed // 2))) for seed in range(120)]
    shapes = [(view.height, view.width) for view in views]
    assert shapes[::2] == shapes[1::2]  # a step's images can share a pass
    assert {width for _, width in shapes} == set(range(224, 545, 32)) and jitter.largest_output() == (544, 544)
    assert {shape for shape in shapes if shape[1] == 384} == {model.input_size(300, 600)}
    assert model.input_size(300, 600) == (192 if keep_aspect else 384, 384)


def test_weights_are_stored_under_the_names_that_transformers_writes(tmp_path):
    model = tiny.model("rfdetr")
    model.network.save_pretrained(tmp_path)
    written = {name.removeprefix("model."): each for name, each in load_file(tmp_path / "model.safetensors").items()}
    torch.testing.assert_close(dict(model.state_dict()), written)


def test_other_classes_queries_and_groups_start_from_the_known_ones(tmp_path):
    source = tiny.model("rfdetr")
    source.network.save_pretrained(tmp_path)
    model = tiny.model("rfdetr", 1, num_classes=4, queries=20, groups=3, position_size=96)

    notes = model.load_pretrained(str(tmp_path), list("wxyz"))

    old, new = source.state_dict(), model.state_dict()
    assert new["query_feat.weight"].view(3, 20, -1)[:, :12].equal(old["query_feat.weight"].view(2, 12, -1)[[0, 1, 0]])
    assert new["transformer.enc_out_class_embed.2.bias"].equal(
        old["transformer.enc_out_class_embed.0.bias"][[0, 1, 2, 0]]
    )
    assert "3 groups of 20 queries" in notes[0] and "reset" in notes[1]
    with pytest.raises(WeightsError, match="no detector of these classes"):
        model.load_pretrained(str(tmp_path), list("wxyz"), may_reset=False)


def test_a_new_class_never_starts_from_an_id_that_coco_leaves_unused(tmp_path):
    source, model = tiny.model("rfdetr", num_classes=91), tiny.model("rfdetr", 1, num_classes=12)
    source.network.save_pretrained(tmp_path)

    model.load_pretrained(str(tmp_path), list("abcdefghijkl"))

    for name in ("class_embed.weight", "transformer.enc_out_class_embed.1.bias"):
        assert model.state_dict()[name].equal(source.state_dict()[name][[*range(1, 12), 13]])


@pytest.mark.parametrize("holder", [Namespace, SimpleNamespace])
def test_a_checkpoint_of_the_package_loads_with_its_arguments_beside_it(tmp_path, holder):
    weights, model = tiny.model("rfdetr").state_dict(), tiny.model("rfdetr", 1)
    torch.save({"model": weights, "args": holder(class_names=CLASSES, lr=1e-4)}, tmp_path / "checkpoint.pth")
    model.load_pretrained(str(tmp_path / "checkpoint.pth"), CLASSES)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_dinov2_loads_with_its_layer_scales_and_another_vit_is_refused(tmp_path):
    from transformers import Dinov2Config, Dinov2Model, ViTConfig, ViTModel

    shape, model = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, image_size=64), tiny.model("rfdetr")
    dino = Dinov2Model(Dinov2Config(**shape, layerscale_value=0.3, patch_size=16))
    dino.save_pretrained(tmp_path / "dino")
    ViTModel(ViTConfig(**shape, intermediate_size=128)).save_pretrained(tmp_path / "vit")

    model.load_pretrained(str(tmp_path / "dino"), CLASSES)

    for name, tensor in load_file(tmp_path / "dino" / "model.safetensors").items():
        assert "mask_token" in name or model.state_dict()[VIT + name].equal(tensor)
    with pytest.raises(WeightsError, match="is not a DINOv2"):
        model.load_pretrained(str(tmp_path / "vit"), CLASSES)


@pytest.mark.slow
def test_a_file_of_the_published_shape_gives_the_detections_of_transformers(tmp_path):
    from transformers import RfDetrConfig, RfDetrDinov2Config, RfDetrForObjectDetection, RfDetrImageProcessor

    vit = dict(hidden_size=384, num_attention_heads=6, patch_size=16, num_windows=2, image_size=384)
    backbone = RfDetrDinov2Config(**vit, out_features=["stage3", "stage6", "stage9", "stage12"])
    config = RfDetrConfig(backbone_config=backbone, decoder_layers=2, decoder_n_points=2, num_labels=91)
    torch.manual_seed(0)
    published = RfDetrForObjectDetection(config.from_dict(config.to_dict() | {"layer_norm_eps": 1e-6})).eval()
    published.save_pretrained(tmp_path)

    model, image = memdet.Detector.load("rfdetr_nano", weights=str(tmp_path)).model, tiny.sample(0, 384, 384).image

    (found,) = model.cpu().double().detect([image], Execution())
    with torch.no_grad():
        outputs = published.double()(model.pixels([image]))
    (expected,) = RfDetrImageProcessor().post_process_object_detection(outputs, 0.0, [(384, 384)])
    torch.testing.assert_close([found.scores, found.boxes], [expected["scores"], expected["boxes"].clamp(0, 384)])
    assert found.classes.equal(expected["labels"])


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.hub
def test_it_overfits_eight_images_from_dinov2(tmp_path, no_report):
    still = {"size_steps": 0, "crop_probability": 0.0, "horizontal_flip": False}
    overrides = {f"dataloader.train.augmentation.{name}": value for name, value in still.items()} | {
        **{"train.image_size": 128, "train.max_iter": 150, "train.freeze_blocks": 12, "train.eval_period": 0},
        **{"model.groups": 1, "optimizer.lr": 5e-4, "lr_multiplier.final": 0.01, "train.ema.enabled": False},
        **{"dataloader.dataset.val_fraction": 0, "train.output_dir": str(tmp_path / "run")},
    }
    data = tiny.scenes(tmp_path / "data", train=8, val=0)
    run = memdet.train("rfdetr_nano", data=data, weights="backbone", overrides=overrides)
    assert run.scores["bbox/AP50"] >= 90


@pytest.mark.parametrize("kind", ["rfdetr", "detr"])
def test_a_run_on_tiles_trains_and_finds_boxes_all_over_the_image(kind, tmp_path, no_report):
    data, overrides = tiny.scenes(tmp_path / "data", 2, 1), {"train.tile_size": 64, "train.max_iter": 1}
    run = memdet.train(**tiny.selection(kind, data, tmp_path / "run", overrides, batch_size=2))
    found = memdet.Detector.load(run.folder, device="cpu")(np.zeros((64, 200, 3), np.uint8), threshold=0).detections
    lefts = [item.box[0] for item in found]
    assert len(found) > 12 and min(lefts) < 64 and max(lefts) > 128  # more than one pass has queries
