"""Real training runs through the command line, with their time, peak RAM and scores.

python benchmarks/training.py demo bccd vitdet_b yolos_base
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ONLY_STEPS = ["--batch-size", "1", "train.max_iter=2", "train.log_period=1"]
FEW_OF_BCCD = "five images of bccd"  # a large model would take longer to score its validation split than to step
# Each is a dataset's folder under MEMDET_TEST_DATA, and the arguments of `memdet train`.
RUNS = {
    "demo": (None, []),
    "bccd": ("bccd", ["--preset", "vitdet_s", "train.image_size=256", "train.epochs=3", "train.eval_period=0"]),
    "vitdet_b": (FEW_OF_BCCD, ["--preset", "vitdet_b", "--weights", "backbone", *ONLY_STEPS]),
    "yolos_base": (FEW_OF_BCCD, ["--preset", "yolos_base", "--weights", "facebook/vit-mae-base", *ONLY_STEPS]),
}


def measure(arguments: list[str], folder: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "memdet", "train", *arguments, f"train.output_dir={folder}"]
    started, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(command) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(process.returncode)
    seconds = time.perf_counter() - started
    lines = [json.loads(line) for line in (folder / "metrics.json").read_text(encoding="utf-8").splitlines()]
    step_seconds = [line["time"] for line in lines if "time" in line][1:]  # the first step warms up
    scores = {name: score for name, score in lines[-1].items() if name.endswith(("/AP", "/AP50"))}
    cost = {"seconds": seconds, "step_seconds": sum(step_seconds) / len(step_seconds), "ram_gib": peak_bytes / 2**30}
    return cost | scores


def folder_of(dataset: str, scratch: Path) -> Path:
    root = Path(os.environ["MEMDET_TEST_DATA"])
    if dataset != FEW_OF_BCCD:
        return root / dataset
    (few := scratch / "few").mkdir(exist_ok=True)
    for pattern in ("*.jpg", "*.xml"):
        for path in sorted((root / "bccd").rglob(pattern))[:5]:
            shutil.copyfile(path, few / path.name)
    return few


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.runs:
            dataset, arguments = RUNS[name]
            data = ["--data", str(folder_of(dataset, Path(scratch)))] if dataset else []
            figures = measure([*data, *arguments], Path(options.keep or scratch, name))
            print(name, "  ".join(f"{key} {value:.2f}" for key, value in figures.items() if value is not None))


if __name__ == "__main__":
    main()
