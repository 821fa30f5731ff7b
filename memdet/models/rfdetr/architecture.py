"""Recognising RF-DETR's weights."""

from collections.abc import Mapping
from typing import Any

from memdet.models.pretrained.architecture import STATISTICS, Architecture, size_of_long_side
from memdet.models.pretrained.preprocessor import Preprocessing
from memdet.models.rfdetr.spec import arguments_of

RUN_INPUT_ARGUMENTS = (*STATISTICS, "background_row")
LAYOUT = ("background_row", "position_size")  # what the weights need under any of the presets


def describe(config: Mapping[str, Any], preprocessing: Preprocessing, source: str) -> Architecture | None:
    if config.get("model_type") != "rf_detr":
        return None
    arguments = arguments_of(config, source)
    layout = {name: arguments[name] for name in LAYOUT if name in arguments}
    inputs = layout | size_of_long_side(preprocessing)
    return Architecture(arguments=arguments, resembles=arguments, input_arguments=inputs)
