"""Registering labels that are in none of memdet's formats: here a CSV file with one row for each box.

    datasets/parts/labels.csv      image,class,x0,y0,x1,y1
    datasets/parts/images/...

This file is also a config:

    memdet train --config-file datasets/register_example.py
"""

import csv
from collections import defaultdict
from pathlib import Path

import memdet
from memdet.config import load_preset

FOLDER = Path("datasets/parts")
CLASSES = ["bolt", "nut"]


def read_parts() -> list[dict]:
    objects = defaultdict(list)
    with (FOLDER / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            box = [float(row[corner]) for corner in ("x0", "y0", "x1", "y1")]
            objects[row["image"]].append({"bbox": box, "category_id": CLASSES.index(row["class"])})
    return [{"file_name": FOLDER / "images" / name, "annotations": found} for name, found in objects.items()]


memdet.register_dataset("parts", read_parts, classes=CLASSES)

_preset = load_preset("vitdet_s")
model, dataloader, train = _preset.model, _preset.dataloader, _preset.train
optimizer, lr_multiplier = _preset.optimizer, _preset.lr_multiplier
dataloader.dataset.source = "parts"
