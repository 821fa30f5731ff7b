import importlib
import os
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from turned_boxes import annotation, rectangle

from memdet import Instances
from memdet.engine.job import Validation
from memdet.evaluation import scoring
from memdet.evaluation.analysis import find_mistakes, summarise
from memdet.evaluation.scoring import score, truth_for
from memdet.report import pictures

CLASSES = ["plane", "ship", "harbor"]
# What dota_evaluation_task1.py of DOTA_devkit gives for `scenes()`. The test that runs it checks this figure.
DEVKIT_AP = 61.467625


def record_of(annotations):
    return {"file_name": "a.png", "height": 600, "width": 600, "annotations": annotations}


def detections(corners, classes, scores):
    corners = np.array(corners, float).reshape(-1, 4, 2)
    found = Instances(np.hstack([corners.min(1), corners.max(1)]), np.array(classes), np.array(scores), corners=corners)
    return found[np.argsort(-found.scores)]


def scenes(upright=False):
    """Crowded images with difficult objects, quadrilaterals, duplicates, wrong classes and loose boxes."""
    rng = np.random.default_rng(0)
    turning = 0 if upright else 1
    records, predictions = [], []
    for _ in range(6):
        boxes = rng.uniform((200, 200, 20, 10, 0), (330, 330, 70, 30, 180 * turning), (30, 5))
        boxes[15:] = boxes[:15] + rng.normal(0, (3, 3, 2, 1, 4 * turning), (15, 5))  # neighbours that overlap
        classes = np.tile(rng.integers(3, size=15), 2)
        labelled = [rectangle(*box) + rng.normal(0, 0.7 * turning, (4, 2)) for box in boxes]
        rows = zip(labelled, classes.tolist(), (rng.random(30) < 0.15).tolist(), strict=True)
        records.append(record_of([annotation(corners, class_id, iscrowd=hard) for corners, class_id, hard in rows]))

        copied = rng.integers(30, size=70)
        found = boxes[copied] + rng.normal(0, (2, 2, 2, 1, 5 * turning), (70, 5))
        found_classes = np.where(rng.random(70) < 0.1, 0, classes[copied])
        predictions.append(detections([rectangle(*box) for box in found], found_classes, rng.random(70)))
    return records, predictions


def scores_of(records, predictions):
    return score(records, CLASSES, predictions, masks=False).scores


def test_the_dota_figure_is_that_of_dotas_own_script():
    scores = scores_of(*scenes())
    assert scores["obb/DOTA-AP50"] == pytest.approx(DEVKIT_AP, abs=1e-4)
    assert abs(scores["obb/AP50"] - DEVKIT_AP) > 1  # so these scenes tell the two rules apart


@pytest.mark.skipif("MEMDET_DOTA_DEVKIT" not in os.environ, reason="needs DOTA_devkit, with polyiou built")
def test_dotas_own_script_gives_the_stored_figure(tmp_path, monkeypatch):
    def numbers(corners):
        return " ".join(map(str, np.ravel(corners).tolist()))

    found_lines = {name: [] for name in CLASSES}
    records, predictions = scenes()
    for image, (record, found) in enumerate(zip(records, predictions, strict=True)):
        labels = [
            f"{numbers(a['corners'])} {CLASSES[a['category_id']]} {a['iscrowd']:d}" for a in record["annotations"]
        ]
        (tmp_path / f"{image}.txt").write_text("\n".join(labels), encoding="utf-8")
        for corners, class_id, value in zip(found.corners, found.classes, found.scores, strict=True):
            found_lines[CLASSES[class_id]].append(f"{image} {value} {numbers(corners)}")
    for name, lines in (found_lines | {"images": map(str, range(len(records)))}).items():
        (tmp_path / f"{name}.txt").write_text("\n".join(lines), encoding="utf-8")

    monkeypatch.syspath_prepend(os.environ["MEMDET_DOTA_DEVKIT"])
    devkit, pattern = importlib.import_module("dota_evaluation_task1"), str(tmp_path / "{:s}.txt")
    results = [devkit.voc_eval(pattern, pattern, pattern.format("images"), name, 0.5, True) for name in CLASSES]
    assert 100 * np.mean([ap for *_, ap in results]) == pytest.approx(DEVKIT_AP, abs=1e-4)


def test_boxes_that_all_have_one_angle_score_as_cocos_scorer_scores_them_upright():
    records, predictions = scenes(upright=True)
    expected = scores_of(records, [replace(found, corners=None) for found in predictions])
    assert not any(key.startswith("obb/") for key in expected)

    def turn(corners):
        return (np.array(corners) - 300) @ np.array([[0.8, 0.6], [-0.6, 0.8]]) + 300

    for record in records:
        record["annotations"] = [entry | {"corners": turn(entry["corners"])} for entry in record["annotations"]]
    scores = scores_of(records, [detections(turn(each.corners), each.classes, each.scores) for each in predictions])
    for name in ("AP", "AP50", "AP75", "AP-plane", "AP-ship"):
        assert 10 < scores[f"obb/{name}"] == pytest.approx(expected[f"bbox/{name}"])


def test_a_box_at_the_wrong_angle_is_a_mistake_though_its_hull_is_right():
    records = [record_of([annotation(rectangle(100, 100, 80, 10, 45)), annotation(rectangle(300, 300, 80, 10, 10))])]
    found = detections([rectangle(300, 300, 80, 10, 190), rectangle(100, 100, 80, 10, -45)], [0, 0], [0.9, 0.6])
    evaluation = score(records, CLASSES, [found], masks=False)

    assert evaluation.scores["bbox/AP"] == 100
    assert evaluation.scores["obb/AP"] == Validation(evaluation.scores).merit == pytest.approx(100 * 51 / 101)
    assert evaluation.scores["obb/AP-ship"] is None
    point = summarise(0, evaluation, records, [found]).operating_point
    assert 0.6 < point["threshold"] < 0.9 and (point["precision"], point["recall"]) == (1, 0.5)


def test_images_without_objects_or_detections_are_scored():
    nothing = detections([], np.zeros(0, int), [])
    assert scores_of([record_of([])], [nothing])["obb/AP"] is None
    assert scores_of([record_of([]), record_of([annotation(rectangle(9, 9, 5, 5, 5))])], [nothing] * 2)["obb/AP"] == 0


def test_mistakes_in_a_crowded_image_are_the_same_in_parts(monkeypatch):
    (record, *_), (found, *_) = scenes()
    whole = find_mistakes(truth_for(record, found), found)
    monkeypatch.setattr(scoring, "MOST_PAIRS", 0)
    monkeypatch.setattr(scoring, "PART_SIZE", 8)
    np.testing.assert_equal(vars(find_mistakes(truth_for(record, found), found)), vars(whole))


def test_the_report_frames_a_missed_box_along_its_own_sides(tmp_path):
    Image.new("RGB", (640, 512), "grey").save(tmp_path / "a.png")
    record = {"file_name": str(tmp_path / "a.png"), "height": 512, "width": 640}
    record["annotations"] = [annotation(rectangle(300, 300, 200, 20, 45))]
    sheet = np.asarray(pictures._comparison(CLASSES, record, detections([], np.zeros(0, int), [])))
    is_black = (sheet[pictures.HEADING_HEIGHT :] == pictures.MISTAKE_COLOUR).all(2)
    assert is_black[300, 315:322].any() and not is_black[340:400, 200:260].any()  # the latter is a corner of its hull
