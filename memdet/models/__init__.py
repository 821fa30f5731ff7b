"""The model families. Nothing outside this package asks which one it has."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from memdet.errors import WeightsError
from memdet.models.protocol import DetectionModel

# By name, so that ViTDet does not wait for transformers to load, and a run can name nothing else.
_FAMILIES = {"vitdet": "ViTDet", "yolos": "Yolos"}


def build_model(family: str, arguments: Mapping[str, Any]) -> DetectionModel:
    """Make a model with random weights from its `family` and `arguments`."""
    return model_class(family)(**arguments)


def model_class(family: str) -> Callable[..., DetectionModel]:
    if family not in _FAMILIES:
        raise WeightsError(f"Unknown model family '{family}'. This version of memdet has {', '.join(_FAMILIES)}.")
    return getattr(import_module(f"memdet.models.{family}"), _FAMILIES[family])
