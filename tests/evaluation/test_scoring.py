import json
from collections import defaultdict

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from saved_runs import perfect_prediction, prediction, record

import memdet
from memdet.evaluation import scoring
from memdet.evaluation.scoring import score

STATISTICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR", "ARs", "ARm", "ARl")
TRIANGLE = {"segmentation": [[10, 10, 50, 10, 10, 50]]}


def coco_example(folder, kind):
    from pycocotools import mask as coco_mask

    truth = json.loads((folder / "instances_val2014_100.json").read_text(encoding="utf-8"))
    results = json.loads((folder / f"instances_val2014_fake{kind}100_results.json").read_text(encoding="utf-8"))
    index_of = {category["id"]: index for index, category in enumerate(truth["categories"])}
    objects, detections = defaultdict(list), defaultdict(list)
    for item in truth["annotations"]:
        fields = {name: item[name] for name in ("area", "iscrowd", "segmentation")}
        objects[item["image_id"]].append((index_of[item["category_id"]], corners(item["bbox"]), fields))
    for item in sorted(results, key=lambda item: -item["score"]):
        detections[item["image_id"]].append(item)

    records, predictions = [], []
    for image in sorted(truth["images"], key=lambda image: image["id"]):
        records.append(record(*objects[image["id"]], height=image["height"], width=image["width"]))
        found = detections[image["id"]]
        masks = tuple(item["segmentation"] for item in found) if kind == "segm" else None
        boxes = [item["bbox"] if masks is None else coco_mask.toBbox(item["segmentation"]) for item in found]
        rows = [
            (index_of[item["category_id"]], corners(box), item["score"]) for item, box in zip(found, boxes, strict=True)
        ]
        predictions.append(prediction(*rows, masks=masks))
    return records, [category["name"] for category in truth["categories"]], predictions


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_matching_a_crowded_image_in_parts_changes_no_score(kind, monkeypatch):
    rng = np.random.default_rng(0)
    boxes = np.tile(rng.uniform(20, 300, (120, 2)), 2) + np.array([0, 0, 30, 30])
    found = boxes[rng.integers(0, 120, 300)] + rng.normal(0, 3, (300, 4))

    def outline(x0, y0, x1, y1):
        return [[x0, y0, x1, y0, x1, y1, x0, (y0 + y1) / 2]]

    objects = [(0, box, {"segmentation": outline(*box), "iscrowd": at < 5}) for at, box in enumerate(boxes.tolist())]
    masks = tuple(scoring._true_mask(outline(*box), (400, 400)) for box in found.tolist())
    rows = [(0, box, 1 - at / 300) for at, box in enumerate(found.tolist())]
    arguments = [record(*objects, height=400, width=400)], ["cat"], [prediction(*rows, masks=masks)]
    whole = score(*arguments, max_detections=250, masks=kind == "segm").scores
    monkeypatch.setattr(scoring, "MOST_PAIRS", 0)
    monkeypatch.setattr(scoring, "PART_SIZE", 16)
    assert score(*arguments, max_detections=250, masks=kind == "segm").scores == whole and whole[f"{kind}/AP"] > 10


def corners(box):
    return box[0], box[1], box[0] + box[2], box[1] + box[3]


@pytest.mark.parametrize(("kind", "ap", "ap50"), [("bbox", 50.4581, 69.6973), ("segm", 31.9545, 56.2288)])
def test_the_published_coco_scores_are_reproduced(real_data, kind, ap, ap50):
    folder = real_data / "coco-scores"
    section = (folder / "val2014_fake_eval_res.txt").read_text(encoding="utf-8").split(f"type={kind}")[1]
    published = [100 * float(line.rsplit("=")[-1]) for line in section.splitlines() if "Average" in line][:12]

    scores = score(*coco_example(folder, kind), masks=kind == "segm").scores

    assert [scores[f"{kind}/{name}"] for name in STATISTICS] == pytest.approx(published, abs=0.05)
    assert (scores[f"{kind}/AP"], scores[f"{kind}/AP50"]) == pytest.approx((ap, ap50), abs=1e-4)


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_all_twelve_statistics_and_each_class_are_pycocotools(real_data, kind):
    folder = real_data / "coco-scores"
    truth = COCO(folder / "instances_val2014_100.json")
    peer = COCOeval(truth, truth.loadRes(str(folder / f"instances_val2014_fake{kind}100_results.json")), kind)
    peer.evaluate(), peer.accumulate(), peer.summarize()
    records, classes, predictions = coco_example(folder, kind)

    scores = score(records, classes, predictions, masks=kind == "segm").scores

    assert [scores[f"{kind}/{name}"] for name in STATISTICS] == pytest.approx(100 * peer.stats, abs=1e-5)
    per_class = [None if ap < 0 else 100 * ap for ap in peer.eval["precision"][..., 0, 2].mean((0, 1))]
    assert [scores[f"{kind}/AP-{name}"] for name in classes] == pytest.approx(per_class, abs=1e-5)


