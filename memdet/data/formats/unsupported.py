"""Formats that are known but not read, so that a refusal can name them and say how to convert them."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from memdet.data.formats.shared.text import peek
from memdet.errors import DataError

DATUMARO = "Convert it to COCO with Datumaro (`datum convert`)."
AS_CSV = "Write its boxes as a CSV with the columns filename, class, xmin, ymin, xmax, ymax."
BY_ULTRALYTICS = "Convert it to YOLO with the script in Ultralytics' VisDrone.yaml, and name the labels folder."
UNPACK = "Unpack it, and name the folder. Of archives, only .zip is read as it is."
NUMBER = r"-?[\d.]+(?:e[-+]?\d+)?"


@dataclass(frozen=True)
class Known:
    name: str  # it completes "is in ... format"
    suffixes: tuple[str, ...]
    advice: str
    content: str = ""  # a pattern that the file's text matches, if the suffix alone does not tell


KNOWN = (
    Known("VisDrone's", (".txt",), BY_ULTRALYTICS, r"\A\s*(-?\d+,){7}\d+,?\s*$"),
    Known("MOT's tracking", (".txt",), DATUMARO, rf"\A\s*\d+,-?\d+(,{NUMBER}){{4}},[01](,{NUMBER}){{2,3}}\s*$"),
    Known("KITTI's", (".txt",), DATUMARO, rf"\A\s*[A-Za-z]\S*( +{NUMBER}){{14,15}}\s*$"),
    Known("WIDER FACE's", (".txt",), DATUMARO, r"\A\s*\S+\.jpg\s+\d+\s+(\d+ ){9}\d"),
    Known("Keras YOLO's", (".txt",), "Export it as COCO. Or: " + AS_CSV, r"\A\s*[^\n]{1,500}\.\w{3,4} (\d+,){4}\d+\b"),
    Known(
        "ICDAR's",
        (".txt",),
        "Put spaces in the place of its commas, which gives DOTA's format.",
        r"\A\s*(-?\d+, ?){8}[^\d\s]",
    ),
    Known(
        "the OIDv4 ToolKit's (a name and a box)",
        (".txt",),
        AS_CSV,
        rf"\A\s*[A-Za-z][A-Za-z_ ]{{0,80}}( {NUMBER}){{4}}\s*$",
    ),
    Known("Vertex AI's (AutoML)", (".csv",), AS_CSV, r"\A\W*(\w*,)?gs://[^,]*,[^,]*,[\d.]+,[\d.]+,"),
    Known("Open Images'", (".csv",), DATUMARO, r"\A\W*ImageID,Source,LabelName"),
    Known(
        "the VGG Image Annotator's (VIA)",
        (".csv", ".json"),
        "Export it from VIA as COCO.",
        r"region_shape_attributes|\"shape_attributes\"|\"_via_",
    ),
    Known("Label Studio's CSV", (".csv",), "Export it from Label Studio as JSON.", r'""original_width""'),
    Known("Supervisely's", (".json",), "Export it from Supervisely as COCO.", r'"classTitle"|"geometryType"'),
    Known("BDD100K's", (".json",), "Convert it to COCO with `bdd100k.label.to_coco`.", r'"box2d"\s*:'),
    Known("Cityscapes'", (".json",), DATUMARO, r'"imgHeight"\s*:'),
    Known(
        "VoTT's", (".json",), "Export it from VoTT as Pascal VOC or CSV.", r'"boundingBox"\s*:\s*\{\s*"(height|left)"'
    ),
    Known("Labelbox's", (".json", ".ndjson"), AS_CSV, r'"data_row"\s*:|"Labeled Data"'),
    Known("Datumaro's", (".json",), DATUMARO, r'"items"\s*:\s*\[\s*\{\s*"id"'),
    Known("V7 Darwin's", (".json",), "Export it from V7 as COCO.", r'"schema_ref"\s*:\s*"[^"]*darwin'),
    Known("the GeoJSON", (".json", ".geojson"), "Turn its coordinates into pixels. " + AS_CSV, r'"FeatureCollection"'),
    Known("Edge Impulse's", (".json", ".labels"), AS_CSV, r'"boundingBoxes"\s*:'),
    Known("Ultralytics' NDJSON", (".ndjson",), "Export it as YOLO.", r'"class_names"'),
    Known("CrowdHuman's ODGT", (".odgt",), AS_CSV),
    Known("dlib's (imglab)", (".xml",), AS_CSV, r"<image file="),
    Known("UA-DETRAC's", (".xml",), AS_CSV, r"<target_list"),
    Known("SageMaker Ground Truth's", (".manifest",), AS_CSV, r'"source-ref"'),
    Known("Hugging Face's metadata.jsonl", (".jsonl",), AS_CSV, r'"file_name".*"objects"'),
    Known("TensorFlow's TFRecord", (".tfrecord", ".tfrecords", ".record"), DATUMARO),
    Known(
        "a workbook's (Excel or the like)", (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "Save it as CSV (UTF-8)."
    ),
    Known("the Parquet", (".parquet",), "Save its images as files. " + AS_CSV),
    Known("MATLAB's", (".mat",), AS_CSV),
    Known("the RAR archive", (".rar",), UNPACK),
    Known("the 7z archive", (".7z",), UNPACK),
    Known("the tar archive", (".tar", ".gz", ".tgz", ".bz2", ".xz"), UNPACK),
)
SUFFIXES = tuple(dict.fromkeys(suffix for known in KNOWN for suffix in known.suffixes))


def refuse_known(paths: Iterable[str]) -> None:
    """Raise a DataError if one of the files is in a known format that memdet does not read."""
    for path in paths:
        suffix = os.path.splitext(path)[1].lower()
        if suffix not in SUFFIXES:
            continue
        text = peek(path)
        for known in KNOWN:
            if suffix in known.suffixes and re.search(known.content, text, re.MULTILINE):
                raise DataError(f"{path} is in {known.name} format, which memdet does not read. {known.advice}")
