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
    name: str
    capability: tuple[int, int]
    free_bytes: int


def find_device(name: str) -> torch.device:
    """Return the device that a name stands for, without starting it."""
    parts = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(name))
    if parts is None:
        raise InputError(f"The device must be auto, cpu, cuda or cuda:N, not '{name}'.")
    if parts[0] == "cpu" or (parts[0] == "auto" and not torch.cuda.is_available()):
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
        if local_size > (found := torch.cuda.device_count()):
            raise ConfigError(f"{local_size} GPUs are asked for, and PyTorch finds {found}. Lower --num-gpus.")
        device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    if problem := diagnose():
        raise MemdetError(problem)
    _use_prebuilt_kernels()
    check_pinning()
    return device


def best_precision(card_name: str, capability: tuple[int, int]) -> Precision:
    return "bf16" if capability >= NATIVE_BF16 else "fp32" if BROKEN_FP16.search(card_name) else "fp16"


def precision_for(best: Precision | None, enabled: bool | None, dtype: Any) -> Precision:
    """Apply `train.amp`, with None for `auto`, to a card with this best precision, or with None to the CPU."""
    if enabled is False:
        return "fp32"
    if dtype == "bf16" and best not in (None, "bf16"):
        raise ConfigError("train.amp.dtype is bf16, which this card lacks. Use auto.")
    return dtype or best or ("bf16" if enabled else "fp32")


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
    enabled, dtype = (None if amp.get(key) == "auto" else amp.get(key) for key in ("enabled", "dtype"))
    if device.type == "cpu":
        # Half precision can be a hundred times slower here, so what was chosen for a GPU does not carry over.
        return training_target(device, enabled if trained_on == "cpu" else False, dtype)
    return training_target(device, enabled, dtype if training_target(device).precision == "bf16" else None)


def diagnose() -> str | None:
    """Return the problem and its fix, or None if PyTorch can run on the current card."""
    if torch.cuda.is_available():
        capability, architectures = torch.cuda.get_device_capability(), torch.cuda.get_arch_list()
        if torch.version.hip or has_kernels_for(capability, architectures):
            return None
        name, built_for = torch.cuda.get_device_name(), ", ".join(architectures)
        return f"This PyTorch has no kernels for the {name}; it was built for {built_for}. {_reinstall(capability)}"
    card = next(iter(driver_cards().values()), None)
    if card is None and torch.version.hip:
        return "This PyTorch is built for ROCm and finds no AMD card, so runs use the CPU. Check the amdgpu driver."
    if card is None:
        cpu_only = "" if torch.version.cuda else f" This PyTorch is also CPU-only. {_reinstall(OLDEST_IN_CUDA_13)}"
        return f"No NVIDIA driver reports a card, so runs use the CPU. If you have one, install its driver.{cpu_only}"
    if not torch.version.cuda:
        build = "built for ROCm" if torch.version.hip else "CPU-only, as PyPI's wheel for Windows is"
        return f"This PyTorch is {build}, and cannot use the {card.name}. {_reinstall(card.capability)}"
    return (
        f"The driver reports the {card.name}, but PyTorch, built for CUDA {torch.version.cuda}, cannot open it. "
        "Update the NVIDIA driver, and check that CUDA_VISIBLE_DEVICES does not hide the card."
    )


def unused_card_warning(name: str, device: torch.device) -> str | None:
    """Say why `auto` came to the CPU on a machine that has a card."""
    return diagnose() if name == "auto" and device.type == "cpu" and driver_cards() else None


def has_kernels_for(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Binary kernels run on later cards of their major version, and PTX (`compute_`) on all later cards."""
    for architecture in architectures:
        if parts := re.match(r"(sm|compute)_(\d+)(\d)", architecture):
            built = int(parts[2]), int(parts[3])
            if built <= capability and (parts[1] == "compute" or built[0] == capability[0]):
                return True
    return not architectures


def driver_cards() -> dict[str, DriverCard]:
    """Return the cards that NVIDIA's driver reports, by UUID, whether or not PyTorch can use them."""
    cards = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
                name, memory = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle)
                capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
                cards[pynvml.nvmlDeviceGetUUID(handle)] = DriverCard(name, capability, memory.free)
        finally:
            pynvml.nvmlShutdown()
    return cards


def _use_prebuilt_kernels() -> None:
    """Later releases of PyTorch send a few operators, such as a `bmm` of inner size 1, to Triton, which needs gcc."""
    if python_native := getattr(torch.backends, "python_native", None):
        python_native.triton.disable()


def _reinstall(capability: tuple[int, int]) -> str:
    build = "cu130" if capability >= OLDEST_IN_CUDA_13 else "cu126"
    return (
        "To use the card, run:\n  pip uninstall -y torch torchvision\n"
        f"  pip install torch torchvision --index-url https://download.pytorch.org/whl/{build}"
    )
