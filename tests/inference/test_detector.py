import json
import pickle

import numpy as np
import pytest
import tiny
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file
from saved_runs import CLASSES, photo, saved_run

import memdet
from memdet.config import instantiate, load_preset
from memdet.devices import target_for
from memdet.errors import DataError, InputError
from memdet.models.inputs import PIXEL_MEAN, PIXEL_STD
from memdet.models.pretrained.coco import COCO_CLASSES
from memdet.models.pretrained.sources import UnreachableError


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return memdet.Detector.load(saved_run(tmp_path_factory.mktemp("run"), max_detections=10), device="cpu")


def test_a_file_a_pillow_image_and_an_array_give_the_same(detector, tmp_path):
    path = photo(tmp_path / "a.png")
    results = [detector.predict(source, 0.1) for source in (path, str(path), photo(), np.asarray(photo()))]
    assert len(results[0].detections) == 10
    assert all(result.detections == results[0].detections for result in results)
    assert [result.file for result in results] == [str(path), str(path), None, None]


@pytest.mark.parametrize("kind", ["vitdet", "yolos"])
def test_boxes_are_in_the_original_images_pixels(kind):
    model = tiny.model(kind).eval()
    large = photo(height=450, width=800)
    height, width = model.input_size(450, 800)
    resized = torch.from_numpy(np.array(large.resize((width, height), Image.Resampling.BILINEAR))).permute(2, 0, 1)
    detector = memdet.Detector(model, CLASSES, device="cpu")
    (raw,) = model.detect([resized.contiguous()], detector.execution)

    best = detector(large, threshold=0).detections[0]

    assert best.box == pytest.approx((raw.boxes[0] * torch.tensor([800 / width, 450 / height] * 2)).tolist(), abs=1e-3)
    assert (best.label, best.score) == (CLASSES[raw.classes[0]], raw.scores[0].item())


