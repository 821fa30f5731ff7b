"""The published detectors, ready to run without training."""

from memdet.config.lazy import instantiate
from memdet.config.presets import load_preset
from memdet.models.coco import COCO_CLASSES
from memdet.models.protocol import DetectionModel


def coco_detector(preset: str) -> tuple[DetectionModel, list[str]]:
    """Return a preset's model with its COCO weights, in eval mode, and the class names."""
    model: DetectionModel = instantiate(load_preset(preset).model)
    model.load_pretrained("coco", COCO_CLASSES, may_reset=False)
    return model.eval(), list(COCO_CLASSES)
