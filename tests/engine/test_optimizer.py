import pytest
import tiny

from memdet.config import instantiate, load_preset
from memdet.engine.optimizer import parameter_groups
from memdet.engine.schedule import warmup_cosine


def test_rates_decay_by_layer_and_norms_and_positions_do_not_decay():
    model = tiny.model()
    groups = parameter_groups(model, base_lr=1.0, layer_decay=0.5)
    found = {p: (group["lr"], group.get("weight_decay")) for group in groups for p in group["params"]}
    expected = {
        "backbone.net.pos_embed": (1 / 16, 0.0),
        "backbone.net.patch_embed.proj.weight": (1 / 16, None),
        "backbone.net.blocks.0.attn.qkv.weight": (1 / 8, None),
        "backbone.net.blocks.2.norm1.weight": (1 / 2, 0.0),
        "backbone.simfp_4.0.norm.bias": (1, 0.0),
        "roi_heads.box_head.fc1.weight": (1, None),
    }
    assert {name: found[model.get_parameter(name)] for name in expected} == expected
    assert len(found) == len(list(model.parameters()))


def test_yolos_heads_are_not_taken_for_blocks():
    model = tiny.model("yolos")
    depths = {model.depth_of(name) for name, _ in model.named_parameters() if "vit." not in name}
    assert depths == {None}
    assert {model.depth_of(name) for name, _ in model.named_parameters()} == {0, 1, 2, None}


@pytest.mark.parametrize(("steps", "warmup"), [(10_000, 500), (200, 20), (40, 10), (3, 0), (1, 0)])
def test_the_warmup_follows_the_length_down_to_a_floor(steps, warmup):
    rates = [warmup_cosine(steps)(step / steps) for step in range(steps)]
    assert rates.index(max(rates)) == warmup


def test_the_coco_recipe_has_the_published_schedule():
    schedule = instantiate(load_preset("vitdet_b", "coco").lr_multiplier)
    steps = [0, 125, 250, 163_888, 163_890, 177_545, 177_547]
    assert [schedule(step / 184_375) for step in steps] == pytest.approx([0.001, 0.5005, 1, 1, 0.1, 0.1, 0.01])
