"""The planner's times, and its choice against trying the alternatives."""

import pytest
import tiny

import memdet
from memdet.planner.tiers import preset_job
from memdet.planner.typical import Typical


def plan(overrides=None, gpu="RTX 4090", **flags):
    overrides = {"train.device": "auto", "train.ema.enabled": False, **(overrides or {})}
    return memdet.plan(**tiny.selection("yolos", None, "unused", overrides, gpu=gpu, **flags))


def test_a_step_takes_as_long_as_its_passes_and_a_slower_card_longer():
    large = {"train.image_size": 1024, "model.width": 384, "train.cuda_graphs": False}
    four, eight = (plan(large, "RTX 3060", batch_size=images, micro_batch=2) for images in (4, 8))
    assert eight.step_time.card_seconds == pytest.approx(2 * four.step_time.card_seconds, rel=0.05)
    assert eight.step_time.low < eight.step_seconds < eight.step_time.high <= 2 * eight.step_time.low
    assert plan(large, batch_size=8, micro_batch=2).step_time.card_seconds < eight.step_time.card_seconds / 2
    assert 0 < eight.validation_time.card_seconds < eight.step_time.card_seconds / 8


@pytest.mark.slow
def test_where_launches_are_the_limit_it_recomputes_to_take_fewer_passes():
    settings = {"train.image_size": 1024, "model.depth": 8, "train.cuda_graphs": False}
    lean = plan(settings | {"train.checkpointing": "full"}, batch_size=4, micro_batch=4)
    settings["train.memory_limit"] = lean.peak_reserved_bytes
    found, unrecomputed = plan(settings, batch_size=4), plan(settings | {"train.checkpointing": "none"}, batch_size=4)
    assert unrecomputed.fits and found.fits and found.recomputed_parts
    assert found.step_seconds < unrecomputed.step_seconds


@pytest.mark.slow
def test_a_slow_card_offloads_where_a_fast_one_recomputes(monkeypatch):
    monkeypatch.setattr("memdet.planner.driver.ram_for_state_bytes", lambda: 2**40)
    monkeypatch.setattr("memdet.planner.host.pinnable_bytes", lambda _: 2**40)

    def plan_on(card, state="auto"):
        return memdet.plan("vitdet_l", gpu=f"{card} 12GB", batch_size=32, overrides={"train.optimizer_state": state})

    slow, fast = plan_on("RTX 3050"), plan_on("RTX 3090 Ti")
    assert (slow.optimizer_state, fast.optimizer_state) == ("host", "fp32")
    assert slow.step_seconds < plan_on("RTX 3050", "fp32").step_seconds
    assert fast.step_seconds < 1.02 * plan_on("RTX 3090 Ti", "host").step_seconds


def test_the_usual_input_is_the_mean_of_what_the_augmentation_draws():
    typical = Typical.of(preset_job("rfdetr_nano", overrides={"dataloader.train.augmentation.size_steps": 2}))
    sides = range(320, 449, 32)
    assert typical.input_size[0] ** 2 == pytest.approx(sum(side**2 for side in sides) / 5, rel=0.1)


def test_a_run_without_workers_also_waits_for_its_images():
    settings = {"train.image_size": 1024, "train.cuda_graphs": False}
    alone, helped = (plan(settings | {"dataloader.train.num_workers": count}, batch_size=2) for count in (0, 4))
    assert alone.step_time.host_seconds == pytest.approx(
        helped.step_time.host_seconds + 4 * helped.step_time.loader_seconds
    )


def test_a_plan_for_the_cpu_has_no_time():
    assert plan({"train.device": "cpu"}, gpu=None, batch_size=1).step_time is None
