"""The built-in dataset: generated scenes of overlapping shapes on cluttered backgrounds, with masks."""

import colorsys
import json
import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as rle

from memdet.files import cache_folder

VERSION = 1  # of the drawing, so that a change to it is not hidden by the cache
SPLITS = {"train": 1500, "val": 100}
SIDE = 128
OVERSAMPLING = 2
LEAST_VISIBLE_SHARE = 0.6
# Each outline as radii at evenly spaced angles.
SHAPES = {"disc": [1.0] * 24, "triangle": [1.2] * 3, "star": [1.2, 0.5] * 5}
HUE_SPREAD = 0.4  # of the colour wheel, around each class's own hue: the ranges overlap, so colour is only a hint


def demo_dataset() -> Path:
    """Return the folder of the scenes in COCO's format, drawing them on first use."""
    folder = cache_folder() / f"demo-{VERSION}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            write_scenes(draft, SPLITS)
            os.rename(draft, folder)
        except OSError:
            if not folder.is_dir():  # else another process was faster
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def write_scenes(folder: Path, splits: dict[str, int]) -> None:
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, 1)]
    for split_number, (split, count) in enumerate(splits.items()):
        (folder / split).mkdir(parents=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            picture, objects = _scene(np.random.default_rng([split_number, number]))
            picture.save(folder / split / f"{number:04d}.jpg", quality=92)
            images.append({"id": number, "file_name": f"{number:04d}.jpg", "width": SIDE, "height": SIDE})
            for category, mask in objects:
                annotations.append({"id": len(annotations) + 1, "image_id": number, **_label(category, mask)})
        labels = {"images": images, "annotations": annotations, "categories": categories}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(labels), encoding="utf-8")


def _scene(rng: np.random.Generator) -> tuple[Image.Image, list[tuple[int, np.ndarray]]]:
    """Return a picture, and each shape's category id and visible pixels."""
    side = SIDE * OVERSAMPLING
    picture = Image.fromarray(rng.integers(20, 130, (5, 5, 3), np.uint8)).resize((side, side), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(picture)
    for _ in range(10):
        draw.line(rng.uniform(0, side, 4).tolist(), _colour(rng, 0.2, 0.8), width=int(rng.integers(1, 5)))
        x, y, size = *rng.uniform(0, side, 2), rng.uniform(3, 12)
        draw.rectangle((x, y, x + size, y + size), _colour(rng, 0.3, 1.0))

    objects: list[tuple[int, np.ndarray]] = []
    whole_areas: list[int] = []
    for _ in range(rng.integers(2, 7)):
        category = int(rng.integers(len(SHAPES)))
        outline = _outline(list(SHAPES.values())[category], side, rng)
        stencil = Image.new("L", (side, side))
        ImageDraw.Draw(stencil).polygon(outline, 255)
        mask = np.asarray(stencil.reduce(OVERSAMPLING)) > 127
        covered = [(other, visible & ~mask) for other, visible in objects]
        if all(left.sum() >= LEAST_VISIBLE_SHARE * area for (_, left), area in zip(covered, whole_areas, strict=True)):
            draw.polygon(
                outline,
                _colour(rng, 0.75, 1.0, category / len(SHAPES), HUE_SPREAD),
                outline=(15, 15, 15),
                width=OVERSAMPLING,
            )
            objects, whole_areas = [*covered, (category + 1, mask)], [*whole_areas, mask.sum()]
    noisy = np.asarray(picture.reduce(OVERSAMPLING)) + rng.normal(0, 4, (SIDE, SIDE, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), objects


def _outline(radii: list[float], side: int, rng: np.random.Generator) -> list[tuple[float, float]]:
    size, turn = rng.uniform(0.1, 0.2) * side, rng.uniform(0, math.tau)
    x, y = rng.uniform(size, side - size, 2)
    angles = turn + np.arange(len(radii)) * math.tau / len(radii)
    return [(x + size * r * math.cos(a), y + size * r * math.sin(a)) for r, a in zip(radii, angles, strict=True)]


def _colour(
    rng: np.random.Generator, darkest: float, brightest: float, hue: float = 0, spread: float = 1
) -> tuple[int, ...]:
    shares = colorsys.hsv_to_rgb(
        (hue + spread * (rng.uniform() - 0.5)) % 1, rng.uniform(0.2, 0.9), rng.uniform(darkest, brightest)
    )
    return tuple(round(255 * share) for share in shares)


def _label(category: int, mask: np.ndarray) -> dict[str, Any]:
    encoded = rle.encode(np.asfortranarray(mask, np.uint8))
    return {
        "category_id": category,
        "bbox": rle.toBbox(encoded).tolist(),
        "area": int(mask.sum()),
        "iscrowd": 0,
        "segmentation": {"size": encoded["size"], "counts": encoded["counts"].decode()},
    }
