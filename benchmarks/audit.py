"""Plant mistakes in a dataset's labels, train on them, and see how many `memdet audit` and cleanlab rank first.

    python benchmarks/audit.py DATASET --size PIXELS --steps N --keep FOLDER [--seed N]

A step whose result is in FOLDER already is not done again, so the ranking can be tried without the model. The peer
needs `pip install cleanlab`.
"""

import argparse
import copy
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

import memdet
from memdet.data.prepare import prepare_data
from memdet.evaluation.audit import KINDS as KIND_TITLES
from memdet.evaluation.disagreements import find_disagreements
from memdet.evaluation.scoring import ground_truth
from memdet.structures import Instances

Record = dict[str, Any]

KINDS = tuple(KIND_TITLES)
PLANTED_SHARE = 0.1  # of each split's images. Each gets one mistake, and the kinds take turns.
LOOSE_IOU = (0.35, 0.6)  # of a loose box with the right one
MOST_SPURIOUS_IOU = 0.15  # of a label on nothing with any true label
ATTEMPTS = 1000
# The settings that cleanlab is tried with. Its defaults are 0.5, 0.95 and equal weights.
CLEANLAB_LOW_THRESHOLDS = (0.3, 0.5, 0.7)
CLEANLAB_HIGH_THRESHOLDS = (0.3, 0.5, 0.7, 0.8, 0.95)
CLEANLAB_WEIGHTS = ((1, 1, 1), (0, 1, 1), (1, 0, 1), (1, 1, 0))  # of overlooked, badly located and swapped boxes


def iou(box: list[float], others: list[list[float]]) -> np.ndarray:
    corners = np.array([box, *others], float)
    corners[:, 2:] -= corners[:, :2]
    return coco_mask.iou(corners[:1], corners[1:], [0] * len(others))[0]


def loosened(box: list[float], record: Record, rng: np.random.Generator) -> list[float] | None:
    """Move each side by itself, mostly outwards, as a hurried hand does."""
    sides = np.array([box[2] - box[0], box[3] - box[1]] * 2)
    limits = [record["width"], record["height"]] * 2
    for _ in range(ATTEMPTS):
        outwards = rng.uniform(-0.2, 0.6, 4) * sides * [-1, -1, 1, 1]
        moved = np.clip(box + outwards, 0, limits).tolist()
        if LOOSE_IOU[0] <= iou(moved, [box])[0] <= LOOSE_IOU[1]:
            return moved
    return None


def on_nothing(box: list[float], record: Record, rng: np.random.Generator) -> list[float] | None:
    """Find a place for a box of this size where nothing is labelled."""
    size = np.array([box[2] - box[0], box[3] - box[1]])
    room = np.array([record["width"], record["height"]]) - size
    labelled = [each["bbox"] for each in record["annotations"]]
    for _ in range(ATTEMPTS):
        corner = rng.uniform(0, 1, 2) * room
        moved = [*corner.tolist(), *(corner + size).tolist()]
        if iou(moved, labelled).max() <= MOST_SPURIOUS_IOU:
            return moved
    return None


def plant_one(record: Record, kind: str, class_count: int, rng: np.random.Generator) -> list[float] | None:
    """Change one label of `record`. Return the box of the mistake, or None if this image has no room for one."""
    annotations = record["annotations"]
    chosen = annotations[rng.integers(len(annotations))]
    if kind == "wrong-class":
        chosen["category_id"] = int((chosen["category_id"] + rng.integers(1, class_count)) % class_count)
        return chosen["bbox"]
    if kind == "missing":
        annotations.remove(chosen)
        return chosen["bbox"]
    if kind == "spurious":
        box = on_nothing(chosen["bbox"], record, rng)
        if box:
            annotations.append(chosen | {"bbox": box})
        return box
    box = loosened(chosen["bbox"], record, rng)
    if box:
        chosen["bbox"] = box
    return box


def plant(
    splits: dict[str, list[Record]], class_count: int, seed: int, share: float = PLANTED_SHARE
) -> tuple[dict[str, list[Record]], list[dict[str, Any]]]:
    """Return a copy of the records with mistakes in `share` of each split's images, and a list of those mistakes."""
    rng = np.random.default_rng(seed)
    splits = copy.deepcopy(splits)
    mistakes: list[dict[str, Any]] = []
    for split, records in splits.items():
        wanted = len(mistakes) + round(share * len(records))
        for index in rng.permutation(len(records)):
            record = records[index]
            if len(mistakes) == wanted:
                break
            if not record["annotations"]:
                continue
            kind = KINDS[len(mistakes) % len(KINDS)]
            box = plant_one(record, kind, class_count, rng)
            if box:
                mistakes.append({"split": split, "file": Path(record["file_name"]).name, "kind": kind, "box": box})
    return splits, mistakes


