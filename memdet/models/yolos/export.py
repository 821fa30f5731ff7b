"""Exporting YOLOS."""

from typing import ClassVar

from memdet.models.exporting import exporter_for
from memdet.models.inputs import PATCH
from memdet.models.set_prediction.export import SetExporter
from memdet.models.yolos.model import Yolos


@exporter_for.register(Yolos)
class YolosExporter(SetExporter):
    processor = "YolosImageProcessor"
    rounding: ClassVar = {"multiple": PATCH}
