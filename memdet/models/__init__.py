"""The models. Nothing outside this package asks which one it has."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from memdet.errors import ConfigError
from memdet.models.registry import MODELS, register_model

if TYPE_CHECKING:  # listing the presets should not wait for torch
    from memdet.models.protocol import DetectionModel

# memdet's own families. Each is given by its place, so that ViTDet does not wait for transformers to load.
# A family's presets are the files in configs/FAMILY/.
FAMILIES = {
    "vitdet": "memdet.models.vitdet:ViTDet",
    "yolos": "memdet.models.yolos:Yolos",
    "rfdetr": "memdet.models.rfdetr:RfDetr",
    "detr": "memdet.models.detr:Detr",
}

for _family, _place in FAMILIES.items():
    register_model(_family, _place)
MODELS.reserved.update(FAMILIES, ["detectron2"])  # which is what the runs of detectron2's configs store


def build_model(name: str, arguments: Mapping[str, Any]) -> "DetectionModel":
    """Make a registered model, with random weights."""
    return model_class(name)(**arguments)


def model_class(name: str) -> type["DetectionModel"]:
    """Return the class that is registered under this name."""
    cls: type[DetectionModel] | None = MODELS.find(name)
    if cls is None:
        raise ConfigError(f"No model is registered as '{name}'. {MODELS.how_to_register(name)}")
    return cls


def registered_name(cls: type) -> str:
    """Return the name that the runs of a model store. Refuse a class that has none, since its runs could not open."""
    name = MODELS.name_of(cls)
    if name is None:
        raise ConfigError(
            f"The model {cls.__qualname__} is not registered, so its run could not be opened afterwards. "
            f'Below the class, add memdet.register_model("NAME", {cls.__name__}), with a name of your choice.'
        )
    return name


def architecture_modules() -> dict[str, ModuleType]:
    """Return, by family, the modules that recognise weights. memdet.models.pretrained.architecture explains them."""
    places = {family: f"memdet.models.{family}.architecture" for family in FAMILIES}
    return {family: import_module(place) for family, place in places.items() if find_spec(place)}
