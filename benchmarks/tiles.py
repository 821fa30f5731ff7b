"""Tiles: accuracy on stitched sheets, supervision's slicer, memory by image size, and the loader's speed.

    python benchmarks/tiles.py [accuracy] [slicer] [memory] [loading] [--datasets NAME ...] [--seeds N ...]
                               [--keep FOLDER]

The datasets come from MEMDET_TEST_DATA, and `slicer` needs supervision. Times are the process's CPU time on one thread.
"""

import argparse
import json
import os
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

import memdet
from memdet.config.selection import Selection
from memdet.data.annotations.masks import crop_to_rle
from memdet.data.augmentation.views import View, render
from memdet.data.prepare import prepare_data
from memdet.evaluation.scoring import score
from memdet.jobs.build import open_job
from memdet.jobs.resolve import resolve
from memdet.memory.limit import MemoryMeter
from memdet.models import build_model
from memdet.structures import EncodedMasks, Instances, MaskCrop
from memdet.units import format_size

COLUMNS = 6  # and as many rows


@dataclass(frozen=True)
class Trial:
    cell: int  # every image's long side, and the tiles'
    image_size: int
    steps: int


TRIALS = {"bccd": Trial(640, 128, 400), "nuclei": Trial(256, 128, 400)}


def source(name: str) -> Path:
    return Path(os.environ["MEMDET_TEST_DATA"], name)


def write_sheets(name: str, folder: Path, columns: int) -> Path:
    """Write a dataset's train and val images, all at one long side, in sheets of up to `columns` squared."""
    data, cell = prepare_data(source(name)), TRIALS[name].cell
    for split in ("train", "val"):
        records, images, objects = data.splits[split], [], list[dict[str, Any]]()
        (folder / split).mkdir(parents=True, exist_ok=True)
        for first in range(0, len(records), columns**2):
            parts = []
            for record in records[first : first + columns**2]:
                size = record["height"], record["width"]
                view = View((0, 0, *size[::-1]), *(round(side * cell / max(size)) for side in size))
                parts.append(render(record, view, masks=data.has_masks))
            step_y, step_x = np.max([part.image.shape[1:] for part in parts], 0).tolist()
            height, width = step_y * -(-len(parts) // columns), step_x * min(len(parts), columns)
            sheet = Image.new("RGB", (width, height))
            for at, part in enumerate(parts):
                left, top = at % columns * step_x, at // columns * step_y
                sheet.paste(Image.fromarray(part.image.transpose(1, 2, 0)), (left, top))
                for index, (x0, y0, x1, y1) in enumerate(part.instances.boxes.tolist()):
                    item = {
                        "id": len(objects) + 1,
                        "image_id": first,
                        "category_id": int(part.instances.classes[index]) + 1,
                    }
                    objects.append(item | {"bbox": [x0 + left, y0 + top, x1 - x0, y1 - y0]})
                    if part.instances.mask_crops and (mask := part.instances.mask_crops[index]):
                        moved = MaskCrop(mask.left + left, mask.top + top, mask.pixels)
                        objects[-1]["segmentation"] = crop_to_rle(moved, height, width)
            sheet.save(folder / split / f"{first}.png", compress_level=1)
            images.append({"id": first, "file_name": f"{first}.png", "height": height, "width": width})
        categories = [{"id": number, "name": name} for number, name in enumerate(data.classes, 1)]
        content = {"images": images, "annotations": objects, "categories": categories}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(content))
    return folder


def trained(name: str, kind: str, seed: int, folder: Path) -> Any:
    """Train on `single` images or on `sheets`, unless that run is there already."""
    trial, data = TRIALS[name], folder / f"{name}-{kind}"
    if not data.exists():
        write_sheets(name, data, COLUMNS if kind == "sheets" else 1)
    keys: dict[str, Any] = {"image_size": trial.image_size, "max_iter": trial.steps, "eval_period": 0, "log_period": 50}
    keys |= {"tile_size": trial.cell if kind == "sheets" else None, "seed": seed, "device": "cpu"}
    keys["output_dir"] = f"{data}-run-{seed}"
    overrides = {f"train.{key}": value for key, value in keys.items()}
    return memdet.train("vitdet_s", data=data, overrides=overrides, resume=True)


def show(label: str, scores: dict[str, Any], *more: str) -> None:
    print(f"= {label}:", *(f"{key} {scores[key]:.1f}" for key in scores if key.endswith("/AP")), *more, flush=True)


def accuracy(folder: Path, options: argparse.Namespace) -> None:
    for name, seed, kind in product(options.datasets, options.seeds, ("sheets", "single")):
        show(f"{name}, seed {seed}, {kind}", trained(name, kind, seed, folder).scores)