def test_the_scorer_is_given_only_the_pairs_of_image_and_class_that_occur(monkeypatch):
    pairs, real = [], scoring.COCOeval_faster

    def counting(truth, found, kind):
        pairs.append(len(truth.imgs) * len(truth.cats))
        return real(truth, found, kind)

    monkeypatch.setattr(scoring, "COCOeval_faster", counting)
    records = [record((index, (0, 0, 20, 20))) for index in range(50)]
    found = [prediction((index, (0, 0, 20, 20), 0.9), (49 - index, (0, 0, 9, 9), 0.5)) for index in range(50)]

    assert score(records, [str(index) for index in range(1203)], found, masks=False).scores["bbox/AP"] == 100
    assert sum(pairs) == 100


@pytest.mark.parametrize(("name", "masks"), [("nuclei", True), ("bottles", True), ("bccd", False)])
def test_real_labels_score_100_against_themselves(real_data, name, masks):
    dataset = memdet.load_dataset(real_data / name)
    records = [item for split in dataset.splits.values() for item in split]
    has_empty_box = [item for item in records if any(o["bbox"][2] <= o["bbox"][0] for o in item["annotations"])]
    records = [*sorted(records, key=lambda item: -len(item["annotations"]))[:2], *has_empty_box]
    predictions = [perfect_prediction(item | {"annotations": with_area(item["annotations"])}) for item in records]

    scores = score(records, dataset.classes, predictions, masks=masks).scores

    assert scores["bbox/AP"] == 100
    assert scores.get("segm/AP") == (100 if masks else None)


def with_area(objects):
    return [item for item in objects if item["bbox"][2] > item["bbox"][0]]


def test_an_image_with_over_100_objects_can_score_100():
    crowded = record(*((0, (x, y, x + 8, y + 8)) for x in range(0, 130, 10) for y in range(0, 100, 10)))
    scores = score([crowded], ["cell"], [perfect_prediction(crowded)], masks=False).scores
    assert scores["bbox/AP"] == scores["bbox/AR"] == 100
    assert scores["bbox/AR10"] == pytest.approx(100 * 10 / 130)


@pytest.mark.parametrize("unusable", [None, [], [[1, 1, 2, 2]]])
def test_an_object_with_no_mask_is_neither_required_nor_held_against_the_model(unusable):
    labels = record((0, (100, 20, 160, 90), {"segmentation": unusable}), (0, (10, 10, 50, 50), TRIANGLE))
    finds_both = perfect_prediction(record((0, (100, 20, 160, 90)), (0, (10, 10, 50, 50), TRIANGLE)))
    finds_one = perfect_prediction(record((0, (10, 10, 50, 50), TRIANGLE)))

    assert score([labels], ["a"], [finds_both], masks=True).scores["segm/AP"] == 100
    scores = score([labels], ["a"], [finds_one], masks=True).scores
    assert scores["segm/AP"] == 100
    assert scores["bbox/AP"] == pytest.approx(100 * 51 / 101)  # precision 1 at the recalls 0, 0.01 … 0.5


def test_a_false_detection_ranked_first_halves_precision():
    found = prediction((0, (100, 100, 120, 120), 0.9), (0, (0, 0, 20, 20), 0.8))
    evaluation = score([record((0, (0, 0, 20, 20)))], ["a", "b"], [found], masks=False)
    assert evaluation.scores["bbox/AP-a"] == pytest.approx(50)
    assert evaluation.precision_curves == {"a": [0.5] * 101}


def test_no_detections_score_zero_and_what_is_undefined_is_json_null(capsys):
    labels = [record((0, (10, 10, 50, 50), TRIANGLE)), record()]
    scores = score(labels, ["a", "absent"], [prediction(masks=())] * 2, masks=True).scores
    assert scores["bbox/AP"] == scores["segm/AP"] == scores["bbox/AP-a"] == 0
    assert json.loads(json.dumps(scores, allow_nan=False))["bbox/AP-absent"] is None
    assert capsys.readouterr().out == ""


def test_images_with_no_object_have_no_score():
    scores = score([record()], ["a"], [prediction((0, (0, 0, 5, 5), 0.5))], masks=False).scores
    assert set(scores.values()) == {None}
