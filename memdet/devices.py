"""Where a model runs, in what precision, and why PyTorch cannot use a card that is there."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml
import torch

from memdet.errors import ConfigError, InputError, MemdetError
from memdet.execution import Attention, DeviceProfile, Precision
from memdet.pinning import check_pinning

NATIVE_BF16 = (8, 0)
# Turing cards without tensor cores (GTX 16xx, Quadro T, MX): their fp16 convolutions give NaN (pytorch 58123, 77955).
BROKEN_FP16 = re.compile(r"\b(GTX ?16\d\d|T\d{3,4}|MX ?[45]\d0)\b", re.IGNORECASE)
# CUDA 13 wheels start at Turing; CUDA 12.6 wheels go back to Maxwell and stop before the RTX 50 cards.
OLDEST_IN_CUDA_13 = (7, 5)
ROCM_NOTE = "Plans are made for NVIDIA cards. On ROCm a plan is only a first guess, and recovery does the rest."


class DriverCard(NamedTuple):
    """A card as NVIDIA's driver reports it."""

    name: str
    capability: tuple[int, int]
    free_bytes: int


def find_device(name: str) -> torch.device:
    """Return the device that a name stands for, without starting it."""
    parts = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(name))
    if parts is None:
        raise InputError(f"The device must be auto, cpu, cuda or cuda:N, not '{name}'.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(parts[1] or 0)
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        raise InputError(f"The device is {name}, but PyTorch finds no such GPU. `memdet doctor` says why.")
    return torch.device("cuda", index)


def choose_device(name: str, local_rank: int = 0, local_size: int = 1) -> torch.device:
    """Find this process's device, make it the current one, and check that PyTorch can run on it."""
    device = find_device(name)
    if device.type == "cpu":
        return device
    if local_size > 1:
        if name not in ("auto", "cuda"):
            raise ConfigError(f"train.device={name} is one GPU. To choose several, set CUDA_VISIBLE_DEVICES.")
        found = torch.cuda.device_count()
        if local_size > found:
            raise ConfigError(f"{local_size} GPUs are asked for, and PyTorch finds {found}. Lower --num-gpus.")
        device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    problem = diagnose()
    if problem:
        raise MemdetError(problem)
    _use_prebuilt_kernels()
    check_pinning()
    return device


def best_precision(card_name: str, capability: tuple[int, int]) -> Precision:
    """Return the precision in which a card trains fastest, of those that work on it."""
    if capability >= NATIVE_BF16:
        return "bf16"
    if BROKEN_FP16.search(card_name):
        return "fp32"
    return "fp16"


def precision_for(best: Precision | None, enabled: bool | None, dtype: Any) -> Precision:
    """Apply `train.amp` to a card whose best precision is `best`, or with None to the CPU.

    For `enabled` and `dtype`, None stands for `auto`.
    """
    if enabled is False:
        return "fp32"
    if dtype == "bf16" and best not in (None, "bf16"):
        raise ConfigError("train.amp.dtype is bf16, which this card lacks. Set it to auto.")
    if dtype:
        return dtype
    if best:
        return best
    return "bf16" if enabled else "fp32"


def training_target(
    device: torch.device, enabled: bool | None = None, dtype: str | None = None, attention: Attention = "auto"
) -> DeviceProfile:
    """Return the target of a device in this machine, under `train.amp` and `train.attention`."""
    if device.type == "cpu":
        return DeviceProfile(precision=precision_for(None, enabled, dtype), attention=attention)
    capability = torch.cuda.get_device_capability(device)
    best = best_precision(torch.cuda.get_device_name(device), capability)
    return DeviceProfile("cuda", capability, precision=precision_for(best, enabled, dtype), attention=attention)


def target_for(device: torch.device, amp: Mapping[str, Any], trained_on: str | None = None) -> DeviceProfile:
    """Return the target for prediction: a stored run's `train.amp`, as far as it suits this device."""
    chosen = {key: value for key, value in amp.items() if value != "auto"}
    enabled = chosen.get("enabled")
    dtype = chosen.get("dtype")
    if device.type == "cpu" and trained_on != "cpu":
        enabled = False  # half precision can be a hundred times slower here, so a GPU's choice does not carry over
    if device.type == "cuda" and training_target(device).precision != "bf16":
        dtype = None  # an older card has only one precision that works
    return training_target(device, enabled, dtype)


def diagnose() -> str | None:
    """Return the problem and its fix, or None if PyTorch can run on the current card."""
    if torch.cuda.is_available():
        return _missing_kernels()
    cards = list(driver_cards().values())
    if cards:
        return _unusable_card(cards[0])
    if torch.version.hip:
        return "This PyTorch is built for ROCm and finds no AMD card, so runs use the CPU. Check the amdgpu driver."
    problem = "No NVIDIA driver reports a card, so runs use the CPU. If you have one, install its driver."
    if not torch.version.cuda:
        problem += f" This PyTorch is also CPU-only. {_reinstall(OLDEST_IN_CUDA_13)}"
    return problem


def _missing_kernels() -> str | None:
    capability = torch.cuda.get_device_capability()
    architectures = torch.cuda.get_arch_list()
    if torch.version.hip or has_kernels_for(capability, architectures):
        return None
    return (
        f"This PyTorch has no kernels for the {torch.cuda.get_device_name()}; it was built for "
        f"{', '.join(architectures)}. {_reinstall(capability)}"
    )


def _unusable_card(card: DriverCard) -> str:
    if not torch.version.cuda:
        build = "built for ROCm" if torch.version.hip else "CPU-only, as PyPI's wheel for Windows is"
        return f"This PyTorch is {build}, and cannot use the {card.name}. {_reinstall(card.capability)}"
    return (
        f"The driver reports the {card.name}, but PyTorch, built for CUDA {torch.version.cuda}, cannot open it. "
        "Update the NVIDIA driver, and check that CUDA_VISIBLE_DEVICES does not hide the card."
    )


def unused_card_warning(name: str, device: torch.device) -> str | None:
    """Say why `auto` came to the CPU on a machine that has a card."""
    if name == "auto" and device.type == "cpu" and driver_cards():
        return diagnose()
    return None


def has_kernels_for(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Binary kernels run on later cards of their major version, and PTX (`compute_`) on all later cards."""
    for architecture in architectures:
        parts = re.match(r"(?P<form>sm|compute)_(?P<major>\d+)(?P<minor>\d)", architecture)
        if parts is None:
            continue
        built_for = int(parts["major"]), int(parts["minor"])
        is_same_major = built_for[0] == capability[0]
        if built_for <= capability and (is_same_major or parts["form"] == "compute"):
            return True
    return not architectures  # a build that lists none is given the benefit of the doubt


def driver_cards() -> dict[str, DriverCard]:
    """Return the cards that NVIDIA's driver reports, by UUID, whether or not PyTorch can use them."""
    cards = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                cards[pynvml.nvmlDeviceGetUUID(handle)] = DriverCard(
                    name=pynvml.nvmlDeviceGetName(handle),
                    capability=pynvml.nvmlDeviceGetCudaComputeCapability(handle),
                    free_bytes=pynvml.nvmlDeviceGetMemoryInfo(handle).free,
                )
        finally:
            pynvml.nvmlShutdown()
    return cards


def _use_prebuilt_kernels() -> None:
    """Later releases of PyTorch send a few operators, such as a `bmm` of inner size 1, to Triton, which needs gcc."""
    python_native = getattr(torch.backends, "python_native", None)
    if python_native:
        python_native.triton.disable()


def _reinstall(capability: tuple[int, int]) -> str:
    build = "cu130" if capability >= OLDEST_IN_CUDA_13 else "cu126"
    return (
        "To use the card, run:\n  pip uninstall -y torch torchvision\n"
        f"  pip install torch torchvision --index-url https://download.pytorch.org/whl/{build}"
    )
