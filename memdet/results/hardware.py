"""Where a trained model runs, and in what precision."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from memdet.errors import InputError
from memdet.execution import Target

NATIVE_BF16 = (8, 0)


def choose_device(name: str) -> torch.device:
    parts = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(name))
    if parts is None:
        raise InputError(f"The device must be auto, cpu, cuda or cuda:N, not '{name}'.")
    if parts[0] == "cpu" or (parts[0] == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(parts[1] or 0)
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        raise InputError(f"The device is {name}, but PyTorch finds no such GPU. `memdet doctor` says why.")
    return torch.device("cuda", index)


def target_for(device: torch.device, amp: Mapping[str, Any]) -> Target:
    """On a GPU, take the precision that the run's `train.amp` gives there, so that scores come out as in training."""
    if device.type == "cpu":
        return Target()  # half precision is up to a hundred times slower here
    capability = torch.cuda.get_device_capability(device)
    if amp.get("enabled") is False:
        return Target("cuda", capability)
    use_bf16 = capability >= NATIVE_BF16 and amp.get("dtype") != "fp16"
    return Target("cuda", capability, precision="bf16" if use_bf16 else "fp16")
