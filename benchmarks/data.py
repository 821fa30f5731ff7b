"""Loading labels against pycocotools, growth with the data, host RAM with workers, and the search for look-alikes.

python benchmarks/data.py [load] [growth] [workers] [search] [copies]

All data is generated, except that `copies` takes the photos in each folder under MEMDET_TEST_DATA.
"""

import argparse
import io
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, redirect_stdout
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from memdet.data.annotations.records import Records, Texts, join_records
from memdet.data.checks.scan import survey_images
from memdet.data.datasets.catalog import load_dataset, read_dataset, register_dataset
from memdet.data.images.thumbnails import COLOUR_SIDE, GREY_SIDE, Thumbnail
from memdet.data.loading.loader import train_batches
from memdet.data.splits.holdout import hold_out
from memdet.data.splits.lookalikes import Looks, find_look_alikes, group_look_alikes
from memdet.data.transforms import ScaleJitter

IMAGES, OBJECTS_PER_IMAGE, CLASSES = 120_000, 7.5, 80
WIDTH, HEIGHT = 640, 480
POLYGON_POINTS = 24
DISTINCT_SHAPES = 997
MIB = 1 << 20
COPIED_SHARE = 0.05
COPYING = ((1.0, 75), (1.0, 30), (0.5, 60), (0.25, 60))  # scale, and JPEG quality


def shapes(masks: str) -> list[dict[str, Any]]:
    rng, entries = np.random.default_rng(0), []
    turns = np.linspace(0, 2 * np.pi, POLYGON_POINTS, endpoint=False)
    for _ in range(DISTINCT_SHAPES):
        centre, radii = rng.uniform(100, 380, 2), rng.uniform(4, 90, 2)
        outline = (centre + radii * np.stack([np.cos(turns), np.sin(turns)], 1)).round(2).ravel().tolist()
        entry = {"bbox": [*(centre - radii).round(2), *(2 * radii).round(2)], "area": np.pi * radii.prod()}
        if masks == "polygons":
            entry["segmentation"] = [outline]
        elif masks == "RLE":
            [rle] = coco_mask.frPyObjects([outline], HEIGHT, WIDTH)
            entry["segmentation"] = {"size": rle["size"], "counts": rle["counts"].decode()}
        entries.append(entry | {"category_id": int(rng.integers(CLASSES)) + 1, "iscrowd": 0})
    return entries


