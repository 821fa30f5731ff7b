"""Making the calls of a detectron2 config."""

import pytest

from memdet.config import LazyCall, load_config
from memdet.config.selection import Selection
from memdet.jobs.resolve import resolve

pytestmark = pytest.mark.detectron2


def head(norm):
    return norm.pop("type")


def test_a_constructor_may_change_its_argument_and_the_frozen_config_stays_as_it_was(request):
    from memdet.jobs.detectron2.loaders import build

    config = load_config(request.path.with_name("tiny_config.py"))
    config.model.roi_heads.box_head = LazyCall(head)(norm={"type": "GN"})
    frozen = resolve(Selection(config)).config

    assert [build(frozen, "model.roi_heads.box_head") for _ in range(2)] == ["GN", "GN"]
    assert frozen.model.roi_heads.box_head.norm == {"type": "GN"}
