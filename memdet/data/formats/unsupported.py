"""Formats that are known but not read, so that a refusal can name them and say how to convert them."""

import os
import re
from collections.abc import Iterable

from memdet.data.formats.shared.text import peek
from memdet.errors import DataError

DATUMARO = "Convert it to COCO with Datumaro (`datum convert`)."
AS_CSV = "Write its boxes as a CSV with the columns filename, class, xmin, ymin, xmax, ymax."
BY_ULTRALYTICS = "Convert it to YOLO with the script in Ultralytics' VisDrone.yaml, and name the labels folder."
UNPACK = "Unpack it, and name the folder. Of archives, only .zip is read as it is."
N = r"-?[\d.]+(?:e[-+]?\d+)?"

# Suffixes; what the text holds, if the suffix does not tell; the name; the way out.
KNOWN = (
    (".txt", r"\A\s*(-?\d+,){7}\d+,?\s*$", "VisDrone's", BY_ULTRALYTICS),
    (".txt", rf"\A\s*\d+,-?\d+(,{N}){{4}},[01](,{N}){{2,3}}\s*$", "MOT's tracking", DATUMARO),
    (".txt", rf"\A\s*[A-Za-z]\S*( +{N}){{14,15}}\s*$", "KITTI's", DATUMARO),
    (".txt", r"\A\s*\S+\.jpg\s+\d+\s+(\d+ ){9}\d", "WIDER FACE's", DATUMARO),
    (".txt", r"\A\s*[^\n]{1,500}\.\w{3,4} (\d+,){4}\d+\b", "Keras YOLO's", "Export it as COCO. Or: " + AS_CSV),
    (".txt", r"\A\s*(-?\d+, ?){8}[^\d\s]", "ICDAR's", "Its boxes are oriented. For upright ones: " + AS_CSV),
    (".txt", rf"\A\s*[A-Za-z][A-Za-z_ ]{{0,80}}( {N}){{4}}\s*$", "the OIDv4 ToolKit's (a name and a box)", AS_CSV),
    (".csv", r"\A\W*(\w*,)?gs://[^,]*,[^,]*,[\d.]+,[\d.]+,", "Vertex AI's (AutoML)", AS_CSV),
    (".csv", r"\A\W*ImageID,Source,LabelName", "Open Images'", DATUMARO),
    (
        ".csv .json",
        r"region_shape_attributes|\"shape_attributes\"|\"_via_",
        "the VGG Image Annotator's (VIA)",
        "Export it from VIA as COCO.",
    ),
    (".csv", r'""original_width""', "Label Studio's CSV", "Export it from Label Studio as JSON."),
    (".json", r'"classTitle"|"geometryType"', "Supervisely's", "Export it from Supervisely as COCO."),
    (".json", r'"box2d"\s*:', "BDD100K's", "Convert it to COCO with `bdd100k.label.to_coco`."),
    (".json", r'"imgHeight"\s*:', "Cityscapes'", DATUMARO),
    (".json", r'"boundingBox"\s*:\s*\{\s*"(height|left)"', "VoTT's", "Export it from VoTT as Pascal VOC or CSV."),
    (".json .ndjson", r'"data_row"\s*:|"Labeled Data"', "Labelbox's", AS_CSV),
    (".json", r'"items"\s*:\s*\[\s*\{\s*"id"', "Datumaro's", DATUMARO),
    (".json", r'"schema_ref"\s*:\s*"[^"]*darwin', "V7 Darwin's", "Export it from V7 as COCO."),
    (".json .geojson", r'"FeatureCollection"', "the GeoJSON", "Turn its coordinates into pixels. " + AS_CSV),
    (".json .labels", r'"boundingBoxes"\s*:', "Edge Impulse's", AS_CSV),
    (".ndjson", r'"class_names"', "Ultralytics' NDJSON", "Export it as YOLO."),
    (".odgt", "", "CrowdHuman's ODGT", AS_CSV),
    (".xml", r"<image file=", "dlib's (imglab)", AS_CSV),
    (".xml", r"<target_list", "UA-DETRAC's", AS_CSV),
    (".manifest", r'"source-ref"', "SageMaker Ground Truth's", AS_CSV),
    (".jsonl", r'"file_name".*"objects"', "Hugging Face's metadata.jsonl", AS_CSV),
    (".tfrecord .tfrecords .record", "", "TensorFlow's TFRecord", DATUMARO),
    (".xlsx .xlsm .xls .ods .numbers", "", "a workbook's (Excel or the like)", "Save it as CSV (UTF-8)."),
    (".parquet", "", "the Parquet", "Save its images as files. " + AS_CSV),
    (".mat", "", "MATLAB's", AS_CSV),
    (".rar", "", "the RAR archive", UNPACK),
    (".7z", "", "the 7z archive", UNPACK),
    (".tar .gz .tgz .bz2 .xz", "", "the tar archive", UNPACK),
)
SUFFIXES = tuple(dict.fromkeys(suffix for suffixes, *_ in KNOWN for suffix in suffixes.split()))


def refuse_known(paths: Iterable[str]) -> None:
    for path in paths:
        suffix = os.path.splitext(path)[1].lower()
        text = peek(path) if suffix in SUFFIXES else ""
        for suffixes, content, name, advice in KNOWN:
            if suffix in suffixes.split() and re.search(content, text, re.MULTILINE):
                raise DataError(f"{path} is in {name} format, which memdet does not read. {advice}")
