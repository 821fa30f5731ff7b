"""The table of all formats."""

from dataclasses import dataclass
from typing import Protocol

from memdet.data.formats import createml
from memdet.data.formats.coco import reader as coco
from memdet.data.formats.cvat import reader as cvat
from memdet.data.formats.dota import reader as dota
from memdet.data.formats.labelme import reader as labelme
from memdet.data.formats.labelstudio import reader as labelstudio
from memdet.data.formats.masks import reader as masks
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.table import reader as table
from memdet.data.formats.voc import reader as voc
from memdet.data.formats.yolo import reader as yolo


class Reader(Protocol):
    """What the module that reads a format must have."""

    PLACE_FORMAT: str  # turns the `place` of an object into words, as "line {}" does

    def label_files(self, tree: Tree) -> list[str]:
        """Return files that show this format to be there. One is enough, and none means that it is not."""

    def read(self, tree: Tree, collector: Collector) -> None:
        """Add every image and object to the collector, and report there what cannot be read."""


@dataclass(frozen=True)
class Format:
    title: str  # for messages
    reader: Reader
    suffixes: tuple[str, ...]  # of the files that a user may name as the dataset
    # A file of these suffixes that no format recognises goes to this reader, which then says what is wrong with it.
    usual_suffixes: tuple[str, ...] = ()
    # A format is recognised only if none of a lower rank is there. Exports and tables often lie beside the labels
    # that were made from them.
    rank: int = 0


YOLO_SUFFIXES = (".txt", ".yaml", ".yml", ".data", ".names")

# By the name that `dataloader.dataset.format` takes.
FORMATS = {
    "coco": Format("COCO", coco, (".json",), usual_suffixes=(".json",)),
    "voc": Format("Pascal VOC", voc, (".xml",), usual_suffixes=(".xml",)),
    "yolo": Format("YOLO", yolo, YOLO_SUFFIXES, usual_suffixes=YOLO_SUFFIXES),
    "dota": Format("DOTA", dota, (".txt",)),
    "labelme": Format("LabelMe", labelme, (".json",)),
    "cvat": Format("CVAT", cvat, (".xml",)),
    "labelstudio": Format("Label Studio", labelstudio, (".json",), rank=1),
    "createml": Format("Create ML", createml, (".json",), rank=1),
    "csv": Format("CSV tables", table, (*table.SUFFIXES, ".txt"), usual_suffixes=table.SUFFIXES, rank=2),
    "masks": Format("PNG masks", masks, (), rank=3),
}
