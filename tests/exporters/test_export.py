import inspect
import json
import runpy
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import detectron2_source
import numpy as np
import pytest
import torch
from onnx_clients import assert_same_as_predict, documented_detect
from PIL import Image
from saved_runs import CLASSES, photo, saved_run
from tensorrt_table import beyond_tensorrt

from memdet import export
from memdet.errors import InputError, MemdetError
from memdet.exporters.comparison import require_agreement
from memdet.exporters.staging import staging
from memdet.inference.detector import Detector
from memdet.manifest import Manifest
from memdet.models import build_model
from memdet.models.set_prediction.export import SetExporter
from memdet.structures import BoxMasks, Instances

RELEASED = Path(__file__).parents[1] / "released" / "exports"


def exported(folder, kind, format, output, **changes):
    detector = Detector.load(saved_run(folder / "run", kind, **changes), device="cpu")
    return detector, export(detector, format, folder / output, photo(folder / "check.png"))


def released_detect(path, image):
    """The client that release 0.1.0 documented."""
    found = runpy.run_path(RELEASED / "onnx_client.py")["detect"](path, image)
    return [{"label": label, "score": score, "box": box} for label, score, box in found]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("vitdet", {"depth": 2, "box_convs": 1, "score_threshold": 0}),
        ("yolos", {}),
        pytest.param("rfdetr", {}, marks=pytest.mark.slow),
        pytest.param("seg", {}, marks=pytest.mark.slow),
        pytest.param("detr", {"dilation": True}, marks=pytest.mark.slow),
        pytest.param("small", {"depth": 2, "square_pad": False, "score_threshold": 0}, marks=pytest.mark.slow),
        pytest.param(
            "cascade",
            dict(depth=2, square_pad=False, masks=False, image_size=100, pre_nms_topk=[99, 500], score_threshold=0),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_onnx_gives_the_detections_of_predict_for_any_shape_of_photo(tmp_path, kind, changes):
    pytest.importorskip("onnxruntime")
    detector = Detector.load(saved_run(tmp_path / "run", kind, **changes), device="cpu")
    detector.threshold, path = 0, tmp_path / "model.onnx"
    export(detector, "onnx", path, photo(tmp_path / "check.png", 300, 400))

    for shape in ((300, 400), (250, 250), (400, 300), (200, 110), (40, 600)):
        assert_same_as_predict(documented_detect(), path, detector, *shape)
        if kind not in ("yolos", "detr") or shape == (300, 400):  # that client stretches every photo for these
            assert_same_as_predict(released_detect, path, detector, *shape)
    assert b"site-packages" not in path.read_bytes()
    assert not beyond_tensorrt(path)
    if find_spec("openvino"):  # which the test extra has on Linux
        for shape in ((300, 400), (200, 110)):
            assert_same_as_predict(documented_detect("openvino"), path, detector, *shape, score_tolerance=2e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "shape"),
    [
        ("yolos", {}, [64, 80]),
        pytest.param("rfdetr", {"keep_aspect": True, "taps": [1, 2]}, [64, 96], marks=pytest.mark.slow),
        pytest.param(
            "small", dict(square_pad=False, score_threshold=0, image_size=128), [96, 128], marks=pytest.mark.slow
        ),
    ],
)
def test_a_fixed_shape_is_that_of_the_image_and_replaces_an_earlier_export(tmp_path, kind, changes, shape, notes):
    onnx = pytest.importorskip("onnx")
    detector = Detector.load(saved_run(tmp_path / "run", kind, depth=2, **changes), device="cpu")
    detector.threshold, path = 0, tmp_path / "model.onnx"
    Manifest(tmp_path, "export").write_text(path, "an earlier export")

    export(detector, "onnx", path, photo(tmp_path / "check.png", 300, 400), fixed_shape=True)

    assert [side.dim_value for side in onnx.load(path).graph.input[0].type.tensor_type.shape.dim] == [1, 3, *shape]
    assert not beyond_tensorrt(path)
    assert_same_as_predict(documented_detect(), path, detector, 300, 400)
    assert_same_as_predict(released_detect, path, detector, 300, 400)

    file = Detector.load(path, device="cpu")
    file(photo(None, 300, 400))
    assert not any("shrunk" in note for note in notes)
    for other in ((400, 300), (250, 250), (100, 600)):
        if kind == "small":  # which training pads too
            assert_same_as_predict(documented_detect(), path, file, *other)
            continue
        with pytest.raises(InputError, match=f"{other[1]}x{other[0]}.*fixed shape"):
            file(photo(None, *other))
        with pytest.raises(ValueError, match="proportions"):
            list(documented_detect()(path, photo(None, *other)))
    assert sum("shrunk" in note for note in notes) == (kind == "small")


