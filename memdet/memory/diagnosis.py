"""Why PyTorch cannot use this machine's card, and what would mend that."""

import re

import torch

from memdet.memory.cards import Card, driver_cards

# CUDA 13 wheels start at Turing; CUDA 12.6 wheels go back to Maxwell and stop before the RTX 50 cards.
OLDEST_IN_CUDA_13 = (7, 5)


def diagnose() -> str | None:
    """Return the problem and its fix, or None if PyTorch can run on the card."""
    if torch.cuda.is_available():
        capability = torch.cuda.get_device_capability()
        if has_kernels_for(capability, torch.cuda.get_arch_list()):
            return None
        name, built_for = torch.cuda.get_device_name(), ", ".join(torch.cuda.get_arch_list())
        return f"This PyTorch has no kernels for the {name}; it was built for {built_for}. {_reinstall(capability)}"
    cards = driver_cards()
    if not cards:
        cpu_only = "" if torch.version.cuda else f" This PyTorch is also CPU-only. {_reinstall(OLDEST_IN_CUDA_13)}"
        return f"No NVIDIA driver reports a card, so runs use the CPU. If you have one, install its driver.{cpu_only}"
    return _unused(cards[0])


def has_kernels_for(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Binary kernels run on later cards of their major version, and PTX (`compute_`) on all later cards."""
    for architecture in architectures:
        if parts := re.match(r"(sm|compute)_(\d+)(\d)", architecture):
            built = int(parts[2]), int(parts[3])
            if built <= capability and (parts[1] == "compute" or built[0] == capability[0]):
                return True
    return not architectures


def _unused(card: Card) -> str:
    if not torch.version.cuda:
        return (
            f"This PyTorch is CPU-only, as PyPI's wheel for Windows is, and cannot use the {card.name}. "
            f"{_reinstall(card.capability)}"
        )
    return (
        f"The driver reports the {card.name}, but PyTorch, built for CUDA {torch.version.cuda}, cannot open it. "
        "Update the NVIDIA driver, and check that CUDA_VISIBLE_DEVICES does not hide the card."
    )


def _reinstall(capability: tuple[int, int]) -> str:
    build = "cu130" if capability >= OLDEST_IN_CUDA_13 else "cu126"
    return (
        "To use the card, run:\n  pip uninstall -y torch torchvision\n"
        f"  pip install torch torchvision --index-url https://download.pytorch.org/whl/{build}"
    )
