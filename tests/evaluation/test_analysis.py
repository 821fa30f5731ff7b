import numpy as np
import pytest
from saved_runs import prediction, record

from memdet.evaluation.analysis import NOTHING, THRESHOLDS, find_mistakes, sweep_thresholds
from memdet.evaluation.scoring import ground_truth, score

A, B, C, D = ((x, 0, x + 20, 20) for x in (0, 40, 80, 120))


def test_each_kind_of_mistake_has_its_cell():
    truth = ground_truth(record((0, A), (0, B), (1, C)))
    found = prediction((1, A, 0.95), (0, A, 0.9), (0, A, 0.8), (1, B, 0.7), (0, D, 0.6))

    mistakes = find_mistakes(truth, found)

    # A is found once under its class, whatever else lies on it; B is taken for class 1; C is missed; D is nothing.
    assert mistakes.confusion == {(0, 0): 1, (NOTHING, 1): 1, (NOTHING, 0): 2, (0, 1): 1, (1, NOTHING): 1}
    assert mistakes.missed.tolist() == [False, True, True]
    assert mistakes.false.tolist() == [True, False, True, True, True]


def test_a_crowd_is_never_missed_and_excuses_detections_of_its_class():
    truth = ground_truth(record((0, (0, 0, 100, 100), {"iscrowd": 1})))
    mistakes = find_mistakes(truth, prediction((0, A, 0.9), (0, B, 0.8), (1, B, 0.7)))
    assert mistakes.confusion == {(NOTHING, 1): 1}
    assert not mistakes.missed.any()


def test_the_best_threshold_lies_midway_between_the_last_right_and_the_next_false_detection():
    truth = ground_truth(record((0, A), (0, B), (0, C)))
    sweep = sweep_thresholds([truth], [prediction((0, A, 0.9), (0, B, 0.6), (0, D, 0.2), (0, D, 0.1))])
    best = sweep.best()
    assert THRESHOLDS[best] == pytest.approx(0.4, abs=0.002)
    assert (sweep.precision[best], sweep.recall[best], sweep.f1[best]) == pytest.approx((1, 2 / 3, 0.8))


def test_a_model_that_finds_nothing_has_no_best_threshold():
    assert sweep_thresholds([ground_truth(record((0, A)))], [prediction((0, D, 0.9))]).best() is None


def test_matches_give_the_ap50_of_the_coco_scorer():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 60, (25, 2))
    boxes = np.hstack([corners, corners + 25])
    labels = record(*((0, box) for box in boxes))
    guesses = boxes[rng.integers(0, 25, 60)] + rng.normal(0, 4, (60, 4))
    found = prediction(*((0, box, 1 - rank / 100) for rank, box in enumerate(guesses)))

    right = np.cumsum(~find_mistakes(ground_truth(labels), found).false)
    precision = right / np.arange(1, 61)
    ap50 = np.mean([precision[right / 25 >= recall].max(initial=0) for recall in np.linspace(0, 1, 101)])

    assert 0.3 < ap50 < 0.95
    assert 100 * ap50 == pytest.approx(score([labels], ["a"], [found], masks=False).scores["bbox/AP50"])
