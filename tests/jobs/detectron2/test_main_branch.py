"""Whole ViTDets against detectron2's main branch.

What that detects with tiny seeded models is stored, so that memdet's are checked without it. To store it anew:
`PYTHONPATH=tests python tests/jobs/detectron2/test_main_branch.py`, with MEMDET_DETECTRON2_SOURCE set.
"""

import copy
import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2_source import in_subprocess, source, vitdet_config

import memdet
from memdet.execution import Execution
from memdet.models import build_model

STORED = Path(__file__).with_name("detectron2_detections.json")
RECIPES = {"vitdet": "mask_rcnn_vitdet_b_100ep", "cascade": "cascade_mask_rcnn_vitdet_b_100ep"}
# Windows of 3 do not divide the grid of 8, and the image is padded, so both kinds of padding count.
SIZE, IMAGE_SHAPE, CHANNELS, DETECTIONS = 128, (3, 100, 128), 16, 8
OURS = dict(
    num_classes=3, image_size=SIZE, width=32, depth=3, heads=2, window_size=3, global_blocks=[1], channels=CHANNELS,
    box_fcs=[32], mask_channels=CHANNELS, post_nms_topk=[60, 60], max_detections=DETECTIONS,
)  # fmt: skip


def noise(name, shape):
    """NumPy promises that this legacy generator never changes its stream."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, tuple(shape)))


def seeded(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.dim() == 1 and name.endswith("weight")
            spread = 0.2 if parameter.dim() == 1 or "pos" in name else math.sqrt(6 / parameter[0].numel())
            gain = 0.1 if "anchor_deltas" in name else 1
            parameter.copy_(is_scale + gain * spread * noise(name, parameter.shape))
    return model


def image(name="image"):
    return (127.5 * (1 + noise(name, IMAGE_SHAPE))).to(torch.uint8)


def digest(boxes, scores, classes, masks):
    values = {"boxes": boxes, "scores": scores, "classes": classes, "masks": masks[:, 3::7, 3::7]}
    return {name: tensor.double().round(decimals=5).tolist() for name, tensor in values.items()}


def assert_same(found, expected):
    assert len(expected["scores"]) == DETECTIONS and found["classes"] == expected["classes"]
    for name, tolerance in {"boxes": 5e-3, "scores": 1e-4, "masks": 5e-4}.items():
        np.testing.assert_allclose(found[name], expected[name], atol=tolerance, rtol=0)


def their_model(kind):
    """The published recipe's model, shrunk to the sizes of OURS."""
    from detectron2.config import instantiate
    from detectron2.layers import ShapeSpec

    model = vitdet_config(RECIPES[kind]).model
    model.backbone.net.update(img_size=SIZE, embed_dim=32, depth=3, num_heads=2, window_size=3, drop_path_rate=0.5)
    model.backbone.net.window_block_indexes = [0, 2]
    model.backbone.update(out_channels=CHANNELS, square_pad=SIZE)
    model.proposal_generator.head.in_channels, model.proposal_generator.post_nms_topk = CHANNELS, [60, 60]
    heads = model.roi_heads
    heads.update(num_classes=3, batch_size_per_image=32)
    for head in heads.get("box_heads") or [heads.box_head]:
        head.update(input_shape=ShapeSpec(CHANNELS, 7, 7), conv_dims=[CHANNELS] * 4, fc_dims=[32])
    for predictor in heads.get("box_predictors") or [heads.box_predictor]:
        predictor.update(input_shape=ShapeSpec(32), test_topk_per_image=DETECTIONS)
    heads.mask_head.update(input_shape=ShapeSpec(CHANNELS, 14, 14), conv_dims=[CHANNELS] * 5)
    return seeded(instantiate(model))


def their_detections(adapted):
    from memdet.jobs.detectron2.model import Adapter

    digests = {}
    for kind in RECIPES:
        model = their_model(kind).eval()
        assert not adapted or len(Adapter(model).savings.names) == 3
        with torch.no_grad():
            (found,) = model.inference([{"image": image()}], do_postprocess=False)
        digests[kind] = digest(found.pred_boxes.tensor, found.scores, found.pred_classes, found.pred_masks[:, 0])
    return digests


