import pytest

from memdet.jobs.duration import Pace, Scoring, steps_within, total_seconds

PACE = Pace(step_seconds=0.5, window_seconds=0.1)


@pytest.mark.parametrize(
    ("steps", "eval_period", "validations"),
    [(50, None, 1), (250, None, 3), (8000, None, 8), (1000, 300, 4), (900, 300, 3), (1000, 0, 1)],
)
def test_the_total_counts_every_validation_and_one_test(steps, eval_period, validations):
    scoring = Scoring(validation_windows=100, test_windows=30, eval_period=eval_period)
    assert total_seconds(steps, PACE, scoring) == pytest.approx(steps / 2 + validations * 10 + 3)


@pytest.mark.parametrize(("seconds", "steps"), [(3600, 7040), (60, 100), (1, 1)])
def test_a_time_gives_the_most_steps_that_fit_into_it_and_at_least_one(seconds, steps):
    assert steps_within(seconds, PACE, Scoring(validation_windows=100)) == steps
