import json

import pytest
from saved_runs import CLASSES, photo, prediction, record, saved_run

import memdet
from memdet.cli import main
from memdet.cli.run_options import _thresholds
from memdet.errors import InputError
from memdet.evaluation.analysis import summarise
from memdet.evaluation.scoring import score
from memdet.runs.next_steps import next_steps
from memdet.runs.summary import write_summaries

BOXES = [(x, 0, x + 20, 20) for x in range(0, 200, 25)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run whose validation had five objects. By falling score it gave: right, right, false, right, false, right."""
    folder = saved_run(tmp_path_factory.mktemp("my run"), score_threshold=0.0)
    (folder / "model_final.safetensors").rename(folder / "model_best.safetensors")
    records = [record(*((0, box) for box in BOXES[:5]))]
    places_and_scores = [(0, 0.9), (1, 0.8), (6, 0.7), (2, 0.6), (7, 0.4), (3, 0.2)]
    found = [prediction(*((0, BOXES[at], value) for at, value in places_and_scores))]
    write_summaries(folder, {"best": summarise(1, score(records, CLASSES, found, masks=False), records, found)})
    return folder


@pytest.mark.parametrize(
    ("goal", "between"),
    [
        ({"recall": 0.2}, (0.7, 0.8)),  # the second object costs no precision
        ({"recall": 0.6}, (0.4, 0.6)),
        ({"recall": 0.61}, (0, 0.2)),
        ({"precision": 1}, (0.7, 0.8)),
        ({"precision": 0.7}, (0.4, 0.6)),  # although the precision is only 2/3 above that
    ],
)
def test_a_goal_takes_the_middle_of_the_best_thresholds_that_reach_it(run, goal, between):
    assert memdet.Detector.load(run).thresholds(**goal).default == pytest.approx(sum(between) / 2, abs=0.002)


def test_a_goal_that_cannot_be_met_or_known_is_explained(run, tmp_path):
    detector = memdet.Detector.load(run)
    with pytest.raises(InputError, match=r"recall of 0\.95 .* most is 0\.8, .* precision is 0\.6667"):
        detector(photo(), recall=0.95)
    with pytest.raises(InputError, match=r"recall is 95, .* such as 0\.95"):
        detector(photo(), recall=95)
    with pytest.raises(InputError, match="only one of"):
        detector(photo(), 0.5, precision=0.9)
    with pytest.raises(InputError, match="Did you mean 'star'"):
        detector(photo(), {"stars": 0.5})
    with pytest.raises(InputError, match=r"other settings.*memdet eval"):
        memdet.Detector.load(run, overrides=["model.nms_threshold=0.1"])(photo(), recall=0.5)
    with pytest.raises(InputError, match=r"no record.*memdet eval"):
        memdet.Detector.load(saved_run(tmp_path))(photo(), recall=0.5)


def test_each_class_is_cut_at_its_own_threshold(run, tmp_path, capsys):
    image = photo(tmp_path / "a.png")
    everything = memdet.Detector.load(run)(image, 0).detections
    strict_class = everything[0].label
    scores = [each.score for each in everything if each.label == strict_class]
    cut = (scores[1] + scores[2]) / 2
    expected = [each.label for each in everything if each.label != strict_class or each.score > cut]
    assert len(set(expected)) > 1

    assert main(["predict", str(run), str(image), "--json", "--threshold", f"0,{strict_class}={cut}"]) == 0

    assert [each["label"] for each in json.loads(capsys.readouterr().out)[0]["detections"]] == expected


def test_predict_says_what_a_goal_gave_in_validation(run, tmp_path, capsys):
    assert main(["predict", str(run), str(photo(tmp_path / "a.png")), "--recall", "0.6"]) == 0
    assert "threshold 0.501 (precision 75.0 and recall 60.0 in validation)" in capsys.readouterr().err


def test_a_class_name_may_hold_commas_and_spaces():
    assert _thresholds(".4, nuts, bolts=0.3, 7=1") == {None: 0.4, "nuts, bolts": 0.3, "7": 1}


def test_a_finished_run_names_its_threshold_and_commands_that_survive_a_space_in_its_path(run):
    threshold, _, *commands = next_steps(run)
    assert "at least 0.1" in threshold and "precision 66.7 and recall 80.0" in threshold
    assert len(commands) == 3 and all(f"'{run}'" in line or f'"{run}"' in line for line in commands)
    _, _, *commands = next_steps(run, register="mine.py")
    assert len(commands) == 3 and all(" --register mine.py " in line for line in commands)
