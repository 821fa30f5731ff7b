"""Train ViTDet, RF-DETR, DETR and YOLOS detectors on one consumer GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memdet.api.audit import audit
    from memdet.api.compare import compare
    from memdet.api.convert import convert
    from memdet.api.estimate import estimate_memory, estimate_time
    from memdet.api.evaluate import evaluate
    from memdet.api.export import export
    from memdet.api.plan import plan
    from memdet.api.train import train
    from memdet.callbacks import Callback
    from memdet.config import register_model
    from memdet.data.datasets.catalog import load_dataset, register_dataset
    from memdet.data.images.reading import read_image
    from memdet.engine.offload import HostAdamW
    from memdet.inference.detector import Detector
    from memdet.models.backbones import Backbone
    from memdet.models.from_torchvision import TorchvisionDetector
    from memdet.models.protocol import DetectionModel
    from memdet.models.registry import register_backbone
    from memdet.structures import BoxMasks, ImageMasks, Instances

__version__ = "0.3.0"
__all__ = [
    "Backbone",
    "BoxMasks",
    "Callback",
    "DetectionModel",
    "Detector",
    "HostAdamW",
    "ImageMasks",
    "Instances",
    "TorchvisionDetector",
    "audit",
    "compare",
    "convert",
    "estimate_memory",
    "estimate_time",
    "evaluate",
    "export",
    "load_dataset",
    "plan",
    "read_image",
    "register_backbone",
    "register_dataset",
    "register_model",
    "train",
]

# Imported on first use: torch takes seconds to load, and `memdet --help` should not wait for it.
_HOMES = {
    "Backbone": "models.backbones",
    "BoxMasks": "structures",
    "Callback": "callbacks",
    "DetectionModel": "models.protocol",
    "Detector": "inference.detector",
    "HostAdamW": "engine.offload",
    "ImageMasks": "structures",
    "Instances": "structures",
    "TorchvisionDetector": "models.from_torchvision",
    "audit": "api.audit",
    "compare": "api.compare",
    "convert": "api.convert",
    "estimate_memory": "api.estimate",
    "estimate_time": "api.estimate",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "load_dataset": "data.datasets.catalog",
    "plan": "api.plan",
    "read_image": "data.images.reading",
    "register_backbone": "models.registry",
    "register_dataset": "data.datasets.catalog",
    "register_model": "config",
    "train": "api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'memdet' has no attribute '{name}'")
    return getattr(import_module(f"memdet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
