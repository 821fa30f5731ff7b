"""torchvision's detectors, wrapped. They are tiny here; tests/cuda/test_own_models.py holds their plans to a card."""

from copy import deepcopy
from dataclasses import replace

import own_detectors
import pytest
import tiny
import torch
from run_checks import assert_identical, killed_at
from saved_runs import photo
from torchvision.models import detection

import memdet
from memdet.engine.split_check import check_split
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError, InputError
from memdet.execution import DeviceProfile, Execution
from memdet.models.overlap import mostly_inside
from memdet.models.pretrained.sources import Pretrained
from memdet.runs.description import RunDescription

SAMPLES = [tiny.sample(objects, seed=objects) for objects in (4, 0)]


def built(name):
    torch.manual_seed(0)
    return own_detectors.TORCHVISION[name](num_classes=3, image_size=96)


def as_torchvision_made_it(model):
    """Return the bare network with its own transform, which leaves images of 64x96 at their size."""
    network = deepcopy(model.network)
    mean, std = network.transform.image_mean, network.transform.image_std
    network.transform = detection.transform.GeneralizedRCNNTransform(64, 96, mean, std)
    network.transform._skip_resize = True  # in training, which would draw a size and so move the generator on
    return network


def target_of(sample):
    masks = torch.zeros(len(sample.instances), 64, 96, dtype=torch.uint8)
    for mask, crop in zip(masks, sample.instances.masks, strict=True):
        rows, columns = torch.from_numpy(crop.pixels).nonzero().unbind(1)
        mask[crop.top + rows, crop.left + columns] = 1
    return {"boxes": sample.instances.boxes, "labels": sample.instances.classes + 1, "masks": masks}


@pytest.mark.parametrize("name", own_detectors.TORCHVISION)
def test_the_losses_and_detections_are_the_networks_own(name):
    model = built(name)
    network = as_torchvision_made_it(model)
    images = [sample.image / 255 for sample in SAMPLES]

    torch.manual_seed(SAMPLES[0].seed)
    expected = network(images, [target_of(sample) for sample in SAMPLES])
    everything = Execution(recompute=frozenset(model.recomputable()))
    torch.testing.assert_close(model.pass_losses(SAMPLES, [2], everything), expected)

    (theirs,) = network.eval()(images[:1])
    (found,) = model.eval().detect([SAMPLES[0].image], Execution())
    is_object = theirs["labels"] > 0
    assert len(found) > 0 and (found.masks is not None) == (name == "mask_rcnn")
    torch.testing.assert_close(found.boxes, theirs["boxes"][is_object])
    assert found.classes.equal(theirs["labels"][is_object] - 1)


def class_gradients(name, sample):
    """Return the gradient of each stage's class logits, which is zero for a candidate that is not learned from."""
    model, gradients = built(name), []
    network = model.network

    def keep(logits):
        logits.register_hook(lambda gradient: gradients.append(gradient.flatten()))

    if hasattr(network, "rpn"):
        network.rpn.head.cls_logits.register_forward_hook(lambda _, __, logits: keep(logits))
        network.roi_heads.box_predictor.cls_score.register_forward_hook(lambda _, __, logits: keep(logits))
    else:
        network.head.classification_head.register_forward_hook(lambda _, __, logits: keep(logits))
    losses = model.pass_losses([sample], [1], Execution())
    assert all(loss.isfinite() for loss in losses.values()), losses
    sum(losses.values()).backward()
    return gradients


@pytest.mark.parametrize("name", own_detectors.TORCHVISION)
def test_an_ignored_region_is_not_learned_as_background_and_an_object_in_it_is_still_learned(name):
    sample = tiny.relabelled(tiny.sample(1), boxes=torch.tensor([[24.0, 24, 40, 40]]))
    plain = class_gradients(name, sample)
    ignoring = class_gradients(name, replace(sample, ignored=torch.tensor([[-99.0, -99, 199, 199]])))
    for with_background, without in zip(plain, ignoring, strict=True):
        assert 0 < without.count_nonzero() < with_background.count_nonzero() / 2

    far_away = class_gradients(name, replace(sample, ignored=torch.tensor([[500.0, 500, 600, 600]])))
    torch.testing.assert_close(far_away, plain)


@pytest.mark.parametrize("name", own_detectors.TORCHVISION)
def test_an_image_that_is_all_ignored_teaches_nothing(name):
    sample = replace(tiny.sample(0), ignored=torch.tensor([[-99.0, -99, 199, 199]]))
    for gradient in class_gradients(name, sample):
        assert not gradient.any()


def test_large_anchors_are_ignored_in_fp16_too():
    anchors = torch.tensor([[0, 0, 512, 512], [400, 400, 912, 912]], dtype=torch.float16)
    assert mostly_inside(anchors, torch.tensor([[0.0, 0, 640, 640]])).tolist() == [True, False]


