"""YOLOS (Fang et al. 2021): transformers' network, with a loss that does not depend on how a batch is split."""

from memdet.models.yolos.export import YolosExporter
from memdet.models.yolos.model import Yolos
from memdet.models.yolos.spec import YolosSpec

__all__ = ["Yolos", "YolosExporter", "YolosSpec"]
