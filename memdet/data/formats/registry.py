"""The tables of the formats that memdet reads, and of those that it writes."""

from dataclasses import dataclass
from typing import Protocol

from memdet.data.formats import createml
from memdet.data.formats.coco import reader as coco
from memdet.data.formats.coco.writer import CocoWriter
from memdet.data.formats.cvat import reader as cvat
from memdet.data.formats.cvat.writer import CvatWriter
from memdet.data.formats.dota import reader as dota
from memdet.data.formats.dota.writer import DotaWriter
from memdet.data.formats.labelme import reader as labelme
from memdet.data.formats.labelme.writer import LabelMeWriter, XAnyLabelingWriter
from memdet.data.formats.labelstudio import reader as labelstudio
from memdet.data.formats.labelstudio.writer import LabelStudioWriter
from memdet.data.formats.masks import reader as masks
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.writing import Writer
from memdet.data.formats.table import reader as table
from memdet.data.formats.voc import reader as voc
from memdet.data.formats.voc.writer import RoLabelImgWriter, VocWriter
from memdet.data.formats.yolo import reader as yolo
from memdet.data.formats.yolo.writer import YoloBoxWriter, YoloWriter
from memdet.errors import InputError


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

# By the name that `convert --to` and `predict --label-format` take.
WRITERS: dict[str, type[Writer]] = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "yolo-boxes": YoloBoxWriter,
    "voc": VocWriter,
    "cvat": CvatWriter,
    "labelstudio": LabelStudioWriter,
    "labelme": LabelMeWriter,
    "xanylabeling": XAnyLabelingWriter,
    "dota": DotaWriter,
    "rolabelimg": RoLabelImgWriter,
}


def writer_for(name: str) -> type[Writer]:
    if name not in WRITERS:
        raise InputError(f"memdet cannot write the format {name!r}. It writes {', '.join(WRITERS)}.")
    return WRITERS[name]
