from dataclasses import replace

import pytest
import tiny
import yaml

import memdet
from memdet.config.selection import Selection
from memdet.data.prepare import prepare_data
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve


def squares(name, sides):
    """Five images of 1280×640 pixels, each with a square of every side."""
    objects = [{"bbox": [0, 0, side, side], "bbox_mode": 0, "category_id": 0} for side in sides]
    records = [{"file_name": f"{n}.jpg", "width": 1280, "height": 640, "annotations": objects} for n in range(5)]
    memdet.register_dataset(name, lambda: records)
    return prepare_data(name, verify_images=False)


@pytest.mark.parametrize(
    ("sides", "overrides", "expected"),
    [
        ((40, 100), [], 20),  # the images are halved
        ((60, 100), ["train.image_size=320", "train.tile_size=None"], 15),
        ((4, 100), ["train.tile_size=None"], 12),
        ((4, 4, 100), ["train.tile_size=None"], 8),  # most are tiny
        ((4, 640), ["train.tile_size=None"], 20),  # so that the fifth level's anchors reach 320
        ((28, 100), ["train.tile_size=640"], 28),  # tiles are not shrunk
        ((300, 600), [], 32),
        ((40, 100), ["model.anchor_size=13"], 13),
    ],
)
def test_anchors_start_at_the_smallest_objects(sides, overrides, expected, request):
    job = PresetJob(resolve(Selection("vitdet_s", overrides=overrides), data=squares(request.node.name, sides)))
    assert job.config.model.anchor_size == expected


def test_pretrained_heads_keep_their_anchors_unless_asked(request, notes):
    data = squares(request.node.name, (40, 100))
    jobs = [
        PresetJob(resolve(Selection("vitdet_b", overrides=asked), data=data))
        for asked in ([], ["model.anchor_size=auto"])
    ]
    assert [job.config.model.anchor_size for job in jobs] == [32, 40 * 1024 // 1280]
    assert "".join(notes).count("model.anchor_size") == 1


def test_vitdet_s_mirrors_only_where_no_class_can_be_taken_for_another(request, tmp_path):
    one, three = squares(request.node.name, (40,)), prepare_data(tiny.scenes(tmp_path))
    cases = (one, []), (three, []), (three, ["dataloader.train.augmentation.horizontal_flip=True"])
    jobs = [PresetJob(resolve(Selection("vitdet_s", overrides=asked), data=data)) for data, asked in cases]
    assert [job.augmentation.horizontal_flip for job in jobs] == [True, False, True]


def test_crowded_data_raises_the_caps_on_detections_and_proposals_together(tmp_path):
    crowded = replace(prepare_data(tiny.scenes(tmp_path)), most_objects=800)
    model = PresetJob(resolve(Selection("vitdet_s"), data=crowded)).config.model
    assert (model.max_detections, min(model.post_nms_topk), min(model.pre_nms_topk)) == (1000, 2000, 2000)


def test_the_epoch_and_the_cap_on_detections_follow_the_tiles(request):
    boxes = [[x, y, x + 8, y + 8] for x in range(0, 6400, 200) for y in range(0, 3200, 200)]
    objects = [{"bbox": box, "bbox_mode": 0, "category_id": 0} for box in boxes]
    records = [{"file_name": f"{n}.jpg", "width": 6400, "height": 3200, "annotations": objects} for n in range(5)]
    memdet.register_dataset(request.node.name, lambda: records)
    job = PresetJob(resolve(Selection("vitdet_s"), data=prepare_data(request.node.name, verify_images=False)))
    assert (job.settings.tile_size, job.objects, job.config.model.max_detections) == (640, 16, 100)
    assert job.steps_per_epoch == 4 * 10 * 5 / 2 == job.settings.max_iter / 24
    assert len(job.worst_samples(1)[0].ignored) == 16


def test_the_published_recipes_keep_whole_images():
    assert resolve(Selection("vitdet_b", recipe="coco")).config.train.tile_size is None


def test_a_preset_freezes_no_random_blocks_unless_asked():
    choices = [{}, {"weights": "none"}, {"weights": "none", "overrides": ["train.freeze_blocks=2"]}]
    frozen = [resolve(Selection("vitdet_s", **choice)).config.train.freeze_blocks for choice in choices]
    assert frozen == [6, 0, 2]


@pytest.mark.usefixtures("no_report")
def test_a_run_keeps_its_anchors_and_thawed_blocks_when_resumed_or_started_from(tmp_path):
    data = tiny.scenes(tmp_path / "data")

    def train(name, size, steps=1, **flags):
        overrides = {"model.anchor_size": "auto", "train.image_size": size, "train.max_iter": steps}
        selection = tiny.selection("vitdet", data, tmp_path / name, overrides | {"model.global_blocks": []}, **flags)
        del selection["overrides"]["model.depth"]
        memdet.train(**selection)
        stored = yaml.safe_load((tmp_path / name / "config.yaml").read_text(encoding="utf-8"))
        return stored["arguments"]["anchor_size"], stored["train"]["freeze_blocks"]

    anchors, _ = train("first", 64)
    assert train("larger", 128)[0] > anchors
    assert train("first", 128, steps=2, weights=None, resume=True) == (anchors, 0)
    assert train("second", 128, weights=tmp_path / "first") == (anchors, 6)
