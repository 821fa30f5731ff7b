import shlex

import fake_cards
import pytest
import tiny

import memdet
from memdet.errors import ConfigError, DataError
from memdet.units import GIB


def plan(overrides=None, data=None, kind="yolos", **flags):
    overrides = {"train.image_size": 256, **(overrides or {})}
    return memdet.plan(**tiny.selection(kind, data, "unused", overrides, **flags))


def limit(size_bytes):
    return {"train.memory_limit": size_bytes}


def test_a_shrinking_budget_costs_the_micro_batch_then_recomputation_then_the_state():
    roomy = plan(limit(GIB), batch_size=4)
    single = plan(limit(GIB), batch_size=4, micro_batch=1)
    recomputing = plan(limit(single.peak_reserved_bytes - 1), batch_size=4)
    leanest = plan({**limit(GIB), "train.checkpointing": "full"}, batch_size=4, micro_batch=1)
    on_host = plan(limit(leanest.peak_reserved_bytes - 1), batch_size=4)

    assert (roomy.micro_batch_size, roomy.checkpointing, roomy.relative_cost) == (4, "none", 1)
    assert (recomputing.recomputed_parts, recomputing.optimizer_state) == (1, "fp32")
    assert 1 < recomputing.relative_cost < leanest.relative_cost < 4 / 3  # one more forward pass, of three at most
    assert (on_host.optimizer_state, on_host.offload_gradients) == ("host", False)
    for found in (roomy, single, recomputing, leanest, on_host):
        assert found.fits and (found.total_batch_size, found.image_size) == (4, 256)
        assert sum(found.breakdown.values()) == found.budget_bytes


def test_what_the_user_set_is_kept_even_if_it_does_not_fit():
    budget_bytes = plan(limit(GIB), micro_batch=1).peak_reserved_bytes
    found = plan(limit(budget_bytes), micro_batch=8)
    assert (found.fits, found.micro_batch_size) == (False, 8)
    assert found.options[0].startswith("train.micro_batch_size=auto")


def test_every_option_of_a_plan_that_does_not_fit_does():
    lean = {"train.checkpointing": "full", "train.offload_gradients": True}
    budget_bytes = plan({**limit(GIB), **lean}, micro_batch=1).peak_reserved_bytes - 1
    found = plan(limit(budget_bytes))
    changes = dict(shlex.split(option)[0].split("=") for option in found.options)

    assert not found.fits and found.breakdown["headroom"] == -1
    assert list(changes) == ["train.image_size", "train.freeze_blocks", "train.memory_limit"]
    for key, value in changes.items():
        assert plan({**limit(budget_bytes), key: int(value) if value.isdigit() else value}, batch_size=1).fits


def test_the_datas_densest_image_counts_and_enlarged_images_are_pointed_out(tmp_path):
    data = tiny.scenes(tmp_path)
    settings = {"kind": "vitdet", "overrides": {"train.image_size": 512}, "gpu": 12, "micro_batch": 1, "data": data}
    found, crowded = plan(**settings), plan(**settings, objects=80)
    assert found.peak_allocated_bytes < crowded.peak_allocated_bytes
    assert any("is enlarged" in note and "MiB" in note for note in found.notes)


def test_without_a_card_the_plan_is_for_12_gb_and_says_so(monkeypatch):
    fake_cards.remove(monkeypatch)
    found = plan({"train.device": "auto"}, batch_size=1)
    assert (found.budget_bytes, found.precision) == (10 * GIB, "bf16") and "--gpu" in found.notes[-1]


@pytest.mark.parametrize(("gpu", "precision"), [("T4", "fp16"), ("GTX 1660 Ti", "fp32")])
def test_an_old_card_is_planned_in_the_precision_that_works_on_it(gpu, precision):
    assert plan(gpu=gpu, batch_size=1).precision == precision


def test_a_card_alone_is_planned_with_the_model_that_training_would_pick_for_data():
    overrides = {f"model.{name}": value for name, value in tiny.VITDET.items()}
    found = memdet.plan(gpu=8, batch_size=1, overrides=overrides)
    assert found.name.endswith("vitdet_b") and found.image_size == 1024  # since only the ViTDets have these keys
    assert "No --preset was given" in found.notes[0]


def test_bad_requests_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="--objects"):
        plan(objects=-1)
    with pytest.raises(DataError):
        plan(data=tmp_path / "absent")
