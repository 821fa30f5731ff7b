"""Peak RAM and CPU time of scoring, and of the report's analysis, on generated labels of LVIS's size."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

from memdet.evaluation.analysis import summarise
from memdet.evaluation.scoring import score
from memdet.report.sections import evaluation_section
from memdet.structures import Instances

OBJECTS, DETECTIONS = 12, 100  # in each image


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024  # Linux counts KiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--classes", type=int, default=1203)
    arguments = parser.parse_args()
    rng, names = np.random.default_rng(0), [f"class {index}" for index in range(arguments.classes)]
    records, predictions = [], []
    for index in range(arguments.images):
        corners = rng.uniform(0, 300, (DETECTIONS, 2))
        boxes = np.hstack([corners, corners + rng.uniform(8, 180, (DETECTIONS, 2))]).astype(np.float32)
        classes = rng.integers(len(names), size=DETECTIONS)
        labels = [{"bbox": (boxes[at] + 2).tolist(), "category_id": int(classes[at])} for at in range(OBJECTS)]
        records.append({"file_name": f"{index}.jpg", "height": 480, "width": 640, "annotations": labels})
        predictions.append(Instances(boxes, classes, np.sort(rng.random(DETECTIONS, np.float32))[::-1]))

    before_mib, start = peak_mib(), time.process_time()
    evaluation = score(records, names, predictions, masks=False)
    evaluation_section(
        lambda kind, number: Path(f"{kind}_{number}.jpg"), names, summarise(1, evaluation, records, predictions)
    )
    print(f"{peak_mib()} MiB at the peak, {before_mib} before scoring; {time.process_time() - start:.0f} s of CPU time")


if __name__ == "__main__":
    main()
