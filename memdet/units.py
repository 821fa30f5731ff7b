"""Sizes, times and memory settings, as users write and read them."""

import math
import re

from memdet.errors import ConfigError

KIB, MIB, GIB = 2**10, 2**20, 2**30
MOST_PASSES_LISTED = 4
UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": KIB, "mib": MIB, "gib": GIB}


def parse_size(text: str | int) -> int:
    """Return the bytes in a size such as `9GiB` or `500 MB`. A bare number counts bytes."""
    match = re.fullmatch(r"(?P<number>\d+\.?\d*|\.\d+)\s*(?P<unit>[kmg]i?b|b)?", str(text).strip().lower())
    size_bytes = 0
    if match:
        size_bytes = int(float(match["number"]) * UNITS[match["unit"] or "b"])
    if size_bytes < KIB:  # `9` surely meant gigabytes, and a guess would hide the slip
        raise ConfigError(f"'{text}' is not a memory size. Give a number with its unit, such as 9GiB or 500MiB.")
    return size_bytes


def format_size(size_bytes: float) -> str:
    if abs(size_bytes) >= GIB:
        return f"{size_bytes / GIB:.2f} GiB"
    return f"{size_bytes / MIB:.1f} MiB"


def format_duration(seconds: float) -> str:
    """Write a time with two or three digits, as in "38 ms", "1.4 s", "12 min" or "3.5 h"."""
    if seconds < 0.9995:
        number, unit = 1000 * seconds, "ms"
    elif seconds < 100:
        number, unit = seconds, "s"
    elif seconds < 100 * 60:
        number, unit = seconds / 60, "min"
    else:
        number, unit = seconds / 3600, "h"
    if number < 9.95:
        return f"{number:.1f} {unit}"
    return f"{number:,.0f} {unit}"


def format_passes(images: int, micro_batch_size: int, ranks: int = 1, unit: str = "GPU") -> str:
    """Say how a step is split, as in "8 images in passes of 3, 3 and 2"."""
    share = math.ceil(images / ranks)
    full_passes, rest = divmod(share, micro_batch_size)
    if share <= micro_batch_size:
        passes = "one pass"
    elif not rest:
        passes = f"{full_passes} passes of {micro_batch_size}"
    elif full_passes <= MOST_PASSES_LISTED:
        sizes = ", ".join([str(micro_batch_size)] * full_passes)
        passes = f"passes of {sizes} and {rest}"
    else:
        passes = f"{full_passes} passes of {micro_batch_size} and one of {rest}"

    step = "1 image" if images == 1 else f"{images} images"
    if ranks == 1:
        return f"{step} in {passes}"
    if images % ranks:
        return f"{step}: up to {share} on each of {ranks} {unit}s, in {passes}"
    return f"{step}: {share} on each of {ranks} {unit}s, in {passes}"


def format_settings(
    micro_batch_size: int, checkpointing: str | int, optimizer_state: str = "fp32", offload_gradients: bool = False
) -> str:
    """Put memory settings into words: "one image at a time, with 21 blocks recomputed and the ... state in RAM"."""
    images = "one image" if micro_batch_size == 1 else f"{micro_batch_size} images"
    savings = []
    if checkpointing == "full":
        savings.append("everything recomputed")
    elif checkpointing == 1:
        savings.append("1 block recomputed")
    elif checkpointing not in ("none", 0):
        savings.append(f"{checkpointing} blocks recomputed")
    if optimizer_state != "fp32":
        savings.append(format_state(optimizer_state, offload_gradients))
    if not savings:
        return f"{images} at a time"
    return f"{images} at a time, with {' and '.join(savings)}"


def format_state(optimizer_state: str, offload_gradients: bool = False) -> str:
    """Say how the optimizer's state is kept, as in "the optimizer's state in RAM"."""
    if optimizer_state == "8bit":
        return "the optimizer's state in 8 bits"
    if optimizer_state != "host":
        return "the optimizer's state beside the model"
    if offload_gradients:
        return "the optimizer's state and the gradients in RAM"
    return "the optimizer's state in RAM"


def round_up(size: int, multiple: int) -> int:
    """Return the least multiple that is at least `size`."""
    return size + -size % multiple