@pytest.mark.parametrize("kind", ["yolos", "rfdetr", "detr"])
def test_transformers_pipeline_loads_the_model_and_gives_its_detections(tmp_path, kind):
    from transformers import pipeline

    detector, _ = exported(tmp_path, kind, "transformers", "hub")
    image = photo(None, *detector.model.largest_input(), seed=1)  # a size that neither resizes
    expected = detector(image, threshold=0).detections

    found = pipeline("object-detection", model=str(tmp_path / "hub"), device="cpu")(image, threshold=0)

    found.sort(key=lambda item: -item["score"])
    assert [item["label"] for item in found] == [item.label for item in expected]
    assert [item["score"] for item in found] == pytest.approx([item.score for item in expected], abs=1e-5)


@pytest.mark.parametrize("kind", ["yolos", "rfdetr", "detr"])
def test_transformers_shrinks_a_photo_as_training_did(tmp_path, kind):
    from transformers import AutoImageProcessor

    detector, result = exported(tmp_path, kind, "transformers", "hub")
    height, width = detector.model.largest_input()
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5 * height, 5 * width, 3), np.uint8))
    ours = torch.tensor(np.array(noise.resize((width, height), Image.Resampling.BILINEAR))).permute(2, 0, 1)

    theirs = AutoImageProcessor.from_pretrained(tmp_path / "hub")(noise, return_tensors="pt")["pixel_values"]

    torch.testing.assert_close(theirs, detector.model.pixels([ours]), rtol=0, atol=2 / 57)  # two levels of 255
    assert result.notes[1].startswith("From the photo")


def test_the_check_notices_a_processor_without_antialiasing(tmp_path, monkeypatch):
    from transformers import RfDetrImageProcessor

    if "antialias=False" not in inspect.getsource(inspect.getmodule(RfDetrImageProcessor)):
        pytest.skip("this release's processor still antialiases")
    monkeypatch.setattr("memdet.models.rfdetr.export.RfDetrExporter.processor", "RfDetrImageProcessor")
    with pytest.raises(MemdetError, match="resizes otherwise than training did"):
        exported(tmp_path, "rfdetr", "transformers", "hub")


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("rfdetr", {"keep_aspect": True}, "only on squares"),
        ("rfdetr", {"queries": 37}, "a patch for each of the 37 queries"),
        ("detr", {"dilation": True}, "no dilation"),
    ],
)
def test_what_transformers_cannot_run_is_not_exported_for_it(tmp_path, kind, changes, cause):
    with pytest.raises(InputError, match=f"{cause}.*--format onnx"):
        exported(tmp_path, kind, "transformers", "hub", **changes)


def test_an_export_that_fails_its_check_leaves_the_earlier_one(tmp_path, monkeypatch):
    detector, _ = exported(tmp_path, "yolos", "transformers", "hub")
    before = {path: path.read_bytes() for path in (tmp_path / "hub").iterdir()}
    write_config = SetExporter.write_library_config

    def with_a_wrong_mean(exporter, folder, classes):
        write_config(exporter, folder, classes)
        path = folder / "preprocessor_config.json"
        settings = json.loads(path.read_text(encoding="utf-8")) | {"image_mean": [0, 0, 0]}
        path.write_text(json.dumps(settings), encoding="utf-8")

    monkeypatch.setattr(SetExporter, "write_library_config", with_a_wrong_mean)

    with pytest.raises(MemdetError, match="failed its check"):
        export(detector, "transformers", tmp_path / "hub")

    assert {path: path.read_bytes() for path in (tmp_path / "hub").iterdir()} == before