def gradient_errors(kind):
    """Compare a training pass of the plain model with the adapted one's, which recomputes every part."""
    from detectron2.structures import Boxes, Instances, PolygonMasks
    from detectron2.utils.events import EventStorage

    from memdet.jobs.detectron2.model import Adapter, Mapped

    def inputs(name):
        corners = 30 * (1 + noise(name, (5, 2)))
        boxes = torch.cat([corners, corners + 25 + 12 * noise(name + "size", (5, 2))], 1)
        masks = PolygonMasks([[[x0, y0, x1, y0, x0, y1]] for x0, y0, x1, y1 in boxes.tolist()])
        truth = Instances(IMAGE_SHAPE[1:], gt_boxes=Boxes(boxes), gt_classes=torch.arange(5) % 3, gt_masks=masks)
        return {"image": image(name), "instances": truth}

    plain, batch = their_model(kind), [inputs("first"), inputs("second")]
    adapted = Adapter(copy.deepcopy(plain))
    torch.manual_seed(5)
    with EventStorage():
        expected = plain(batch)
    samples = [Mapped(each, 5, 0, position) for position, each in enumerate(batch)]
    found = adapted.losses(samples, [2], Execution(recompute=frozenset(adapted.recomputable())))
    for losses in (expected, found):
        sum(losses.values()).backward()
    pairs = [(found[name], loss) for name, loss in expected.items()]
    pairs += [(adapted.get_parameter(name).grad, parameter.grad) for name, parameter in plain.named_parameters()]
    return adapted.recomputable(), [((a - b).norm() / b.norm().clamp(min=1e-6)).item() for a, b in pairs]


def recipe_file(name):
    return str(source() / "projects" / "ViTDet" / "configs" / "COCO" / f"{name}.py")


def planned_bytes():
    theirs = {"config_file": recipe_file(RECIPES["vitdet"]), "gpu": 12}
    chosen = memdet.plan(**theirs)
    peaks = {}
    for micro_batch, checkpointing in {(chosen.micro_batch_size, chosen.checkpointing), (1, "none"), (1, "full")}:
        same = dict(micro_batch=micro_batch, overrides={"train.checkpointing": checkpointing})
        plans = memdet.plan(**theirs, **same), memdet.plan("vitdet_b", recipe="coco", gpu=12, **same)
        peaks[f"{micro_batch} {checkpointing}"] = [[p.peak_allocated_bytes, p.peak_reserved_bytes] for p in plans]
    return chosen.fits, chosen.total_batch_size, chosen.precision, peaks


def real_steps(data, folder):
    cells = memdet.load_dataset(data)
    few = {"train": cells.splits["train"], "val": cells.splits["val"][:1]}
    memdet.register_dataset("cells", lambda: few, classes=cells.classes)
    overrides = {"train.max_iter": 2, "train.device": "cpu", "train.log_period": 1, "train.output_dir": folder}
    overrides |= {"dataloader.train.num_workers": 0, "dataloader.test.num_workers": 0}
    config_file = recipe_file(RECIPES["vitdet"])
    return memdet.train(config_file=config_file, data="cells", weights="none", batch_size=1, overrides=overrides).scores


@pytest.mark.parametrize("kind", RECIPES)
def test_our_whole_model_detects_what_detectron2_was_seen_to(kind):
    model = seeded(build_model("vitdet", {**OURS, "cascade": kind == "cascade"})).eval()
    (found,) = model.detect([image()], Execution())
    expected = json.loads(STORED.read_text(encoding="utf-8"))[kind]
    assert_same(digest(found.boxes, found.scores, found.classes, found.masks.probabilities), expected)


@pytest.mark.detectron2_main
@pytest.mark.parametrize("adapted", [False, True])
def test_detectron2_detects_what_is_stored_with_and_without_the_savings(adapted):
    stored = json.loads(STORED.read_text(encoding="utf-8"))
    for kind, found in in_subprocess(their_detections, adapted).items():
        assert_same(found, stored[kind])


@pytest.mark.detectron2_main
@pytest.mark.parametrize("kind", RECIPES)
def test_the_savings_and_recomputation_keep_losses_and_gradients_under_drop_path(kind):
    parts, errors = in_subprocess(gradient_errors, kind)
    assert parts == ["block0", "block1", "block2", "pyramid", "box_head", "mask_head", "dense_head"]
    assert max(errors) < 1e-3


@pytest.mark.detectron2_main
def test_their_vitdet_b_plans_within_12_gb_and_close_to_ours():
    fits, total_batch_size, precision, peaks = in_subprocess(planned_bytes)
    print(peaks)
    assert (fits, total_batch_size, precision) == (True, 64, "bf16")
    for theirs, ours in peaks.values():
        assert np.divide(theirs, ours).max() <= 1.15


@pytest.mark.slow
@pytest.mark.detectron2_main
def test_their_vitdet_b_takes_real_steps(real_data, tmp_path):
    scores = in_subprocess(real_steps, str(real_data / "bccd"), str(tmp_path))
    lines = map(json.loads, (tmp_path / "metrics.json").read_text(encoding="utf-8").splitlines())
    steps = [line for line in lines if "total_loss" in line]
    # With random weights, the classifier is as unsure as it can be among three classes and the background.
    assert steps[0]["loss_cls"] == pytest.approx(math.log(4), abs=0.5)
    assert len(steps) == 2 and all(0 < step["grad_norm"] < math.inf for step in steps)
    assert "bbox/AP" in scores and "segm/AP" not in scores


if __name__ == "__main__":
    STORED.write_text(json.dumps(in_subprocess(their_detections, False)) + "\n", encoding="utf-8")
