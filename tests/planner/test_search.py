from functools import cache
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from memdet.execution import MemorySettings
from memdet.memory.footprint import Footprint
from memdet.planner.search import SearchSpace, choose

STATE_BYTES = {("fp32", False): 1600, ("8bit", False): 1000, ("host", False): 800, ("host", True): 400}


def tracer_of(part_sizes, mixing_bytes=0):
    """A model whose recomputed parts keep a tenth, which the per-part costs do not tell."""

    @cache
    def trace(memory, mixed):
        images, recomputed = memory.micro_batch_size, memory.recomputed
        parts = {str(i): images * (size // 10 if i < recomputed else size) for i, size in enumerate(part_sizes)}
        activations = sum(parts.values()) + 50 * images
        peak = STATE_BYTES[memory.optimizer_state, memory.offload_gradients] + activations + mixed * mixing_bytes
        return Footprint(peak, peak, {"activations/all": activations}, peak, peak, 0, parts, 0)

    return trace


@settings(derandomize=True, deadline=None, database=None)
@given(
    mixing=st.sampled_from([0, 40, 700]),
    part_sizes=st.lists(st.integers(1, 300), max_size=12),
    budget=st.integers(400, 9000),
    images=st.integers(2, 16),
    micro_batch=st.sampled_from([None, 2]),
    recomputed=st.sampled_from([None, 0]),
    state=st.sampled_from([None, "fp32", "host", "8bit"]),
    ram_holds=st.integers(0, 2),
)
def test_the_search_agrees_with_trying_everything_in_order(
    mixing, part_sizes, budget, images, micro_batch, recomputed, state, ram_holds
):
    trace = tracer_of(part_sizes, mixing)
    on_host = [("host", False), ("host", True)]
    automatic = [("fp32", False), *on_host[:ram_holds]]
    in_order = product(
        {None: automatic, "host": on_host}.get(state, [(state, False)]),
        range(len(part_sizes) + 1) if recomputed is None else [recomputed],
        [micro_batch] if micro_batch else range(images, 0, -1),
    )
    candidates = (MemorySettings(size, count, *state) for state, count, size in in_order)
    expected = next((memory for memory in candidates if trace(memory, True).peak_reserved_bytes <= budget), None)
    parts = [str(index) for index in range(len(part_sizes))]
    assert (
        choose(
            trace,
            SearchSpace(parts, images, micro_batch, recomputed, state, None, frozenset(on_host[ram_holds:])),
            budget,
        )
        == expected
    )


def test_per_part_costs_keep_the_search_short():
    trace = tracer_of([300] * 35)
    assert choose(trace, SearchSpace([str(index) for index in range(35)], 64), 6000).recomputed == 23
    assert trace.cache_info().misses <= 6
