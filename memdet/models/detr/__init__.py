"""DETR (Carion et al. 2020): transformers' network, with a loss that does not depend on how a batch is split."""

from memdet.models.detr.export import DetrExporter
from memdet.models.detr.model import Detr
from memdet.models.detr.spec import DetrSpec

__all__ = ["Detr", "DetrExporter", "DetrSpec"]
