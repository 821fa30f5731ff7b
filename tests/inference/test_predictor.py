import threading
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from saved_runs import CLASSES, photo, record

import memdet
from memdet.errors import InputError, MemdetError
from memdet.execution import DeviceProfile, Execution
from memdet.inference.predictor import WINDOW_BATCHES, Predictor, predict_records

SIZES = [(150, 200), (200, 150), (75, 100), (150, 200), (90, 200), (200, 150)]


def sources(sizes=SIZES):
    images = [np.asarray(photo(None, *size, seed=seed)) for seed, size in enumerate(sizes)]
    return [(f"{index}.png", image.copy) for index, image in enumerate(images)]


def watched(model, most=99):
    """Record each batch's size, and run out of memory past `most` images."""
    batches, detect = [], model.detect

    def limited(images, execution):
        batches.append(len(images))
        if len(images) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return detect(images, execution)

    model.detect = limited
    return batches


@pytest.mark.parametrize("kind", ["vitdet", "small", "yolos", "rfdetr", "detr"])
def test_an_images_result_does_not_depend_on_its_batch(kind):
    model = tiny.model(kind, max_detections=5, **({"square_pad": False} if kind == "small" else {})).double().eval()
    predictor = Predictor(model, Execution())
    alone, batches = list(predictor.run(sources(), 1)), watched(model)

    together = list(predictor.run(sources(), 3))

    assert max(batches) == 3
    assert [(outcome.file, outcome.size) for outcome in together] == [(f"{at}.png", s) for at, s in enumerate(SIZES)]
    for ours, theirs in zip(together, alone, strict=True):
        assert len(ours.prediction.scores) == 5
        assert ours.prediction.masks == theirs.prediction.masks
        assert ours.prediction.classes.tolist() == theirs.prediction.classes.tolist()
        np.testing.assert_allclose(ours.prediction.boxes, theirs.prediction.boxes, atol=1e-4)


def test_the_batch_is_halved_until_it_fits_and_stays_so():
    model = tiny.model("yolos").eval()
    batches = watched(model, most=2)
    outcomes = list(Predictor(model, Execution()).run(sources([(150, 200)] * 9), 8))
    assert batches == [8, 4, 2, 2, 2, 2, 1]
    assert [outcome.file for outcome in outcomes if outcome.prediction] == [f"{index}.png" for index in range(9)]


def test_one_image_that_does_not_fit_is_named(tmp_path):
    detector = memdet.Detector(tiny.model("yolos"), CLASSES, device="cpu")
    watched(detector.model, most=0)
    with pytest.raises(MemdetError, match=r"Out of memory on .*a\.png"):
        list(detector.predict_all([photo(tmp_path / "a.png")] * 2, batch_size=2))


def test_the_next_images_are_decoded_while_the_model_works_but_only_a_few():
    model, window, taken, decoded = tiny.model("yolos").eval(), 2 * WINDOW_BATCHES, [], threading.Event()
    detect, pixels = model.detect, np.asarray(photo())

    def endless():
        while True:
            taken.append(None)
            yield "a.png", (lambda: decoded.set() or pixels) if len(taken) > window else pixels.copy

    model.detect = lambda *arguments: decoded.wait(30) and detect(*arguments)
    assert next(Predictor(model, Execution()).run(endless(), 2)).prediction is not None
    assert len(taken) == 2 * window


def test_a_batch_is_read_from_the_device_once(monkeypatch):
    model, reads, cpu = tiny.model("yolos").eval(), [], torch.Tensor.cpu
    main = threading.current_thread()  # the others only see what has been read
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: reads.append(threading.current_thread() is main) or cpu(x))
    list(Predictor(model, Execution()).run(sources([(150, 200)] * 6), 3))
    assert sum(reads) == 2


def test_a_camera_that_reuses_its_buffer_gives_each_frame_its_own_result():
    detector = memdet.Detector(tiny.model("yolos").double(), CLASSES, device="cpu")
    frames, buffer = [np.asarray(photo(seed=seed)) for seed in range(4)], np.empty((150, 200, 3), np.uint8)
    camera = (np.copyto(buffer, frame) or buffer for frame in frames)
    scores = [result.detections[0].score for result in detector.predict_all(camera, 0, batch_size=4)]
    assert scores == pytest.approx([detector(frame, 0).detections[0].score for frame in frames], abs=1e-6)
    assert len(set(scores)) == 4


@pytest.mark.parametrize(("device", "side", "expected"), [("cpu", 96, 1), ("cuda", 640, 10), ("cuda", 1024, 4)])
def test_the_default_batch_follows_the_device_and_the_input_size(device, side, expected):
    assert Predictor(tiny.model(image_size=side), Execution(DeviceProfile(device))).default_batch_size == expected


def test_a_batch_of_no_images_is_refused():
    with pytest.raises(InputError, match="batch size is 0"):
        memdet.Detector(tiny.model(), CLASSES, device="cpu").predict(photo(), batch_size=0)


def poisoned(kind, layer, only_in_half):
    def poison(module, inputs, output):
        return output * torch.nan if torch.is_autocast_enabled("cpu") or not only_in_half else output

    model = tiny.model(kind, max_detections=5).eval()
    model.get_submodule(layer).register_forward_hook(poison)
    return model


LAYERS = [
    ("yolos", "network.vit.embeddings.patch_embeddings.projection"),
    ("vitdet", "backbone.net.patch_embed.proj"),
    ("vitdet", "roi_heads.box_head"),
    ("vitdet", "roi_heads.box_predictor.bbox_pred"),
]


@pytest.mark.parametrize(("kind", "layer"), LAYERS)
def test_nan_in_half_precision_is_said_once_and_gives_the_fp32_result(kind, layer, caplog):
    predictor = Predictor(poisoned(kind, layer, only_in_half=True), Execution())
    expected = [outcome.prediction.scores.tolist() for outcome in predictor.run(sources(SIZES[:2]))]
    predictor.execution = Execution(replace(predictor.execution.target, precision="bf16"))

    assert [outcome.prediction.scores.tolist() for outcome in predictor.run(sources(SIZES[:2]))] == expected
    assert all(expected)
    assert caplog.text.count("goes on in fp32") == 1


def test_the_retry_in_fp32_leaves_the_triton_kernel(monkeypatch):
    model = poisoned(*LAYERS[0], only_in_half=True)
    monkeypatch.setattr(model, "checked_target", lambda target: target)  # as on a card, where it would pass
    predictor = Predictor(model, Execution(DeviceProfile(precision="bf16", attention="triton")))
    list(predictor.run(sources(SIZES[:1])))
    assert predictor.execution.target == DeviceProfile(precision="fp32", attention="folded")


@pytest.mark.parametrize(("kind", "layer"), LAYERS[:2])
def test_nan_in_fp32_is_an_error_in_prediction_and_a_warning_in_validation(kind, layer, tmp_path, caplog):
    model, file = poisoned(kind, layer, only_in_half=False), photo(tmp_path / "a.png")
    (result,) = memdet.Detector(model, CLASSES, device="cpu").predict_all(file)
    assert result.error == f"{file}: the model's outputs hold NaN or infinite values."

    (prediction,) = predict_records(model, [record(file_name=file)], Execution())
    assert not len(prediction.scores)
    assert "NaN on 1 of 1 images" in caplog.text
