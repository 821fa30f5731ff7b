from dataclasses import replace

import numpy as np
import pytest
from saved_runs import prediction, record
from turned_boxes import rectangle

from memdet.evaluation.disagreements import NONE, find_disagreements
from memdet.evaluation.scoring import ground_truth
from memdet.structures import Instances
from memdet.structures.affine import hull

A, B, C, D = ((x, 0, x + 20, 20) for x in (0, 40, 80, 120))
AGREED = record((0, A), (1, B)), prediction((0, A, 0.9), (1, B, 0.9))


def audit(*images, agreed=50):
    """Each image is a record and its prediction. Others follow, on which the two agree."""
    records, predictions = zip(*images, *[AGREED] * agreed, strict=True)
    return find_disagreements([ground_truth(each) for each in records], predictions, class_count=3)


def kinds(*images):
    return sorted((each.kind, each.label, each.detection) for each in audit(*images))


def test_each_kind_of_mistake_is_listed_once_with_its_label_and_its_detection():
    labels = record((1, A), (0, (40, 0, 70, 30)), (0, D), (1, (0, 60, 20, 80)))
    found = prediction((0, A, 0.9), (0, B, 0.9), (0, C, 0.9), (1, (0, 60, 20, 80), 0.9), (1, C, 0.8), (1, A, 0.05))
    expected = [("loose", 1, 1), ("missing", NONE, 2), ("spurious", 2, NONE), ("wrong-class", 0, 0)]
    assert kinds((labels, found)) == expected


@pytest.mark.parametrize(
    ("labels", "found"),
    [
        pytest.param(record((0, (0, 0, 99, 99), {"iscrowd": 1})), prediction((0, A, 0.9), (1, B, 0.9)), id="a crowd"),
        pytest.param(record((0, A), (1, A)), prediction((0, A, 0.9), (1, A, 0.9)), id="two objects in one place"),
        pytest.param(record((0, A)), prediction((0, A, 0.9), (0, (1, 1, 9, 9), 0.8)), id="a part of an object"),
        pytest.param(record((0, A)), prediction((0, (0, 0, 30, 30), 0.9), (0, A, 0.85)), id="another box fits"),
        pytest.param(record((0, A)), prediction((0, A, 0.9), (2, B, 0.9)), id="a class that is never labelled"),
        pytest.param(record((0, A)), prediction((0, A, 0.9), (0, B, 0.1)), id="a faint detection"),
        pytest.param(record(), prediction(), id="nothing at all"),
    ],
)
def test_what_is_no_mistake_is_not_listed(labels, found):
    assert kinds((labels, found)) == []


def test_a_class_that_always_scores_low_is_judged_by_its_own_scores():
    usual = record((2, A)), prediction((2, A, 0.2))
    overlooked = record(), prediction((2, A, 0.25))
    assert kinds(*[usual] * 60, overlooked) == [("missing", NONE, 0)]


def test_a_lone_disagreement_ranks_above_a_stronger_one_that_the_model_makes_all_the_time():
    habit = record((0, A)), prediction((0, A, 0.9), (0, B, 0.9))
    lone = record((0, A)), prediction((0, A, 0.9), (1, B, 0.7))
    assert [each.image for each in audit(*[habit] * 20, lone)] == [20, *range(20)]


def test_oriented_boxes_are_compared_as_polygons_and_not_by_their_upright_hulls():
    def turned(degrees, **fields):
        corners = np.array([rectangle(50, 50, 60, 8, degrees)])
        return Instances(hull(corners), np.array([0]), corners=corners, **fields)

    truth, scores = turned(45, crowd=np.array([False])), np.array([0.9])
    crossing = turned(-45, scores=scores)
    found = find_disagreements([truth] * 2, [turned(45, scores=scores), crossing], 1)
    assert sorted((each.image, each.kind) for each in found) == [(1, "missing"), (1, "spurious")]
    assert not find_disagreements([replace(truth, corners=None)], [replace(crossing, corners=None)], 1)
