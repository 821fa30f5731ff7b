"""The two clocks, against worked examples and against playing every call one by one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memdet.memory.operations import Call, Operation, Product
from memdet.timing import constants
from memdet.timing.cards import rates_of
from memdet.timing.clocks import Stretch, card_seconds_of
from memdet.timing.estimate import estimate
from memdet.timing.scaling import scaled_step, summarise, variant_name

CARD = rates_of("RTX 3060")
LAUNCH = constants.HOST_SECONDS_PER_OPERATOR
MILLISECOND_BYTES = constants.PCIE_BYTES_PER_SECOND // 1000


def call(milliseconds, kind="transfer", is_static=False, **options):
    """A transfer's time follows from its size alone."""
    return Call(Operation("work", kind, int(milliseconds * MILLISECOND_BYTES), **options), is_static=is_static)


def seconds(*calls, **options):
    return estimate([Stretch(calls, **options)], CARD).seconds


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.tuples(st.sampled_from([0, 0.01, 0.1, 3]), st.booleans()), min_size=1, max_size=40))
def test_a_step_takes_what_playing_each_call_gives(work):
    calls = [call(milliseconds, waits=waits) for milliseconds, waits in work]
    host = card = 0
    ends = []
    for _ in range(50):
        for (_, waits), duration in zip(work, card_seconds_of(calls, CARD), strict=True):
            host += LAUNCH
            card = max(card, host) + duration
            if waits:
                host = card + constants.HOST_SECONDS_PER_WAIT
        ends.append(card)
    found = estimate([Stretch(calls)], CARD)
    assert found.seconds == pytest.approx(ends[-1] - ends[-2], rel=0.01)
    assert found.low < found.seconds < found.high <= 2 * found.low


def test_a_long_kernel_hides_the_launches_that_follow_it_unless_the_host_waits_for_it():
    small = [call(0)] * 500  # 9 ms of launches
    assert seconds(call(20), *small) == pytest.approx(0.020 + 500 * constants.KERNEL_SECONDS, rel=0.01)
    assert seconds(call(20, waits=True), *small) == pytest.approx(0.020 + 500 * LAUNCH, rel=0.01)


def test_graphs_save_the_launches_of_the_static_part_alone():
    calls = [call(0, is_static=True)] * 900 + [call(0)] * 300
    assert seconds(*calls) == pytest.approx(1200 * LAUNCH)
    assert seconds(*calls, uses_graphs=True) == pytest.approx(300 * LAUNCH, rel=0.1)


def test_side_copies_cost_only_what_outlasts_the_work_beside_them():
    assert seconds(call(8, "side download"), call(10)) == pytest.approx(0.010, rel=0.01)
    assert seconds(call(10), call(8, "side download")) == pytest.approx(0.018, rel=0.01)
    assert seconds(call(8, "side upload"), call(8, "side download"), call(1)) == pytest.approx(0.008, rel=0.01)


def test_a_slow_loader_sets_the_pace_and_is_named():
    slow, fast = (estimate([Stretch([call(10)])], CARD, loader) for loader in (0.05, 0.005))
    assert (slow.seconds, slow.limited_by, fast.limited_by) == (0.05, "loading images", "the card")


@pytest.mark.parametrize("gpu", ["RTX 3060", "RTX 2060", "RTX 4060", "RTX 4090", "RTX 5070"])
def test_a_summary_scales_to_about_what_the_whole_trace_gives_on_another_card(gpu):
    product = Operation("mm", "product", 2**27, products=(Product(1, 16384, 3072, 768),), element_bytes=2)
    stretches = [Stretch([Call(product), Call(Operation("add", "pointwise", 2**28))] * 50)]
    timing = {variant_name("step", linux, False): [1000 * each for each in summarise(stretches)] for linux in (0, 1)}
    assert scaled_step(timing, gpu).seconds == pytest.approx(estimate(stretches, rates_of(gpu)).seconds, rel=0.05)
