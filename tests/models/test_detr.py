import numpy as np
import pytest
import tiny
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from safetensors.torch import load_file
from torchvision.models import resnet
from torchvision.ops import box_convert

import memdet
from memdet.execution import Execution
from memdet.models.detr import network
from memdet.models.pretrained.sources import Pretrained
from memdet.models.set_prediction.targets import Targets


def with_statistics(module):
    for name, buffer in module.named_buffers():
        if buffer.is_floating_point() and "running" in name:
            buffer.uniform_(0.5, 1.5) if name.endswith("var") else buffer.normal_(std=0.1)
    return module


@pytest.mark.parametrize("bottleneck", [True, False])
def test_the_last_layers_loss_and_its_gradients_equal_transformers(bottleneck):
    model = with_statistics(tiny.model("detr", bottleneck=bottleneck))
    samples = [tiny.sample(count, 70, 100, seed) for seed, count in enumerate((0, 1, 5, 50))]
    pixels, sides = model.pixels([sample.image for sample in samples]), torch.tensor([100, 70] * 2)
    labels = [
        {"class_labels": s.instances.classes, "boxes": box_convert(s.instances.boxes, "xyxy", "cxcywh") / sides}
        for s in samples
    ]
    expected = model.network(pixels, labels=labels).loss

    logits, boxes = model.outputs(pixels, Execution())
    found = sum(model.criterion(logits[-1], boxes[-1], Targets.of(samples, boxes), model.normalisers(samples)).values())

    assert len(logits) == 2  # the first decoder layer is taught too
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("bottleneck", "dilation"), [(True, True), (False, False)])
@torch.no_grad()
def test_a_resnet_of_torchvisions_gives_its_own_features(bottleneck, dilation):
    block = resnet.Bottleneck if bottleneck else resnet.BasicBlock
    source = with_statistics(resnet.ResNet(block, [1, 1, 1, 2], replace_stride_with_dilation=[0, 0, dilation])).eval()
    model = tiny.model("detr", resnet_width=64, bottleneck=bottleneck, dilation=dilation)
    (note,) = model.load_pretrained(Pretrained("a ResNet", source.state_dict()), ["a", "b", "c"])
    pixels = torch.randn(1, 3, 70, 100)

    features = network.stem(network.resnet_of(model.network).embedder, pixels)
    for block in model._residual_blocks:
        features = network.residual_block(block, features)

    expected = torch.nn.Sequential(*list(source.children())[:-2])(pixels)
    torch.testing.assert_close(features, expected, rtol=1e-4, atol=1e-4)
    assert "learns very slowly" in note


def test_weights_are_stored_under_the_names_of_the_hubs_files_and_queries_can_be_added(tmp_path):
    model, wider = tiny.model("detr"), tiny.model("detr", 1, queries=30)
    model.network.save_pretrained(tmp_path)
    torch.testing.assert_close(dict(model.state_dict()), load_file(tmp_path / "model.safetensors"))

    wider.load_pretrained(str(tmp_path), ["LABEL_0", "LABEL_1", "LABEL_2"])

    old, new = (each.network.model.query_position_embeddings.weight for each in (model, wider))
    assert new[:12].equal(old) and len(new.unique(dim=0)) == 30


def test_images_are_resized_as_transformers_resizes_them():
    from transformers.image_transforms import get_size_with_aspect_ratio

    model = tiny.model("detr", image_size=1333)
    for size in [(480, 640), (640, 427), (500, 500), (1080, 1920), (333, 1000), (600, 512)]:
        assert model.input_size(*size) == get_size_with_aspect_ratio(size, 800, 1333)
    assert model.input_size(3000, 1) == (1333, 1)


@pytest.mark.slow
@pytest.mark.hub
def test_the_published_weights_give_the_detections_of_transformers_pipeline(real_data):
    pytest.importorskip("timm")  # transformers needs it for this checkpoint; memdet does not
    from transformers import pipeline

    theirs = pipeline("object-detection", model="facebook/detr-resnet-50", device="cpu")
    ours = memdet.Detector.load("detr_r50", device="cpu")
    for path in (get_sample_data("grace_hopper.jpg", asfileobj=False), min((real_data / "bottles").rglob("*.jpg"))):
        expected = sorted(theirs(Image.open(path), threshold=0.5), key=lambda item: -item["score"])
        found = ours(path, threshold=0.5).detections
        assert expected and [item.label for item in found] == [item["label"] for item in expected]
        assert [item.score for item in found] == pytest.approx([item["score"] for item in expected], abs=0.01)
        boxes = [list(item["box"].values()) for item in expected]  # cut to whole pixels, and not to the image
        inside = np.clip(boxes, 0, Image.open(path).size * 2)
        np.testing.assert_allclose([item.box for item in found], inside, atol=1.5)


@pytest.mark.slow
def test_it_learns_to_find_the_objects_of_two_images(tmp_path, no_report):
    still = {"min_short": 1.0, "max_short": 1.0, "crop_probability": 0.0, "horizontal_flip": False}
    overrides = {f"dataloader.train.augmentation.{name}": value for name, value in still.items()} | {
        "model.width": 64,
        "model.short_side": 1.0,
        "model.mlp_width": 128,
        "model.bottleneck": False,
        "model.resnet_blocks": [1, 1, 1, 1],
        "model.resnet_width": 16,
        "optimizer.lr": 1e-3,
        "optimizer.params.backbone_factor": 1,
        "train.max_iter": 320,
        "train.image_size": 64,
        "lr_multiplier.milestones": [0.85],
        "train.eval_period": 0,
        "dataloader.dataset.val_fraction": 0,
    }
    images = tiny.scenes(tmp_path / "data", train=2, val=0)

    run = memdet.train(**tiny.selection("detr", images, tmp_path / "run", overrides, batch_size=2, micro_batch=2))

    assert run.scores["bbox/AP50"] >= 90
