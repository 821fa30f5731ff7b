"""Roboflow's RF-DETR: transformers' network, with the `rfdetr` package's loss, however a batch is split."""

from memdet.models.rfdetr.export import RfDetrExporter
from memdet.models.rfdetr.model import RfDetr
from memdet.models.rfdetr.spec import RfDetrSpec

__all__ = ["RfDetr", "RfDetrExporter", "RfDetrSpec"]