def write_images(folder: Path, count: int) -> None:
    """Give every name a real image, as hard links to a few: NTFS allows a file 1,023."""
    folder.mkdir(parents=True)
    photo = Image.effect_noise((WIDTH // 8, HEIGHT // 8), 60).resize((WIDTH, HEIGHT)).convert("RGB")
    for number in range(count):
        if number % 1000:
            os.link(folder / f"{number - number % 1000:012}.jpg", folder / f"{number:012}.jpg")
        else:
            photo.save(folder / f"{number:012}.jpg")


def write_coco(root: Path, images: int, masks: str) -> Path:
    path = root / f"coco{images}" / f"{masks}.json"
    if path.exists():
        return path
    if not path.parent.exists():
        write_images(path.parent / "images", images)
    texts = [json.dumps(entry)[1:] for entry in shapes(masks)]
    owners = np.random.default_rng(0).integers(images, size=int(images * OBJECTS_PER_IMAGE)).tolist()
    head = {
        "images": [{"id": n, "file_name": f"{n:012}.jpg", "width": WIDTH, "height": HEIGHT} for n in range(images)],
        "categories": [{"id": n + 1, "name": f"class {n}"} for n in range(CLASSES)],
    }
    with path.open("w", encoding="utf-8") as file:
        file.write(json.dumps(head)[:-1] + ', "annotations": [')
        for n, owner in enumerate(owners):
            file.write(f'{", " * (n > 0)}{{"id": {n + 1}, "image_id": {owner}, {texts[n % len(texts)]}')
        file.write("]}")
    return path


def write_per_image(root: Path, images: int, format: str) -> Path:
    boxes = [(10 * n, 20 * n, 10 * n + 64, 20 * n + 48) for n in range(8)]
    if format == "voc":
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        objects = "".join(f"<object><name>a</name><bndbox>{corners.format(*box)}</bndbox></object>" for box in boxes)
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        suffix, text = "xml", f"<annotation>{size}{objects}</annotation>"
    elif format == "yolo":
        suffix, text = "txt", "".join(f"0 {(x + 32) / WIDTH} {(y + 24) / HEIGHT} 0.1 0.1\n" for x, y, _, _ in boxes)
    else:
        drawn = [{"label": "a", "shape_type": "rectangle", "points": [box[:2], box[2:]]} for box in boxes]
        suffix, text = "json", json.dumps({"shapes": drawn, "imageWidth": WIDTH, "imageHeight": HEIGHT})
    folder = root / f"{format}{images}"
    if folder.exists():
        return folder
    write_images(folder, images)
    for number in range(images):
        (folder / f"{number:012}.{suffix}").write_text(text, encoding="utf-8")
    return folder


def peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def measure_load(load: Callable[[str], Any], path: Path) -> tuple[float, float]:
    """Return the seconds that loading takes, and the MiB that it adds at its peak."""
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    with redirect_stdout(io.StringIO()):
        _kept = load(str(path))  # freeing it is not part of loading
    return time.perf_counter() - start, (peak_bytes() - before) / MIB


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def median_loads(jobs: list[tuple[Callable[[str], Any], Path]], repeats: int) -> Any:
    return np.median([[in_new_process(measure_load, *job) for job in jobs] for _ in range(repeats)], axis=0)


def load(root: Path, repeats: int) -> None:
    for masks in ("boxes", "polygons", "RLE"):
        path = write_coco(root, IMAGES, masks)
        ours, theirs = median_loads([(load_dataset, path), (COCO, path)], repeats)
        print(
            f"{masks}, {path.stat().st_size / MIB:.0f} MiB: memdet {ours[0]:.1f} s, {ours[1]:.0f} MiB; "
            f"pycocotools {theirs[0]:.1f} s, {theirs[1]:.0f} MiB; time ratio {ours[0] / theirs[0]:.2f}"
        )


def growth(root: Path, repeats: int) -> None:
    for format in ("coco", "voc", "yolo", "labelme"):
        counts = (IMAGES // 10, IMAGES) if format == "coco" else (IMAGES // 100, IMAGES // 10)
        paths = [write_coco(root, n, "boxes") if format == "coco" else write_per_image(root, n, format) for n in counts]
        small, large = median_loads([(load_dataset, path) for path in paths], repeats)
        print(
            f"{format}, {counts[0]:,} to {counts[1]:,} images: {small[0]:.2f} to {large[0]:.2f} s "
            f"(x{large[0] / small[0]:.1f}), {small[1]:.0f} to {large[1]:.0f} MiB (x{large[1] / small[1]:.1f})"
        )


def measure_workers(path: Path, method: str) -> list[tuple[int, int]]:
    """Return the private MiB of the training process and of its larger worker, as images go by."""
    records, readings = load_dataset(path).splits["train"], []
    options: dict[str, Any] = {"num_workers": 2, "multiprocessing_context": method}
    with closing(
        train_batches(records, ScaleJitter(128), total_batch_size=20, seed=0, masks=True, **options)
    ) as stream:
        for _ in range(3):
            for _batch in islice(stream, 50):
                pass
            workers = [psutil.Process(child.pid).memory_full_info().uss for child in multiprocessing.active_children()]
            readings.append((psutil.Process().memory_full_info().uss // MIB, max(workers) // MIB))
    return readings


def workers(root: Path, repeats: int) -> None:
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        for images in (IMAGES // 100, IMAGES):
            readings = in_new_process(measure_workers, write_coco(root, images, "boxes"), method)
            print(f"{method}, {images:,} images: (main, worker) MiB after 1,000, 2,000 and 3,000 samples: {readings}")


def records_of(paths: list[str], sizes: Any, boxes: Any) -> Records:
    """Give each image one box. `sizes` are heights and widths."""
    rows = [
        {"file_name": path, "height": height, "width": width, "annotations": [{"bbox": box, "category_id": 0}]}
        for path, (height, width), box in zip(paths, sizes, boxes, strict=True)
    ]
    for row in rows:
        row["annotations"][0]["bbox_mode"] = 0
    register_dataset("benchmark", lambda: rows, classes=["object"])
    return load_dataset("benchmark").splits["train"]


def generated_thumbnails(kind: str, count: int) -> tuple[Records, dict[str, Thumbnail]]:
    """The last COPIED_SHARE of the images are copies of the first, with the noise of saving again."""
    rng, copied = np.random.default_rng(0), int(COPIED_SHARE * count)
    coarse = rng.integers(40, 215, (count if kind == "photos" else 1, 8, 8), np.uint8)
    grey = np.broadcast_to(coarse.repeat(4, 1).repeat(4, 2), (count, GREY_SIDE, GREY_SIDE)).copy()
    corners = rng.integers(0, GREY_SIDE - 4, (count, 3, 2))
    if kind == "one scene":
        corners[:] = corners[0]
    for image, places in zip(grey, corners.tolist(), strict=True):  # three objects of 4 x 4 cells
        for x, y in places:
            image[y : y + 4, x : x + 4] = 10
    grey[-copied:], corners[-copied:] = grey[:copied], corners[:copied]
    grey += rng.integers(0, 3, grey.shape, np.uint8)

    paths = [os.path.abspath(f"IMG_{number:06}.jpg") for number in range(count)]
    boxes = np.hstack([corners[:, 0], corners[:, 0] + 4]) * HEIGHT / GREY_SIDE
    colour = bytes(2 * COLOUR_SIDE**2)
    thumbnails = {
        path: Thumbnail(image.tobytes(), colour, HEIGHT, path.encode()) for path, image in zip(paths, grey, strict=True)
    }
    return records_of(paths, [(HEIGHT, HEIGHT)] * count, boxes.tolist()), thumbnails


def search(root: Path, repeats: int) -> None:
    """The whole hold-out from thumbnails on, in seconds of CPU time. Decoding the images comes on top."""
    for kind in ("photos", "fixed camera", "one scene"):
        for count in (10_000, 100_000):
            records, thumbnails = generated_thumbnails(kind, count)
            times = []
            for _ in range(repeats):
                start = time.process_time()
                looks = Looks.of([records], thumbnails)
                hold_out(records, 0.2, looks)
                times.append(time.process_time() - start)
            groups, copied = group_look_alikes(looks), int(COPIED_SHARE * count)
            found = (groups[:copied] == groups[-copied:]).mean()
            print(
                f"{kind}, {count:,} images: {np.median(times):.1f} s, {len(np.unique(groups)):,} groups, "
                f"{found:.1%} of the copies found"
            )


def copies(root: Path, repeats: int) -> None:
    """Which real photos are taken for copies of each other, and how many true copies of them are found."""
    for name in ("bccd", "bottles", "hit-uav", "microcontrollers", "nuclei"):
        dataset = read_dataset(Path(os.environ["MEMDET_TEST_DATA"], name))
        start = time.process_time()
        survey = survey_images(dataset)
        milliseconds = 1000 * (time.process_time() - start) / len(survey.thumbnails)
        photos = join_records(list(survey.dataset.splits.values()))
        looks, originals = Looks.of([photos], survey.thumbnails), np.arange(len(photos))
        print(f"{name}: {len(photos)} images, {milliseconds:.1f} ms each to decode")
        for first, second in find_look_alikes(looks, originals, originals).tolist():
            if first < second:
                print(f"  alike: {Path(photos.file_name(first)).name} {Path(photos.file_name(second)).name}")

        for scale, quality in COPYING:
            paths = [str(root / f"copy{number}.jpg") for number in originals]
            for original, path in zip(photos.file_names, paths, strict=True):
                with Image.open(original) as photo:
                    size = round(scale * photo.width), round(scale * photo.height)
                    photo.convert("RGB").resize(size).save(path, quality=quality)
            renamed = dict(zip(photos.file_names, paths, strict=True))
            stored = [photos.columns.file_names[row] for row in range(len(photos.columns.sizes))]
            copied = photos.with_columns(file_names=Texts.of([renamed[path] for path in stored]))
            thumbnails = survey_images(replace(dataset, splits={"train": copied})).thumbnails
            both = Looks.of([photos, copied], {**survey.thumbnails, **thumbnails})
            pairs = find_look_alikes(both, originals + len(photos), originals)
            found = (pairs[:, 0] - len(photos) == pairs[:, 1]).sum()
            print(f"  at scale {scale} and quality {quality}: {found} copies found")


def main() -> None:
    parts = {part.__name__: part for part in (load, growth, workers, search, copies)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the generated data here, which takes about 1 GiB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts:
            parts[name](arguments.folder or Path(scratch), arguments.repeats)


if __name__ == "__main__":
    main()
