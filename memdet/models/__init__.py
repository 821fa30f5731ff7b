"""The model families. Nothing outside this package asks which one it has."""

from collections.abc import Mapping
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import TYPE_CHECKING, Any

from memdet.errors import WeightsError

if TYPE_CHECKING:  # listing the presets should not wait for torch
    from memdet.models.protocol import DetectionModel
    from memdet.models.spec import Spec

# By name, so that ViTDet does not wait for transformers to load, and a run can name nothing else.
# A family's presets are the files in configs/FAMILY/.
FAMILIES = {
    "vitdet": "memdet.models.vitdet:ViTDet",
    "yolos": "memdet.models.yolos:Yolos",
    "rfdetr": "memdet.models.rfdetr:RfDetr",
    "detr": "memdet.models.detr:Detr",
}
SPECS = {
    "vitdet": "memdet.models.vitdet.spec:ViTDetSpec",
    "yolos": "memdet.models.yolos.spec:YolosSpec",
    "rfdetr": "memdet.models.rfdetr.spec:RfDetrSpec",
    "detr": "memdet.models.detr.spec:DetrSpec",
}


def build_model(family: str, arguments: Mapping[str, Any]) -> "DetectionModel":
    """Make a model with random weights from its `family` and `arguments`."""
    return model_class(family)(**arguments)


def model_class(family: str) -> type["DetectionModel"]:
    if family not in FAMILIES:
        raise WeightsError(f"Unknown model family '{family}'. This version of memdet has {', '.join(FAMILIES)}.")
    return resolve_name(FAMILIES[family])


def architecture_module(family: str) -> ModuleType:
    """Return the module that recognises a family's weights, as memdet.models.pretrained.architecture explains."""
    return import_module(f"memdet.models.{family}.architecture")


def spec_class(family: str) -> type["Spec"]:
    """Return the dataclass that gives the types of a family's arguments."""
    return resolve_name(SPECS.get(family, "memdet.models.spec:Spec"))