def write_coco(folder: Path, records: list[Record], classes: list[str]) -> None:
    folder.mkdir(parents=True)
    images = []
    annotations: list[Record] = []
    for image_id, record in enumerate(records, 1):
        name = Path(record["file_name"]).name
        shutil.copyfile(record["file_name"], folder / name)
        images.append({"id": image_id, "file_name": name, "height": record["height"], "width": record["width"]})
        for each in record["annotations"]:
            x0, y0, x1, y1 = each["bbox"]
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": each["category_id"] + 1}
            annotations.append(ids | {"bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": 0})
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "_annotations.coco.json").write_text(json.dumps(content), encoding="utf-8")


def predict(run: Path, data: Path, file: Path) -> None:
    """Keep the detections of every image by its name, so that a ranking can be tried without the model."""
    detector = memdet.Detector.load(run)
    detections = {}
    for result in detector.predict_all(data, threshold=0):
        rows = np.column_stack([result.boxes, result.scores, result.classes])  # (detections, 6)
        detections[Path(str(result.file)).name] = rows.round(4).tolist()
    file.write_text(json.dumps(detections), encoding="utf-8")


def as_instances(rows: list[list[float]]) -> Instances:
    table = np.array(rows, np.float64).reshape(-1, 6)
    return Instances(boxes=table[:, :4], classes=table[:, 5].astype(np.int64), scores=table[:, 4])


def memdet_ranking(records: list[Record], predictions: list[Instances], class_count: int) -> np.ndarray:
    """Return each image's score, which is that of its likeliest mistake."""
    scores = np.zeros(len(records))
    for each in find_disagreements([ground_truth(record) for record in records], predictions, class_count):
        scores[each.image] = max(scores[each.image], each.score)
    return scores


def cleanlab_ranking(records: list[Record], predictions: list[Instances], class_count: int) -> np.ndarray:
    from cleanlab.object_detection.rank import get_label_quality_scores

    return 1 - get_label_quality_scores(*cleanlab_inputs(records, predictions, class_count), verbose=False)


def cleanlab_inputs(records: list[Record], predictions: list[Instances], class_count: int) -> tuple[list, list]:
    """Return the labels, and for each image a table of detections for each class."""
    labels = []
    for truth in map(ground_truth, records):
        labels.append({"bboxes": truth.boxes.astype(np.float32), "labels": truth.classes})
    by_class = []
    for found in predictions:
        rows = np.column_stack([found.boxes, found.scores]).astype(np.float32)
        tables = np.empty(class_count, object)
        for class_id in range(class_count):
            tables[class_id] = rows[found.classes == class_id]
        by_class.append(tables)
    return labels, by_class


def rescaled(records: list[Record], predictions: list[Instances], class_count: int) -> list[Instances]:
    """Raise each class's usual score to 1, much as memdet's ranking does."""
    label_counts = Counter(each["category_id"] for record in records for each in record["annotations"])
    everything = Instances.cat(predictions)
    usual_scores = np.ones(class_count)
    for class_id, count in label_counts.items():
        usual_scores[class_id] = np.median(np.sort(everything.scores[everything.classes == class_id])[-count:])
    return [replace(found, scores=np.minimum(found.scores / usual_scores[found.classes], 1)) for found in predictions]


