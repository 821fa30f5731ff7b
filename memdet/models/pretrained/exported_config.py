"""The values in the config.py of an export for detectron2. The file is parsed, and never run."""

import ast
from pathlib import Path
from typing import Any

from memdet.errors import WeightsError

FIRST_WORDS = b'"""A ViTDet trained with memdet'


def read_exported_config(weights: Path) -> dict[str, Any]:
    """Return the classes and the model's arguments in the form of a config.json; nothing if this is no such export."""
    path = weights.with_name("config.py")
    if weights.name != "model.pth" or not path.is_file():
        return {}
    try:
        text = path.read_bytes()
        if not text.startswith(FIRST_WORDS):
            return {}
        values = _values_of_spec(text)
        if not values:
            return {}
        if not all(isinstance(name, str) for name in values["classes"]):
            raise TypeError("a class's name is not text")
        return {"model_type": "vitdet", "id2label": dict(enumerate(values["classes"])), "arguments": _arguments(values)}
    except (OSError, SyntaxError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise WeightsError(f"{path}: `spec` no longer has the plain values that memdet wrote ({error}).") from error


def _values_of_spec(text: bytes) -> dict[str, Any]:
    """Return the keywords of the file's `spec = SimpleNamespace(...)`."""
    for statement in ast.parse(text).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="spec")], value=ast.Call(keywords=keywords)):
                return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
    return {}


def _arguments(values: dict[str, Any]) -> dict[str, Any]:
    """Return the model's arguments, with those that the export states only by their effect."""
    arguments: dict[str, Any] = {"stem_channels": 0, "class_pool": 0}  # the exports of release 0.1.0 lack these
    arguments |= {name: value for name, value in values.items() if name != "classes"}
    windowed_blocks = values["window_blocks"]
    if windowed_blocks:
        arguments["global_blocks"] = [block for block in range(values["depth"]) if block not in windowed_blocks]
        arguments["global_up_to"] = 0
    else:
        arguments["global_up_to"] = values["image_size"]
    arguments["taps"] = len(values["tapped_blocks"])
    arguments["square_pad"] = bool(values["square_side"])
    return arguments