def slicer(folder: Path, options: argparse.Namespace) -> None:
    """Both sides go from the same decoded sheets to merged detections. The slicer's callback is memdet's model."""
    import supervision as sv

    for name in options.datasets:
        run, cell = trained(name, "sheets", options.seeds[0], folder), TRIALS[name].cell
        data = prepare_data(folder / f"{name}-sheets")
        records, masks = data.splits["val"], data.has_masks
        sheets = [memdet.read_image(path) for path in records.file_names]
        tiled, whole = (memdet.Detector.load(run, device="cpu", tile_size=size) for size in (None, 0))
        passes: list[int] = []
        for detector in (tiled, whole):
            model: Any = detector.model
            model.backbone.register_forward_hook(lambda *_, passes=passes: passes.append(1))

        def callback(pixels: Any, detector: Any = whole) -> Any:
            found = detector.predict(pixels, 0).detections
            if not found:
                return sv.Detections.empty()
            boxes, scores, classes = map(np.array, zip(*((d.box, d.score, d.class_id) for d in found), strict=True))
            masks = np.array([item.mask_pixels() for item in found]) if found[0].mask else None
            return sv.Detections(boxes, masks, scores, classes)

        ways: dict[str, Any] = {
            "memdet": lambda pixels, detector=tiled: next(detector.predictor.run([(None, lambda: pixels)]))
        }
        for label, overlap in {"its default overlap": 100, "an overlap of 20%": cell // 5}.items():
            ways[f"InferenceSlicer, {label}"] = sv.InferenceSlicer(callback, cell, overlap, compact_masks=masks)
        for label, way in ways.items():
            passes.clear()
            start = time.process_time()
            results = [way(pixels) for pixels in sheets]
            seconds = time.process_time() - start
            found = [each.prediction if label == "memdet" else as_prediction(each) for each in results]
            most = max(len(each.scores) for each in found)
            scores = score(records, data.classes, found, max_detections=most, masks=masks).scores
            show(f"{name}, {label}", scores, f"{seconds:.1f} s, {len(passes)} windows")


def as_prediction(found: Any) -> Instances:
    order, masks = np.argsort(-found.confidence, kind="stable"), None
    if found.mask is not None:
        masks = EncodedMasks(
            crop_to_rle(MaskCrop(0, 0, found.mask[at]), *found.mask.shape[1:]) for at in order.tolist()
        )
    return Instances(found.xyxy[order], found.class_id[order], found.confidence[order], masks)


def write_photos(folder: Path, width: int, height: int, count: int) -> Path:
    """JPEGs that are filled with bottles' photographs, with a box of 24 pixels in each 200 by 200."""
    folder.mkdir(exist_ok=True)
    photos, sheet = sorted(source("bottles").rglob("*.jpg")), Image.new("RGB", (width, height))
    step_x, step_y = Image.open(photos[0]).size
    for at, corner in enumerate(np.mgrid[:width:step_x, :height:step_y].reshape(2, -1).T.tolist()):
        sheet.paste(Image.open(photos[at % len(photos)]).resize((step_x, step_y)), tuple(corner))
    corners = np.mgrid[: width - 24 : 200, : height - 24 : 200].reshape(2, -1).T.tolist()
    images = [{"id": at, "file_name": f"{at}.jpg", "width": width, "height": height} for at in range(count)]
    for image in images:
        sheet.save(folder / str(image["file_name"]), quality=95)
    objects = [{"image_id": at, "category_id": 1, "bbox": [*xy, 24, 24]} for at in range(count) for xy in corners]
    content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "thing"}]}
    (folder / "labels.json").write_text(json.dumps(content))
    return folder


def memory(folder: Path, _: argparse.Namespace) -> None:
    """The plan for a card, and a small model's live tensors as it predicts on the CPU, four tiles at a time."""
    keys = {"width": 32, "depth": 1, "heads": 2, "channels": 16, "box_convs": 0, "box_fcs": [32], "masks": False}
    model = build_model("vitdet", keys | {"num_classes": 1, "image_size": 128, "post_nms_topk": [99, 99]})
    for width, height in ((2450, 1650), (6000, 4000), (17320, 11550)):
        data = write_photos(folder / f"photos-{width}", width, height, 1)
        plan = memdet.plan("vitdet_b", gpu=12, data=data, overrides=["dataloader.train.num_workers=4"])
        detector, peak = memdet.Detector(model, ["thing"], device="cpu", tile_size=1024), 0
        real = type(model).detect

        def detect(*arguments: Any, real: Any = real) -> Any:
            nonlocal peak
            with MemoryMeter(torch.device("cpu"), 1 << 40, model.parameters) as meter:
                found = real(model, *arguments)
                peak = max(peak, meter.take_peaks()["peak_memory_bytes"])
            return found

        model.detect = detect  # type: ignore[method-assign, assignment]
        count = len(detector.predict(data / "0.jpg", 0, batch_size=4).detections)
        print(
            f"= {width * height / 1e6:.0f} MP: tiles of {plan.tile_size}, predicted peak on the card",
            f"{format_size(plan.peak_reserved_bytes)}, planned RAM {format_size(plan.host_ram_bytes)};",
            f"the small model's tensors {format_size(peak)}, for {count} detections",
            flush=True,
        )


def loading(folder: Path, _: argparse.Namespace) -> None:
    """An epoch of eight 24-megapixel JPEGs, with no workers."""
    data = write_photos(folder / "photos", 6000, 4000, 8)
    print(f"= Each JPEG has {format_size((data / '0.jpg').stat().st_size)}.")
    overrides = ["dataloader.train.num_workers=0", "dataloader.dataset.val_fraction=0"]
    job = open_job(resolve(Selection("vitdet_b", data=data, overrides=overrides), "plan"))
    process, tiles, growth = psutil.Process(), 0, 0
    before, start = process.memory_info().rss, time.process_time()
    with closing(job.batches(0, torch.device("cpu"))) as batches:
        for batch in islice(batches, round(job.steps_per_epoch or 1)):
            tiles, growth = tiles + len(batch), max(growth, process.memory_info().rss - before)
    print(
        f"= Tiles of {job.settings.tile_size}: {tiles / (time.process_time() - start):.1f} a second;",
        f"RAM between steps grew by {format_size(growth)}, planned {format_size(sum(job.loading_bytes()))}",
        flush=True,
    )


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, slicer, memory, loading)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--datasets", nargs="+", default=list(TRIALS), choices=TRIALS)
    parser.add_argument("--seeds", nargs="+", default=[0, 1], type=int, help="the slicer takes the first")
    parser.add_argument("--keep", type=Path, help="keep the data and the runs here, and use those that are there")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.parts:
            parts[name](folder, arguments)


if __name__ == "__main__":
    main()
