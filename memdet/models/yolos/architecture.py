"""Recognising YOLOS's weights."""

from collections.abc import Mapping
from typing import Any

from memdet.models.pretrained.architecture import STATISTICS, VIT_NAMES, Architecture, renamed, size_of_both_sides
from memdet.models.pretrained.preprocessor import Preprocessing

RUN_INPUT_ARGUMENTS = STATISTICS
# The model's arguments, by their names in transformers' config.json.
CONFIG_NAMES = VIT_NAMES | {
    "position_size": "image_size",
    "mid_positions": "use_mid_position_embeddings",
    "detection_tokens": "num_detection_tokens",
}


def describe(config: Mapping[str, Any], preprocessing: Preprocessing, source: str) -> Architecture | None:
    if config.get("model_type") != "yolos":
        return None
    arguments = renamed(config, CONFIG_NAMES)
    return Architecture(arguments=arguments, resembles=arguments, input_arguments=size_of_both_sides(preprocessing))
