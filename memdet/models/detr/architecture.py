"""Recognising DETR's weights."""

from collections.abc import Mapping
from typing import Any

from memdet.models.detr.spec import arguments_of
from memdet.models.pretrained.architecture import STATISTICS, Architecture, require_boxes_alone, size_of_both_sides
from memdet.models.pretrained.preprocessor import Preprocessing

RUN_INPUT_ARGUMENTS = STATISTICS


def describe(config: Mapping[str, Any], preprocessing: Preprocessing, source: str) -> Architecture | None:
    if config.get("model_type") != "detr":
        return None
    require_boxes_alone(config, source)
    arguments = arguments_of(config, source)
    return Architecture(arguments=arguments, resembles=arguments, input_arguments=size_of_both_sides(preprocessing))