def cleanlab_variants(records: list[Record], predictions: list[Instances], class_count: int) -> Iterator[np.ndarray]:
    """Yield cleanlab's rankings under many settings. By default it trusts only scores that a short run never gives."""
    from cleanlab.object_detection import rank

    for detections in (predictions, rescaled(records, predictions, class_count)):
        confident = [found.above(min(CLEANLAB_LOW_THRESHOLDS)) for found in detections]  # no setting uses the others
        labels, by_class = cleanlab_inputs(records, confident, class_count)
        overlaps = rank._get_valid_inputs_for_compute_scores(rank.ALPHA, labels, by_class)  # slow, so made only once

        def log_quality(compute: Callable[..., Any], overlaps: Any = overlaps, **threshold: float) -> np.ndarray:
            return np.log(
                rank.TINY_VALUE + rank.pool_box_scores_per_image(compute(auxiliary_inputs=overlaps, **threshold))
            )

        badly_located = []
        for low in CLEANLAB_LOW_THRESHOLDS:
            badly_located.append(log_quality(rank.compute_badloc_box_scores, low_probability_threshold=low))
        for high in CLEANLAB_HIGH_THRESHOLDS:
            overlooked = log_quality(rank.compute_overlooked_box_scores, high_probability_threshold=high)
            swapped = log_quality(rank.compute_swap_box_scores, high_probability_threshold=high)
            for located, weights in product(badly_located, CLEANLAB_WEIGHTS):
                yield -np.average([overlooked, located, swapped], axis=0, weights=weights)  # as cleanlab joins them


def compare(
    splits: dict[str, list[Record]], mistakes: list[dict[str, Any]], detections: dict[str, Any], class_count: int
) -> None:
    """Print how many of the top-ranked images hold a mistake. As many are taken as have one."""
    records = [record for split in splits.values() for record in split]
    split_names = np.array([name for name, split in splits.items() for _ in split])
    names = [Path(record["file_name"]).name for record in records]
    predictions = [as_instances(detections[name]) for name in names]
    kind_by_name = {mistake["file"]: mistake["kind"] for mistake in mistakes}
    kinds = np.array([kind_by_name.get(name, "") for name in names])
    is_planted = kinds != ""
    parts = {"all": np.ones(len(names), bool), "trained on": split_names == "train", "unseen": split_names != "train"}

    def worst_first(scores: np.ndarray) -> np.ndarray:
        return np.argsort(-scores, kind="stable")

    def hits(order: np.ndarray) -> int:
        return int(is_planted[order[: is_planted.sum()]].sum())

    # The best variant is chosen with the answers at hand, which is in cleanlab's favour.
    variants = [worst_first(scores) for scores in cleanlab_variants(records, predictions, class_count)]
    orders = {
        "memdet": worst_first(memdet_ranking(records, predictions, class_count)),
        "cleanlab": worst_first(cleanlab_ranking(records, predictions, class_count)),
        f"cleanlab, the best of {len(variants)} settings": max(variants, key=hits),
    }
    for title, order in orders.items():
        figures = []
        for part, is_in_part in parts.items():
            count = is_planted[is_in_part].sum()
            if count:
                top = order[is_in_part[order]][:count]
                figures.append(f"{part} {is_planted[top].sum()}/{count} ({is_planted[top].mean():.0%})")
        top = order[: is_planted.sum()]
        first_half = top[: len(top) // 2]
        figures.append(f"first half of the top {is_planted[first_half].sum()}/{len(first_half)}")
        by_kind = ", ".join(f"{kind} {(kinds[top] == kind).sum()}/{(kinds == kind).sum()}" for kind in KINDS)
        print(f"  {title}: {', '.join(figures)}; {by_kind}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, help="a dataset whose images all have different names")
    parser.add_argument("--size", type=int, required=True, help="the input size")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument(
        "--keep", type=Path, required=True, help="a folder for the planted data, the run and detections"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the planting. Use another folder for each.")
    options = parser.parse_args()
    planted_data, run, detections_file = (options.keep / name for name in ("data", "run", "detections.json"))

    data = prepare_data(options.dataset)
    class_count = len(data.classes)
    clean = {split: list(records) for split, records in data.splits.items()}
    splits, mistakes = plant(clean, class_count, options.seed)
    if not planted_data.exists():
        for split, records in splits.items():
            write_coco(planted_data / split, records, data.classes)
    if not run.exists():
        overrides = {"train.image_size": options.size, "train.max_iter": options.steps, "train.eval_period": 0}
        memdet.train("vitdet_s", data=planted_data, output=run, overrides=overrides)
    if not detections_file.exists():
        predict(run, planted_data, detections_file)
    detections = json.loads(detections_file.read_bytes())

    print("A mistake in a tenth of the images of every split:")
    compare(splits, mistakes, detections, class_count)
    # The model never saw the labels of the other splits, so those can be planted anew without training again.
    print("Each kind of mistake in a tenth of the unseen images:")
    unseen = {split: records for split, records in clean.items() if split != "train"}
    compare(*plant(unseen, class_count, options.seed, len(KINDS) * PLANTED_SHARE), detections, class_count)


if __name__ == "__main__":
    main()
