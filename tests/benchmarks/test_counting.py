from pathlib import Path

import pytest
import tiny
import torch

from memdet.execution import DeviceProfile, Execution

CARD = DeviceProfile("cuda", (8, 6), precision="bf16")


@pytest.fixture
def counting(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return __import__("counting")


def test_counts_on_a_worked_example(counting):
    weight, host = torch.nn.Parameter(torch.ones(4), requires_grad=False), torch.ones(4)

    def run():
        host.sum().item(), host.tolist(), host[host > 0]  # 4 operators, and nothing waits
        doubled = (weight * 2).view(2, 2).T  # 1
        doubled.sum().item(), doubled[doubled > 0], doubled.tolist()  # 4
        doubled.cpu().tolist()  # 1
        host.to(weight.device, non_blocking=True).nonzero()  # 2
        host.to(weight.device)  # 1

    counts = counting.counts_of(run)

    assert counts.operators == 13
    assert counts.reads == {"item": 1, "index": 1, "download": 2, "nonzero": 1, "upload": 1}


@pytest.mark.parametrize("kind", tiny.ARGUMENTS)
def test_a_pass_on_a_card_adds_few_operators_for_an_image_and_none_for_an_object(counting, kind):
    has_nms = tiny.family_of(kind) == "vitdet"
    model = tiny.model(kind, **({"drop_path": 0.0} if has_nms else {}))

    def counts(images, objects):
        samples = [tiny.sample(objects, seed=seed) for seed in range(images)]

        def run():
            with CARD.autocast(model.device):
                losses = model.losses(samples, model.normalisers(samples), Execution(CARD))
            sum(losses.values()).backward()

        model.zero_grad()
        with counting.simulated(CARD):
            return counting.counts_of(run)

    one, eight, crowded = counts(1, 3), counts(8, 3), counts(8, 200)

    assert eight.operators <= 1.1 * one.operators
    assert crowded.operators == eight.operators
    assert crowded.reads == ({"nms": 8} if has_nms else {"download": 1})
