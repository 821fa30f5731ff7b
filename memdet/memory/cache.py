"""Footprints kept on disk, under a key that changes with anything that could change them."""

import hashlib
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
import torchvision
from torch import nn

from memdet.files import cache_folder, write_text
from memdet.memory.footprint import Footprint


def fingerprint(model: nn.Module) -> str:
    """Describe the code that a trace of `model` runs, and its parameters."""
    files = set(Path(__file__).parents[1].rglob("*.py"))
    for name in {type(module).__module__ for module in model.modules()}:
        if file := getattr(sys.modules.get(name), "__file__", None):
            files.add(Path(file))
    digest = hashlib.sha256(f"{torch.__version__} {torchvision.__version__}".encode())
    for path in sorted(filter(Path.is_file, files)):
        digest.update(path.read_bytes())
    for name, parameter in model.named_parameters():
        digest.update(f"{name} {parameter.shape} {parameter.dtype} {parameter.requires_grad}".encode())
    return digest.hexdigest()


def cached(key: object, trace: Callable[[], Footprint]) -> Footprint:
    """Return the footprint stored under `repr(key)`, or trace it. A damaged or read-only cache only costs time."""
    path = cache_folder() / "plans" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, TypeError):
        return Footprint(**json.loads(path.read_text(encoding="utf-8")))
    footprint = trace()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(asdict(footprint)))
    return footprint
