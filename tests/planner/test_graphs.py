import pytest
import tiny

import memdet


def plan(overrides=None, **flags):
    # Large enough that a pass outweighs the allocator's segments and cuBLAS's workspaces.
    overrides = {"train.image_size": 1024, "model.width": 128, "train.device": "auto", **(overrides or {})}
    return memdet.plan(**tiny.selection("yolos", None, "unused", overrides, gpu="RTX 4090", batch_size=4, **flags))


@pytest.fixture(scope="module")
def plain():
    return plan({"train.cuda_graphs": False})


def test_graphs_take_memory_that_is_left_over_and_the_plan_counts_it(plain):
    found = plan()
    assert (found.cuda_graphs, plain.cuda_graphs) == (True, False)
    assert found.peak_reserved_bytes - plain.peak_reserved_bytes == found.breakdown["CUDA graphs"]
    activations = sum(size for label, size in plain.breakdown.items() if label.startswith("activations/vit"))
    assert found.breakdown["CUDA graphs"] > activations > 0
    assert sum(found.breakdown.values()) == found.budget_bytes


def test_auto_changes_no_setting_to_make_room_and_true_does(plain):
    half_a_batch_with_graphs = plan({"train.cuda_graphs": True}, micro_batch=2)
    limit = {"train.memory_limit": half_a_batch_with_graphs.peak_reserved_bytes}
    automatic, wanted = plan(limit), plan(limit | {"train.cuda_graphs": True})
    assert automatic.memory == plain.memory and "more than is left over" in automatic.without_graphs_because
    assert wanted.fits and wanted.cuda_graphs and wanted.micro_batch_size == 2 < plain.micro_batch_size


def test_recomputation_rules_graphs_out():
    found = plan({"train.cuda_graphs": True, "train.checkpointing": 1}, micro_batch=1)
    assert not found.cuda_graphs and "recomputed" in found.without_graphs_because


def test_a_cpu_that_is_asked_for_graphs_trains_without_and_says_so(tmp_path, no_report):
    overrides = {"train.cuda_graphs": True, "train.max_iter": 1}
    run = memdet.train(**tiny.selection("yolos", tiny.scenes(tmp_path / "data"), tmp_path / "run", overrides))
    assert "without graphs: they need a card" in (run.folder / "log.txt").read_text(encoding="utf-8")