def test_without_its_main_branch_a_detectron2_export_says_what_was_not_checked(tmp_path):
    detector, result = exported(tmp_path, "cascade", "detectron2", "d2")
    assert result.notes[0].startswith("Only keys and shapes were checked")
    stored = torch.load(tmp_path / "d2" / "model.pth", weights_only=True)["model"]
    torch.testing.assert_close(stored, detector.model.state_dict())
    compile((tmp_path / "d2" / "config.py").read_text(encoding="ascii"), "config.py", "exec")


def export_for_detectron2(folder, cases, classes):
    from detectron2.config import LazyConfig, instantiate
    from detectron2.data import DatasetCatalog, MetadataCatalog

    notes = []
    for number, (kind, changes) in enumerate(cases):
        _, result = exported(Path(folder), kind, "detectron2", f"d2-{number}", classes=classes, **changes)
        notes += result.notes

    # The last one, moved, through its own test loader.
    config = LazyConfig.load(str(result.files[0].parent.rename(Path(folder, "moved")) / "config.py"))
    DatasetCatalog.register("mine", lambda: [{"file_name": f"{folder}/check.png", "image_id": 1, "annotations": []}])
    MetadataCatalog.get("mine").thing_classes = list(config.metadata.thing_classes)
    config.dataloader.test.dataset.names = "mine"
    ((item,),) = instantiate(config.dataloader.test)
    assert Path(config.train.init_checkpoint).is_file()
    return notes, list(config.metadata.thing_classes), list(item["image"].shape)


@pytest.fixture
def with_backbone(monkeypatch):
    import detectron2_backbone

    detectron2_backbone.install(monkeypatch)


@pytest.mark.parametrize(
    "branch",
    [pytest.param("main", marks=pytest.mark.detectron2_main), pytest.param("0.6", marks=pytest.mark.detectron2)],
)
def test_detectron2_runs_the_export_and_finds_the_same(tmp_path, request, branch):
    light = dict(square_pad=False, masks=False, rpn_convs=1, box_convs=0, anchor_size=12.5, taps=2, image_size=100)
    cases = [
        ("cascade", {}),
        ("vitdet", light),
        ("vitdet", {"image_size": 100, "mask_convs": 0}),
        ("small", {"square_pad": False}),
        ("vitdet", {"stem_channels": 5}),
        ("cascade", {"class_pool": 3}),
    ]
    classes = ["it's 狗 ${oc.env:HOME}", "\\${oc.env:HOME}\n\\", "???"]

    if branch == "main":
        notes, names, shape = detectron2_source.in_subprocess(export_for_detectron2, str(tmp_path), cases, classes)
    else:
        request.getfixturevalue("with_backbone")
        notes, names, shape = export_for_detectron2(tmp_path, cases, classes)

    assert [note.split(" gives ")[0] for note in notes] == ["detectron2"] * len(cases)
    assert (names, shape) == (classes, [3, 72, 96])


@pytest.mark.detectron2
@pytest.mark.parametrize("kind", ["vitdet", "cascade"])
def test_the_exported_config_gives_what_detectron2s_main_branch_was_seen_to(tmp_path, with_backbone, kind):
    from detectron2.config import LazyConfig, instantiate

    main = runpy.run_path(Path(__file__).parents[1] / "jobs" / "detectron2" / "test_main_branch.py")
    ours = build_model("vitdet", {**main["OURS"], "cascade": kind == "cascade"})
    export(Detector(ours, CLASSES, device="cpu"), "detectron2", tmp_path)
    model = main["seeded"](instantiate(LazyConfig.load(str(tmp_path / "config.py")).model)).eval()

    with torch.no_grad():
        (found,) = model.inference([{"image": main["image"]()}], do_postprocess=False)

    digest = main["digest"](found.pred_boxes.tensor, found.scores, found.pred_classes, found.pred_masks[:, 0])
    main["assert_same"](digest, json.loads(main["STORED"].read_text(encoding="utf-8"))[kind])


