"""What a pass asks of the host, counted on its trace for a card."""

import pytest
import tiny
from torch import nn

from memdet.execution import DeviceProfile, Execution
from memdet.memory.trace.tracing import Tracer

CARD = DeviceProfile("cuda", (8, 6), precision="bf16")


@pytest.mark.parametrize("kind", tiny.ARGUMENTS)
def test_a_pass_on_a_card_adds_few_operators_for_an_image_and_none_for_an_object(kind):
    has_nms = tiny.family_of(kind) == "vitdet"
    model = tiny.model(kind, **({"drop_path": 0.0} if has_nms else {}))

    def operations(images, objects):
        samples = [tiny.sample(objects, seed=seed) for seed in range(images)]
        model.zero_grad()
        with Tracer(CARD).recording(nn.Module()) as recording:
            with CARD.autocast(model.device):
                losses = model.losses(samples, model.normalisers(samples), Execution(CARD))
            sum(losses.values()).backward()
        return [call.operation for call in recording.calls]

    one, eight, crowded = operations(1, 3), operations(8, 3), operations(8, 200)

    assert len(eight) <= 1.1 * len(one)
    assert len(crowded) == len(eight)
    assert [each.name for each in crowded if each.waits] == (["nms"] * 8 if has_nms else ["download"])
