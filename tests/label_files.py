"""Writes the same scenes in each label format, independently of memdet's readers."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import yaml
from PIL import Image


@dataclass
class Scene:
    name: str
    width: int = 40
    height: int = 30
    objects: list = field(default_factory=list)  # (class name, box, polygon or None)
    split: str = "train"


CLASSES = ["cat", "dog"]
TRIANGLE = [4, 6, 20, 8, 10, 18]
SCENES = [
    Scene("a", objects=[("cat", [4, 6, 20, 18], None), ("dog", [10, 3, 30, 27], None)]),
    Scene("b", 50, 20, [("dog", [5, 5, 25, 15], None)]),
    Scene("c", objects=[("cat", [0, 0, 40, 30], None)], split="val"),
]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content, ensure_ascii=False, indent=1)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_image(path, width=40, height=30, **options):
    """Write noise that differs from path to path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list("/".join(path.parts[-3:]).encode()))
    Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(path, **options)
    return path


def coco_content(scenes=SCENES, classes=CLASSES):
    images, annotations = [], []
    for number, scene in enumerate(scenes, 1):
        images.append({"id": number, "file_name": f"{scene.name}.png", "width": scene.width, "height": scene.height})
        for name, (x0, y0, x1, y1), polygon in scene.objects:
            entry = {"image_id": number, "category_id": classes.index(name) + 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            annotations.append({**entry, "segmentation": [polygon] if polygon else []})
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco(root, scenes=SCENES, classes=CLASSES):
    for split in {scene.split for scene in scenes}:
        content = coco_content([scene for scene in scenes if scene.split == split], classes)
        write(root / "annotations" / f"instances_{split}.json", content)
    for scene in scenes:
        write_image(root / "images" / scene.split / f"{scene.name}.png", scene.width, scene.height)
    return root


def voc_text(scene):
    lines = [f"<annotation><filename>{escape(scene.name)}.png</filename>"]
    lines.append(f"<size><width>{scene.width}</width><height>{scene.height}</height></size>")
    for name, box, polygon in scene.objects:
        corners = "".join(f"<{t}>{v}</{t}>" for t, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
        tags = [(f"{'xy'[at % 2]}{at // 2 + 1}", value) for at, value in enumerate(polygon or ())]
        outline = "<polygon>" + "".join(f"<{t}>{v}</{t}>" for t, v in tags) + "</polygon>" if polygon else ""
        lines.append(f"<object><name>{escape(name)}</name><bndbox>{corners}</bndbox>{outline}</object>")
    return "\n".join([*lines, "</annotation>\n"])


def write_voc(root, scenes=SCENES, classes=CLASSES):
    for scene in scenes:
        write(root / "Annotations" / f"{scene.name}.xml", voc_text(scene))
        write_image(root / "JPEGImages" / f"{scene.name}.png", scene.width, scene.height)
    for split in {scene.split for scene in scenes}:
        names = "".join(f"{scene.name}\n" for scene in scenes if scene.split == split)
        write(root / "ImageSets" / "Main" / f"{split}.txt", names)
    return root


def yolo_text(scene, classes=CLASSES):
    rows = []
    for name, (x0, y0, x1, y1), polygon in scene.objects:
        values = polygon or [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
        fractions = [f"{value / (scene.width, scene.height)[at % 2]:.8f}" for at, value in enumerate(values)]
        rows.append(" ".join([str(classes.index(name)), *fractions]) + "\n")
    return "".join(rows)


def write_yolo(root, scenes=SCENES, classes=CLASSES):
    for scene in scenes:
        write(root / "labels" / scene.split / f"{scene.name}.txt", yolo_text(scene, classes))
        write_image(root / "images" / scene.split / f"{scene.name}.png", scene.width, scene.height)
    config = {scene.split: f"images/{scene.split}" for scene in scenes} | {"names": list(classes)}
    write(root / "data.yaml", yaml.safe_dump(config, allow_unicode=True))
    return root


def labelme_content(scene):
    shapes = [
        {
            "label": name,
            "points": np.reshape(polygon or box, (-1, 2)).tolist(),
            "shape_type": "polygon" if polygon else "rectangle",
        }
        for name, box, polygon in scene.objects
    ]
    return {"shapes": shapes, "imagePath": f"{scene.name}.png", "imageWidth": scene.width, "imageHeight": scene.height}


def write_labelme(root, scenes=SCENES, classes=CLASSES):
    for scene in scenes:
        write(root / scene.split / f"{scene.name}.json", labelme_content(scene))
        write_image(root / scene.split / f"{scene.name}.png", scene.width, scene.height)
    return root


WRITERS = {"coco": write_coco, "voc": write_voc, "yolo": write_yolo, "labelme": write_labelme}


def scenes_of(dataset):
    """Return a dataset as scenes, rounded to a thousandth of a pixel."""

    def rounded(values):
        return [round(value, 3) for value in values] or None

    def objects(record):
        return [
            (dataset.classes[entry["category_id"]], rounded(entry["bbox"]), rounded(entry.get("segmentation", [[]])[0]))
            for entry in record["annotations"]
        ]

    scenes = [
        Scene(Path(record["file_name"]).stem, record["width"], record["height"], objects(record), split)
        for split, records in dataset.splits.items()
        for record in records
    ]
    return sorted(scenes, key=lambda scene: scene.name)


def kinds(problems):
    return sorted(problem.kind for problem in problems)
