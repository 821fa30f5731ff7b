"""How a pass through a model is carried out. Nothing here changes the recipe."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

Precision = Literal["fp32", "bf16", "fp16"]
OptimizerState = Literal["fp32", "8bit"]
System = Literal["linux", "windows"]
Result = TypeVar("Result")

THIS_SYSTEM: System = "windows" if sys.platform == "win32" else "linux"
MOST_COMPILATIONS = 64  # of one function, which all blocks share; shapes beyond that run as they are written
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Target:
    """The machine whose kernels to choose.

    Models read this and never a tensor's device, so a CPU can follow the branch that a card would take.
    """

    device: Literal["cpu", "cuda"] = "cpu"
    capability: tuple[int, int] = (0, 0)  # CUDA compute capability
    system: System = THIS_SYSTEM
    precision: Precision = "fp32"
    attention: Literal["fused", "chunked"] = "fused"
    compiled: bool = False  # never in a plan, which follows the operators as they are written

    def kernel(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Return a block's function as training runs it. Evaluation has too many shapes to be worth compiling."""
        return _compiled(function) if self.compiled and torch.is_grad_enabled() else function

    def autocast(self, device: torch.device) -> torch.autocast:
        """Return the autocast context for tensors that really live on `device`."""
        half = self.precision != "fp32"
        # The cache would keep a half copy of every weight alive, even across recomputed blocks.
        return torch.autocast(device.type, DTYPES[self.precision] if half else None, enabled=half, cache_enabled=False)


@dataclass(frozen=True)
class MemorySettings:
    """The settings that decide what a step costs."""

    micro_batch_size: int = 1
    recomputed: int = 0  # how many of the model's `recomputable()` parts, counted from the first
    optimizer_state: OptimizerState = "fp32"


@dataclass(frozen=True)
class Execution:
    """What a model needs to know for one pass."""

    target: Target = Target()
    recompute: frozenset[str] = frozenset()
    # Hold every size that depends on values at its cap, as a trained model can: for plans and probes.
    worst_case: bool = False

    def run(self, part: str, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call one named part of a model, which must draw no random numbers, recomputing it in backward if asked."""
        if part in self.recompute and torch.is_grad_enabled():
            return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
        return function(*arguments)


@cache
def _compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    return torch._dynamo.config.patch(recompile_limit=MOST_COMPILATIONS)(torch.compile(function))