def test_ssd_mines_no_background_from_an_ignored_region_of_the_image_that_it_resized():
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, kernel_size=8, stride=8)
    backbone.out_channels = [8]
    anchors = detection.anchor_utils.DefaultBoxGenerator([[2]], scales=[0.1, 0.15])
    network = detection.ssd.SSD(backbone, anchors, size=(192, 32), num_classes=4)
    model = memdet.TorchvisionDetector(network, num_classes=3, image_size=96)
    logits = []
    network.head.classification_head.register_forward_hook(lambda _, __, output: logits.append(output))

    def learned_columns(sample):
        """Return those of the 24 columns of anchors whose classes get a gradient."""
        loss = model.pass_losses([sample], [1], Execution())["classification"]
        (gradient,) = torch.autograd.grad(loss, logits[-1])
        return gradient.reshape(4, 24, -1).any(dim=2).any(dim=0).nonzero().flatten()

    boxes = torch.tensor([[80.0, 20, 90, 28], [82, 40, 92, 48], [78, 50, 88, 58]])
    sample = tiny.relabelled(tiny.sample(3), boxes=boxes)
    left_three_quarters = torch.tensor([[-99.0, -99, 72, 199]])
    assert learned_columns(sample).min() < 12
    assert learned_columns(replace(sample, ignored=left_three_quarters)).min() >= 17


@pytest.mark.parametrize("name", ["faster_rcnn", "fcos"])
def test_a_run_on_tiles_is_planned_with_its_ignored_regions(name, tmp_path):
    data = tiny.scenes(tmp_path / "data", train=4, val=1)
    assert memdet.plan(name, gpu=8, data=data, image_size=64, overrides={"train.tile_size": 32}).fits


@pytest.mark.parametrize("name", own_detectors.TORCHVISION)
def test_with_frozen_batch_norm_only_retinanet_is_free_of_the_split(name):
    model = built(name)
    model.freeze_norms(["network.backbone.1"])
    samples = [tiny.sample(objects, seed=objects) for objects in (6, 1)]
    assert check_split(model, samples, DeviceProfile()).depends == (name != "retinanet")


@pytest.mark.parametrize(
    "name", ["mask_rcnn", *(pytest.param(n, marks=pytest.mark.slow) for n in ("faster_rcnn", "retinanet", "fcos"))]
)
def test_each_is_planned_and_resumes_exactly(name, tmp_path, no_report):
    data = tiny.scenes(tmp_path / "data", train=4, val=1)
    overrides = {"train.max_iter": 2, "train.checkpointer.period": 1, "dataloader.train.num_workers": 0}
    flags = dict(data=data, image_size=64, batch_size=2, device="cpu", overrides=overrides)
    assert memdet.plan(name, gpu=8, **flags).fits

    whole = memdet.train(name, output=tmp_path / "whole", **flags)
    with killed_at(TrainStep, "update", 2):
        memdet.train(name, output=tmp_path / "broken", **flags)
    memdet.train(resume=True, output=tmp_path / "broken")

    assert_identical(tmp_path / "broken", whole.folder)
    assert ("segm/AP" in whole.scores) == (name == "mask_rcnn")
    assert RunDescription.read(whole.folder).value("train.micro_batch_size") == 2
    assert len(memdet.Detector.load(whole, device="cpu")(photo(), threshold=0)) > 0


def test_a_published_file_loads_under_its_old_names_and_the_class_layers_start_fresh():
    theirs = own_detectors.FasterRCNN(num_classes=90, image_size=96).network.state_dict()
    published = {name.replace("rpn.head.conv.0.0.", "rpn.head.conv."): tensor for name, tensor in theirs.items()}
    model = built("faster_rcnn")

    (note,) = model.load_pretrained(Pretrained("the file", published), list("abc"))

    assert note.startswith("4 tensors") and "box_predictor.cls_score.weight" in note
    assert model.network.rpn.head.conv[0][0].weight.equal(theirs["rpn.head.conv.0.0.weight"])


def test_the_worst_case_fills_the_share_of_foreground_rois():
    model, counts = built("mask_rcnn"), []
    model.network.roi_heads.mask_head.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    one_small_object = tiny.relabelled(tiny.sample(1), boxes=torch.tensor([[1.0, 1, 3, 3]]))
    for worst_case in (False, True):
        model.pass_losses([replace(one_small_object, seed=1)], [1], Execution(worst_case=worst_case))
    assert counts[0] < counts[1] == 32 // 4


def test_a_network_that_cannot_be_traced_is_refused_for_onnx_in_one_message(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    detector = memdet.Detector(built("faster_rcnn"), list("abc"), device="cpu")
    with pytest.raises(InputError, match="FasterRCNN cannot be exported to ONNX"):
        memdet.export(detector, "onnx", tmp_path / "model.onnx")
    assert "torch.ops.aten" not in capsys.readouterr().err and not (tmp_path / "model.onnx").exists()


def test_a_network_with_no_label_for_the_background_is_refused():
    network = detection.FasterRCNN(**own_detectors.rcnn_parts("", 3))
    with pytest.raises(ConfigError, match=r"num_classes \+ 1"):
        memdet.TorchvisionDetector(network, num_classes=3, image_size=96)
