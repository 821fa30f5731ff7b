import pytest

from memdet.units import format_duration, format_passes, format_settings


@pytest.mark.parametrize(
    ("step", "text"),
    [
        ((8, 3), "8 images in passes of 3, 3 and 2"),
        ((8, 5), "8 images in passes of 5 and 3"),
        ((8, 1), "8 images in 8 passes of 1"),
        ((8, 8), "8 images in one pass"),
        ((1, 4), "1 image in one pass"),
        ((64, 3), "64 images in 21 passes of 3 and one of 1"),
        ((16, 3, 2), "16 images: 8 on each of 2 GPUs, in passes of 3, 3 and 2"),
        ((8, 4, 3), "8 images: up to 3 on each of 3 GPUs, in one pass"),
    ],
)
def test_a_step_is_described_by_passes_that_add_up_to_it(step, text):
    assert format_passes(*step) == text


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ((3, "none"), "3 images at a time"),
        ((1, 21, "host"), "one image at a time, with 21 blocks recomputed and the optimizer's state in RAM"),
        ((1, 0, "host", True), "one image at a time, with the optimizer's state and the gradients in RAM"),
        ((2, "full", "8bit"), "2 images at a time, with everything recomputed and the optimizer's state in 8 bits"),
    ],
)
def test_settings_are_put_into_words(settings, text):
    assert format_settings(*settings) == text


def test_a_time_gets_the_unit_in_which_it_has_few_digits():
    shown = [format_duration(seconds) for seconds in (0.0042, 0.038, 0.9999, 75, 720, 12_600, 360_000)]
    assert shown == ["4.2 ms", "38 ms", "1.0 s", "75 s", "12 min", "3.5 h", "100 h"]
