import pickle
import tracemalloc

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from pycocotools import mask as coco_mask
from saved_runs import photo, record

from memdet.execution import Execution
from memdet.inference.prediction import to_original_pixels
from memdet.inference.predictor import predict_records
from memdet.structures import BoxMasks, ImageMasks, Instances

SIZE = 90, 130


def random_detections(count=20):
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(count, 2, generator=generator) * 70
    boxes = torch.cat([corners, corners + 0.5 + torch.rand(count, 2, generator=generator) * 19], 1)
    boxes[0] = torch.tensor([0, 0, SIZE[1], SIZE[0]])
    masks = torch.rand(count, 28, 28, generator=generator)
    return Instances(boxes, torch.zeros(count, dtype=torch.int64), torch.linspace(1, 0.1, count), BoxMasks(masks))


def pasted(detections):
    return np.stack([coco_mask.decode(mask) for mask in to_original_pixels(detections, SIZE, SIZE).masks]).astype(bool)


def test_masks_are_sampled_bilinearly_at_pixel_centres():
    detections = random_detections()
    y, x = torch.meshgrid(torch.arange(SIZE[0]) + 0.5, torch.arange(SIZE[1]) + 0.5, indexing="ij")
    boxes = detections.boxes.double()[:, None, None]
    grid = 2 * (torch.stack([x, y], -1) - boxes[..., :2]) / (boxes[..., 2:] - boxes[..., :2]) - 1
    expected = F.grid_sample(detections.masks.probabilities.double()[:, None], grid, align_corners=False)[:, 0].numpy()

    decided = abs(expected - 0.5) > 1e-5
    assert np.array_equal(pasted(detections)[decided], expected[decided] >= 0.5)


@pytest.mark.detectron2
def test_masks_are_pasted_as_detectron2_pastes_them():
    from detectron2.layers import paste_masks_in_image

    detections = random_detections()
    expected = paste_masks_in_image(detections.masks.probabilities, detections.boxes, SIZE).numpy()
    assert expected.sum() > 5000
    assert (pasted(detections) != expected).sum() <= 2  # a probability within rounding of one half


def test_boxes_are_scaled_and_clipped_and_those_that_are_empty_faint_or_nan_are_dropped():
    boxes = torch.tensor([[10, 10, 30, 20], [45, 0, 70, 45], [60, 5, 70, 9], [0, 0, torch.nan, 5], [1, 1, 2, 2]])
    detections = Instances(
        boxes, torch.arange(5), torch.tensor([0.9, 0.8, 0.7, 0.6, 0.1]), BoxMasks(torch.ones(5, 28, 28))
    )

    found = to_original_pixels(detections, (40, 50), (120, 100), threshold=0.5)

    assert found.boxes.tolist() == [[20, 30, 60, 60], [90, 0, 100, 120]]
    assert found.classes.tolist() == [0, 1]
    assert [coco_mask.toBbox(mask).tolist() for mask in found.masks] == [[20, 30, 40, 30], [90, 0, 10, 120]]


@pytest.mark.parametrize("kind", [BoxMasks, ImageMasks])
def test_many_masks_take_no_more_memory_than_one(kind):
    def peak_bytes(count):
        boxes, masks = torch.tensor([[0.0, 0, 900, 600]] * count), torch.ones(count, 28, 28)
        detections = Instances(boxes, torch.zeros(count, dtype=torch.int64), torch.ones(count), kind(masks))
        tracemalloc.start()
        to_original_pixels(detections, (600, 900), (600, 900))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(30) < 1.5 * peak_bytes(1)


def test_records_are_predicted_in_eval_mode_and_every_module_gets_its_mode_back(tmp_path):
    model = tiny.model("vitdet")
    model.backbone.net.blocks[0].eval()
    modes = [module.training for module in model.modules()]
    records, calls = [record(file_name=photo(tmp_path / "a.png"))] * 2, []

    first, second = predict_records(model, records, Execution(), on_image=lambda _: calls.append(model.training))

    assert calls == [False, False]
    assert [module.training for module in model.modules()] == modes
    assert pickle.loads(pickle.dumps(first)).masks == second.masks
    assert first.masks[0]["size"] == [150, 200]


def test_running_out_of_memory_names_the_image(tmp_path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model = tiny.model("vitdet")
    monkeypatch.setattr(model, "detect", fail)
    with pytest.raises(torch.OutOfMemoryError, match=r"crowded\.png: CUDA out of memory"):
        predict_records(model, [record(file_name=photo(tmp_path / "crowded.png"))], Execution())
    assert model.training
