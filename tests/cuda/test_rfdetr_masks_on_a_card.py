"""What RF-DETR-Seg asks of a card. test_training.py and test_graphs.py check its results there."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from pycocotools.mask import area
from saved_runs import photo, record

import memdet
from memdet.config import load_preset
from memdet.devices import training_target
from memdet.engine.optimizer import build_optimizer
from memdet.engine.step import TrainStep
from memdet.execution import Execution, MemorySettings
from memdet.inference.predictor import predict_records

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_more_objects_add_no_launch_and_a_pass_waits_once(cuda_graphs, device, simulated, without_values):
    if simulated is None:
        pytest.skip("only the simulated card counts launches")
    model = tiny.model("seg", queries=40).to(device)
    train_step = TrainStep.of(model, build_optimizer(load_preset("vitdet_s").optimizer, model), training_target(device))
    # In fp16 the usual first scale overflows, and a graph is not trusted on such a pass.
    train_step = replace(train_step, scaler=torch.amp.GradScaler("cuda", enabled=False))

    def cost(objects):
        samples = [tiny.sample(objects, seed=seed) for seed in range(2)]
        launches, waits = simulated.launches, simulated.waits.total()
        train_step.accumulate(samples, train_step.normalisers(samples), MemorySettings(2, cuda_graphs=cuda_graphs))
        return simulated.launches - launches, simulated.waits.total() - waits

    for _ in range(2 * cuda_graphs):  # a graph is captured, and then checked
        cost(3)
    with without_values():
        few, many = cost(3), cost(60)

    assert many[0] <= few[0] and few[1] == many[1] == 1


def test_100_masks_of_a_24_megapixel_photo_take_the_cards_memory_of_a_small_one(device, tmp_path):
    model = tiny.model("seg", queries=100, max_detections=100)
    # A random model's masks are noise all over the photo, which is slow to enlarge. This leaves a few cells of them.
    image = torch.tensor(np.array(photo(None, 96, 96))).permute(2, 0, 1)
    (found,) = model.eval().detect([image], Execution())
    model.network.segmentation_bias.data -= found.masks.values.quantile(0.9995)
    detector = memdet.Detector(model, ["a", "b", "c"], device="cuda")

    def peaks(height, width):
        path = photo(tmp_path / f"{height}.jpg", height, width)
        torch.cuda.reset_peak_memory_stats()
        found = detector.predict(path, threshold=0).detections
        in_predict = torch.cuda.max_memory_allocated()
        assert len(found) == 100 and found[0].mask["size"] == [height, width]
        assert any(area(item.mask) for item in found)

        torch.cuda.reset_peak_memory_stats()
        records = [record(file_name=path, height=height, width=width)]
        (validated,) = predict_records(detector.model, records, detector.execution)
        assert len(validated.masks) == 100
        return in_predict, torch.cuda.max_memory_allocated()

    assert peaks(120, 180) == peaks(4000, 6000)