def test_a_family_is_not_exported_for_the_other_library(tmp_path):
    with pytest.raises(InputError, match="Use --format onnx or detectron2"):
        exported(tmp_path, "vitdet", "transformers", "out")
    assert not (tmp_path / "out").exists()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("kind", "format", "output", "name"),
    [
        ("vitdet", "detectron2", "", "config.py"),
        ("vitdet", "detectron2", "", "model.pth"),
        ("vitdet", "detectron2", "main.py", "main.py"),
        ("yolos", "transformers", "", "model.safetensors"),
        ("yolos", "onnx", "", "model.onnx"),
        ("yolos", "onnx", "", "model.onnx.data"),
        ("yolos", "onnx", "main.py", "main.py"),
    ],
)
def test_a_file_of_the_users_is_not_overwritten(tmp_path, kind, format, output, name):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / name).write_bytes(b"mine")
    with pytest.raises(InputError, match=f"{name}.* Choose another --output"):
        exported(tmp_path, kind, format, f"project/{output}")
    assert contents(tmp_path / "project") == {name: b"mine"}


def test_a_model_that_transformers_saved_over_an_export_is_not_overwritten(tmp_path):
    from transformers import AutoModelForObjectDetection

    detector, _ = exported(tmp_path, "yolos", "transformers", "hub")
    AutoModelForObjectDetection.from_pretrained(tmp_path / "hub").save_pretrained(tmp_path / "tuned")
    shutil.copytree(tmp_path / "tuned", tmp_path / "hub", dirs_exist_ok=True)
    before = contents(tmp_path / "hub")
    with pytest.raises(InputError, match="has been changed since"):
        export(detector, "transformers", tmp_path / "hub")
    assert contents(tmp_path / "hub") == before


@pytest.mark.parametrize(("kind", "format"), [("vitdet", "detectron2"), ("yolos", "transformers")])
def test_an_earlier_export_is_replaced_among_the_users_files(tmp_path, kind, format):
    folder = tmp_path / "out"
    exported(tmp_path, kind, format, "out")
    (folder / "README.md").write_bytes(b"mine")

    exported(tmp_path, kind, format, "out", classes=["one", "two", "walrus"])

    assert b"walrus" in next(folder.glob("config.*")).read_bytes()
    assert (folder / "README.md").read_bytes() == b"mine"


def test_an_edited_config_is_replaced_only_with_overwrite(tmp_path):
    detector, _ = exported(tmp_path, "vitdet", "detectron2", "out")
    config = tmp_path / "out" / "config.py"
    written = config.read_bytes()
    config.write_bytes(written.replace(b"./output", b"./mine"))
    with pytest.raises(InputError, match=r"config\.py .* has been changed since.* --overwrite"):
        export(detector, "detectron2", config.parent)
    export(detector, "detectron2", config.parent, overwrite=True)
    assert config.read_bytes() == written


def test_files_are_made_in_a_folder_with_the_usual_permissions(tmp_path):
    """On Windows they inherit the folder's, and keep them when they are moved."""
    (tmp_path / "usual").mkdir()
    with staging(tmp_path / "new" / "out") as staged:
        assert staged.stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert [path.name for path in tmp_path.iterdir()] == ["usual"]


def detections(count=30):
    generator = torch.Generator().manual_seed(0)
    scores = torch.tensor([0.9] + [0.01] * (count - 1))
    boxes, masks = 100 * torch.rand(count, 4, generator=generator), torch.rand(count, 28, 28, generator=generator)
    return Instances(boxes, torch.arange(count) % len(CLASSES), scores, BoxMasks(masks))


def test_the_check_allows_another_order_and_one_faint_detection_less():
    assert "29 of the source model's 30" in require_agreement(detections(), detections()[torch.arange(29).flip(0)], "x")


@pytest.mark.parametrize(
    "damage",
    [
        lambda found: found[1:],
        lambda found: found[:0],
        lambda found: replace(found, boxes=found.boxes + 1),
        lambda found: replace(found, boxes=found.boxes * torch.nan),
        lambda found: replace(found, scores=found.scores * 0.9),
        lambda found: replace(found, classes=found.classes + 1),
        lambda found: replace(found, masks=BoxMasks(found.masks.probabilities.mT)),
        lambda found: replace(found, masks=None),
    ],
)
def test_the_check_refuses_any_real_difference(damage):
    with pytest.raises(MemdetError, match="failed its check"):
        require_agreement(detections(), damage(detections()), "x")
