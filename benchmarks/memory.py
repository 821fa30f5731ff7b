"""Predicted peak memory against its targets, beside detectron2's where MEMDET_DETECTRON2_SOURCE is set.

python benchmarks/memory.py figures     one 1024² image, 128 objects, bf16
python benchmarks/memory.py published   detectron2's six ViTDet models against their published memory
python benchmarks/memory.py profiler    traces against PyTorch's profiler, on real CPU steps
"""

import argparse
import sys
from pathlib import Path

from memdet.execution import DeviceProfile, MemorySettings
from memdet.memory.cards import Card
from memdet.planner.tiers import preset_costs
from memdet.units import GIB, MIB

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import detectron2_source
from profiled_steps import profiled_peak_bytes

TARGET = Card("", 24 * GIB).target()
OBJECTS, EVERYTHING = 128, 99
LEANEST = MemorySettings(1, EVERYTHING, "host", offload_gradients=True)
# Preset, settings, detectron2's config, and the target in GiB.
FIGURES: list[tuple[str, MemorySettings, str, float]] = [
    ("vitdet_b", MemorySettings(), "mask_rcnn_vitdet_b_100ep", 5.0),
    ("vitdet_b", MemorySettings(1, EVERYTHING), "mask_rcnn_vitdet_b_100ep", 2.7),
    ("vitdet_l", MemorySettings(1, EVERYTHING), "mask_rcnn_vitdet_l_100ep", 6.4),
    ("cascade_vitdet_h", MemorySettings(1, EVERYTHING, "8bit"), "cascade_mask_rcnn_vitdet_h_75ep", 8.2),
    ("vitdet_b", LEANEST, "mask_rcnn_vitdet_b_100ep", 1.2),
    ("cascade_vitdet_h", LEANEST, "cascade_mask_rcnn_vitdet_h_75ep", 4.0),
]
CROWD, CROWD_TARGET_GIB = 3000, 0.5
PROFILED = [
    ("demo", 128, MemorySettings(4)),
    ("demo", 256, MemorySettings(2, EVERYTHING)),
    ("vitdet_s", 224, MemorySettings(2, 6)),
    ("vitdet_b", 256, MemorySettings(1)),
    ("yolos_tiny", 320, MemorySettings(2)),
    ("yolos_tiny", 512, MemorySettings(1, EVERYTHING)),
    ("yolos_small", 320, MemorySettings(1, 6)),
]


def ours_gib(preset: str, memory: MemorySettings, objects: int = OBJECTS) -> float:
    return preset_costs(preset, TARGET, objects).trace(memory).peak_allocated_bytes / GIB


def theirs_gib(config: str, recomputed: int, objects: int = OBJECTS) -> float:
    """With fp32 state, and only the blocks recomputed: all that detectron2 offers."""
    if not detectron2_source.source():
        return float("nan")
    found = detectron2_source.estimate_vitdet(config, 1, objects, bool(recomputed), precision="bf16", gpu=24)
    return found.peak_allocated_bytes / GIB


def figures() -> None:
    print(f"{'peak allocated GiB':<46}detectron2  memdet  target")
    for preset, memory, config, target_gib in FIGURES:
        label = f"{preset}, {'all' if memory.recomputed else 'nothing'} recomputed, {memory.optimizer_state} state"
        ours, theirs = ours_gib(preset, memory), theirs_gib(config, memory.recomputed)
        print(f"{label:<46}{theirs:>10.2f}{ours:>8.2f}{target_gib:>8}", flush=True)
    preset, config = FIGURES[0][0], FIGURES[0][2]
    for recomputed in (0, EVERYTHING):
        label = f"added by {CROWD} objects, {'all' if recomputed else 'nothing'} recomputed"
        ours = ours_gib(preset, MemorySettings(1, recomputed), CROWD) - ours_gib(preset, MemorySettings(1, recomputed))
        theirs = theirs_gib(config, recomputed, CROWD) - theirs_gib(config, recomputed)
        print(f"{label:<46}{theirs:>10.2f}{ours:>8.2f}{CROWD_TARGET_GIB:>8}", flush=True)


def published() -> None:
    for config, published_gib in detectron2_source.PUBLISHED_GIB.items():
        gib = detectron2_source.estimate_vitdet(config, **detectron2_source.PUBLISHED_RUN).peak_allocated_bytes / GIB
        print(f"{config:<36} published {published_gib}, predicted {gib:.2f} ({gib / published_gib - 1:+.1%})")


def profiler() -> None:
    for preset, image_size, memory in PROFILED:
        costs = preset_costs(preset, DeviceProfile(), overrides={"train.image_size": image_size})
        traced, real = costs.trace(memory).step_bytes / MIB, profiled_peak_bytes(costs.job, memory) / MIB
        print(f"{preset} at {image_size}, {memory}: {traced:.1f} against {real:.1f} MiB ({traced / real - 1:+.1%})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (figures, published, profiler)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts, default="figures")
    name = parser.parse_args().part
    if name == "published" and not detectron2_source.source():
        print(f"Skipped: set {detectron2_source.VARIABLE} to a checkout of detectron2's main branch.")
    else:
        parts[name]()