def test_a_photo_is_turned_upright_first(detector, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo().transpose(Image.Transpose.ROTATE_90).save(tmp_path / "sideways.png", exif=exif)
    assert detector(tmp_path / "sideways.png", 0.1).detections == detector(photo(), 0.1).detections


def test_masks_have_the_images_size_and_lie_in_their_boxes():
    model = tiny.model(max_detections=5)
    torch.nn.init.constant_(model.roi_heads.mask_head.predictor.bias, 2)
    detections = memdet.Detector(model, CLASSES, device="cpu")(photo(), 0.1).detections
    assert all(item.mask_pixels().any() for item in detections)
    for item in detections:
        y, x = np.nonzero(item.mask_pixels())
        x0, y0, x1, y1 = item.box
        assert item.mask_pixels().shape == (150, 200)
        assert ((x + 0.5 >= x0) & (x + 0.5 <= x1) & (y + 0.5 >= y0) & (y + 0.5 <= y1)).all()


def test_a_threshold_keeps_the_detections_at_or_above_it(detector):
    everything = detector(photo(), 0).detections
    assert detector(photo(), everything[3].score).detections == everything[:4]
    with pytest.raises(InputError, match="between 0 and 1"):
        detector(photo(), 50)


def test_bad_images_are_reported_in_their_place_and_the_rest_go_on(detector, tmp_path):
    for name in ("a.png", "deep/c.JPG", ".hidden/d.png"):
        photo(tmp_path / name)
    cut = tmp_path / "b.jpg"
    cut.write_bytes(photo(cut).read_bytes()[:900])
    (tmp_path / "notes.txt").touch()

    with Image.open(cut) as undecoded:
        results = list(detector.predict_all([tmp_path, tmp_path / "gone.png", np.zeros((3, 9, 9)), undecoded, photo()]))

    names = ["a.png", "b.jpg", "deep/c.JPG", "gone.png"]
    assert [result.file for result in results] == [*(str(tmp_path / name) for name in names), None, None, None]
    assert [result.error is None for result in results] == [True, False, True, False, False, False, True]
    assert "b.jpg" in results[1].to_json()["error"]
    with pytest.raises(DataError, match=r"b\.jpg"):
        detector(cut)


def test_images_are_taken_only_as_results_are_asked_for(detector):
    images = iter([photo(), photo(), photo()])
    next(detector.predict_all(images))
    assert len(list(images)) == 2


def test_an_array_is_one_image_unless_it_has_four_axes(detector):
    array = np.asarray(photo())
    assert [len(list(detector.predict_all(given))) for given in (array, array[..., 0], np.stack([array] * 2))] == [
        1,
        1,
        2,
    ]


def test_predict_points_to_predict_all_for_folders_and_lists(detector, tmp_path):
    for many in (tmp_path, [photo()]):
        with pytest.raises(InputError, match="predict_all"):
            detector(many)


def test_a_drawing_changes_the_image_only_if_something_was_found(detector, tmp_path):
    path = photo(tmp_path / "a.png")
    assert np.array_equal(detector(path, 1).draw(), photo())
    assert not np.array_equal(detector(path, 0.1).draw(), photo())
    with pytest.raises(InputError, match="pass the image"):
        detector(photo()).draw()


def test_a_damaged_evaluation_costs_only_the_tuned_threshold(tmp_path, caplog):
    (saved_run(tmp_path) / "evaluation.json").write_text(json.dumps({"final": {"step": 1}}), encoding="utf-8")
    assert memdet.Detector.load(tmp_path).threshold == 0.5
    assert "evaluation.json is damaged" in caplog.text


@pytest.mark.parametrize(
    ("capability", "amp", "precision"),
    [
        ((8, 6), {"enabled": "auto", "dtype": "auto"}, "bf16"),
        ((8, 6), {"dtype": "fp16"}, "fp16"),
        ((8, 6), {"enabled": False}, "fp32"),
        ((7, 5), {"dtype": "bf16"}, "fp16"),
    ],
)
def test_a_gpu_predicts_in_the_precision_of_training_if_it_has_it(monkeypatch, capability, amp, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GeForce RTX")
    assert target_for(torch.device("cuda"), amp).precision == precision


@pytest.mark.parametrize(
    ("amp", "trained_on", "precision"),
    [
        ({"enabled": "auto", "dtype": "auto"}, "cpu", "fp32"),
        ({"enabled": True, "dtype": "auto"}, "cpu", "bf16"),
        ({"enabled": "auto", "dtype": "fp16"}, "cpu", "fp16"),
        ({"enabled": True, "dtype": "bf16"}, "cuda", "fp32"),
    ],
)
def test_a_cpu_predicts_in_half_precision_only_if_a_cpu_trained_in_it(amp, trained_on, precision):
    assert target_for(torch.device("cpu"), amp, trained_on).precision == precision


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(tmp_path, device):
    with pytest.raises(InputError, match=device):
        memdet.Detector.load(tmp_path, device=device)


# The ids up to 90 that COCO's detection labels skip. The Hub's YOLOS and DETR have a class for each all the same.
UNUSED_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Shrink yolos_tiny, and let a folder that transformers wrote, with 91 classes, stand for its weights."""
    model, names = tiny.model("yolos", num_classes=91, short_side=2 / 3).eval(), iter(COCO_CLASSES)
    model.network.config.id2label = {index: "N/A" if index in UNUSED_IDS else next(names) for index in range(91)}
    model.network.save_pretrained(weights := tmp_path / "published")
    config = load_preset("yolos_tiny")
    config.model.update(model.arguments | {"num_classes": 80, "coco_weights": str(weights)})
    monkeypatch.setattr("memdet.inference.opening.load_preset", lambda name: config)
    return config, weights


@pytest.mark.parametrize("has_config", [True, False])
def test_a_published_yolos_finds_what_transformers_finds_with_it(published, has_config):
    from transformers import YolosForObjectDetection

    theirs = YolosForObjectDetection.from_pretrained(published[1]).eval()
    if not has_config:
        (published[1] / "config.json").unlink()
    image = photo(height=64, width=96)
    pixels = (torch.tensor(np.asarray(image)) - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)
    scores, ids = theirs(pixels.permute(2, 0, 1)[None]).logits[0].softmax(1)[:, :-1].max(1)
    expected = sorted(pair for pair in zip(scores.tolist(), ids.tolist(), strict=True) if pair[1] not in UNUSED_IDS)

    found = memdet.Detector.load("yolos_tiny")(image, 0).detections[::-1]

    assert expected
    assert [item.score for item in found] == pytest.approx([score for score, _ in expected], abs=1e-6)
    assert [(item.class_id, item.label) for item in found] == [(at, theirs.config.id2label[at]) for _, at in expected]


def test_a_published_yolos_can_be_scored_on_cocos_80_classes_but_not_on_fewer(published):
    config, weights = published
    model, name = instantiate(config.model), "class_labels_classifier.layers.2.bias"
    model.load_pretrained("coco", COCO_CLASSES, may_reset=False)
    rows = [index for index in range(92) if index not in UNUSED_IDS]
    assert model.state_dict()[name].equal(load_file(weights / "model.safetensors")[name][rows])
    with pytest.raises(InputError, match="memdet eval"):
        instantiate(config.model, num_classes=79).load_pretrained("coco", COCO_CLASSES[1:], may_reset=False)


def test_a_published_vitdet_has_cocos_80_classes(tmp_path, monkeypatch):
    # As detectron2's model zoo pickles it: arrays under `model`, with 80 classes and then the background.
    model = tiny.model(num_classes=80, score_threshold=0.0, max_detections=5, masks=False).eval()
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "tests"}))
    config = load_preset("vitdet_b")
    config.model.update(model.arguments | {"coco_weights": str(tmp_path / "w.pkl")})
    monkeypatch.setattr("memdet.inference.opening.load_preset", lambda name: config)

    found = memdet.Detector.load("vitdet_b", overrides=["model.max_detections=3"])(photo(), 0).detections

    assert found == memdet.Detector(model, COCO_CLASSES)(photo(), 0).detections[:3]


def test_an_override_gives_what_a_model_built_so_gives(tmp_path):
    run = saved_run(tmp_path)
    found = memdet.Detector.load(run, overrides={"model.nms_threshold": 0.1})(photo(), 0)
    assert found == memdet.Detector(tiny.model(nms_threshold=0.1), CLASSES)(photo(), 0)
    assert found != memdet.Detector.load(run)(photo(), 0)


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("vitdet", "model.width=64", r"^model.width cannot be changed .* model.nms_threshold"),
        ("vitdet", "train.image_size=64", r"^train.image_size cannot be changed"),
        ("yolos", "model.nms_threshold=0.3", r"^model.nms_threshold cannot .* can: model.max_detections\.$"),
        ("vitdet", "nms_threshold=0.3", r"Did you mean 'model.nms_threshold'"),
        ("vitdet", "model.nms_threshold=30", r"^model.nms_threshold is 30"),
        ("vitdet", "model.pre_nms_topk=30", r"^model.pre_nms_topk is 30, but takes a list"),
    ],
)
def test_an_override_that_cannot_apply_is_refused_by_name(tmp_path, kind, override, message):
    with pytest.raises(InputError, match=message):
        memdet.Detector.load(saved_run(tmp_path, kind), overrides=[override])


def test_coco_weights_out_of_reach_point_to_a_local_copy_which_works(published, monkeypatch):
    config, weights = published
    config.model.coco_weights = "someone/model"

    def offline(repository):
        raise UnreachableError("The Hub did not answer.")

    monkeypatch.setattr("memdet.models.pretrained.sources._from_hub", offline)
    with pytest.raises(InputError, match=r"^The Hub did not answer. Use --weights PATH for a copy on this machine.$"):
        memdet.Detector.load("yolos_tiny")
    assert memdet.Detector.load("yolos_tiny", weights=str(weights)).classes[1] == "person"


def test_a_preset_with_no_coco_weights_points_to_its_run():
    with pytest.raises(InputError, match=r"no published COCO weights.*output.demo"):
        memdet.Detector.load("demo")
