"""The built-in dataset: generated scenes of overlapping shapes on cluttered backgrounds, with masks."""

import colorsys
import json
import math
import os
import shutil
import tempfile
from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Shape:
    category_id: int
    visible: np.ndarray  # (SIDE, SIDE), the pixels that no later shape covers
    whole_area: int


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
    """Draw so many scenes for each split, and write them with their labels."""
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, 1)]
    for split_number, (split, count) in enumerate(splits.items()):
        (folder / split).mkdir(parents=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            picture, shapes = _scene(np.random.default_rng([split_number, number]))
            picture.save(folder / split / f"{number:04d}.jpg", quality=92)
            images.append({"id": number, "file_name": f"{number:04d}.jpg", "width": SIDE, "height": SIDE})
            for shape in shapes:
                annotations.append({"id": len(annotations) + 1, "image_id": number, **_annotation(shape)})
        labels = {"images": images, "annotations": annotations, "categories": categories}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(labels), encoding="utf-8")


def _scene(rng: np.random.Generator) -> tuple[Image.Image, list[_Shape]]:
    """Return a picture and the shapes in it. It is drawn larger and then reduced, which smooths the edges."""
    side = SIDE * OVERSAMPLING
    picture = _cluttered_background(side, rng)
    draw = ImageDraw.Draw(picture)
    shapes: list[_Shape] = []
    for _ in range(rng.integers(2, 7)):
        class_id = int(rng.integers(len(SHAPES)))
        outline = _outline(list(SHAPES.values())[class_id], side, rng)
        stencil = Image.new("L", (side, side))
        ImageDraw.Draw(stencil).polygon(outline, 255)
        mask = np.asarray(stencil.reduce(OVERSAMPLING)) > 127

        covered = [_Shape(shape.category_id, shape.visible & ~mask, shape.whole_area) for shape in shapes]
        if any(shape.visible.sum() < LEAST_VISIBLE_SHARE * shape.whole_area for shape in covered):
            continue
        fill = _colour(rng, 0.75, 1.0, hue=class_id / len(SHAPES), hue_spread=HUE_SPREAD)
        draw.polygon(outline, fill, outline=(15, 15, 15), width=OVERSAMPLING)
        shapes = [*covered, _Shape(class_id + 1, mask, int(mask.sum()))]

    noisy = np.asarray(picture.reduce(OVERSAMPLING)) + rng.normal(0, 4, (SIDE, SIDE, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), shapes


def _cluttered_background(side: int, rng: np.random.Generator) -> Image.Image:
    """Return soft patches of dark colour, with lines and small squares on them."""
    patches = Image.fromarray(rng.integers(20, 130, (5, 5, 3), np.uint8))
    picture = patches.resize((side, side), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(picture)
    for _ in range(10):
        ends = rng.uniform(0, side, 4).tolist()
        draw.line(ends, _colour(rng, 0.2, 0.8), width=int(rng.integers(1, 5)))
        x, y = rng.uniform(0, side, 2)
        size = rng.uniform(3, 12)
        draw.rectangle((x, y, x + size, y + size), _colour(rng, 0.3, 1.0))
    return picture


def _outline(radii: list[float], side: int, rng: np.random.Generator) -> list[tuple[float, float]]:
    """Return the corners of a shape, at a random size, angle and place."""
    size = rng.uniform(0.1, 0.2) * side
    first_angle = rng.uniform(0, math.tau)
    x, y = rng.uniform(size, side - size, 2)
    angles = first_angle + np.arange(len(radii)) * math.tau / len(radii)
    corners = []
    for radius, angle in zip(radii, angles, strict=True):
        corners.append((x + size * radius * math.cos(angle), y + size * radius * math.sin(angle)))
    return corners


def _colour(
    rng: np.random.Generator, darkest: float, brightest: float, hue: float = 0, hue_spread: float = 1
) -> tuple[int, ...]:
    hue = (hue + hue_spread * (rng.uniform() - 0.5)) % 1
    saturation = rng.uniform(0.2, 0.9)
    brightness = rng.uniform(darkest, brightest)
    return tuple(round(255 * share) for share in colorsys.hsv_to_rgb(hue, saturation, brightness))


def _annotation(shape: _Shape) -> dict[str, Any]:
    encoded = rle.encode(np.asfortranarray(shape.visible, np.uint8))
    return {
        "category_id": shape.category_id,
        "bbox": rle.toBbox(encoded).tolist(),
        "area": int(shape.visible.sum()),
        "iscrowd": 0,
        "segmentation": {"size": encoded["size"], "counts": encoded["counts"].decode()},
    }
