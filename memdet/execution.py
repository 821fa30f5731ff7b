"""How a pass through a model is carried out. Nothing here changes the recipe."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Precision = Literal["fp32", "bf16", "fp16"]
OptimizerState = Literal["fp32", "host", "8bit"]
Attention = Literal["auto", "triton", "folded", "chunked"]
System = Literal["linux", "windows"]
Result = TypeVar("Result")
StaticFunction = Callable[..., Sequence[Tensor]]  # of an Execution and some tensors

THIS_SYSTEM: System = "windows" if sys.platform == "win32" else "linux"
MOST_COMPILATIONS = 64  # of one function, which all blocks share; shapes beyond that run as they are written
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# How to count the FLOPs of the operators that models define. They do not go into PyTorch's own table, since importing
# that warns where there is no Triton.
OWN_FLOP_FORMULAS: dict[Any, Callable[..., int]] = {}


class KernelError(RuntimeError):
    """A Triton kernel could not be built or launched."""


@dataclass(frozen=True)
class DeviceProfile:
    """The machine whose kernels to choose.

    Models read this and never a tensor's device, so a CPU can follow the branch that a card would take.
    """

    device: Literal["cpu", "cuda"] = "cpu"
    capability: tuple[int, int] = (0, 0)  # CUDA compute capability
    system: System = THIS_SYSTEM
    precision: Precision = "fp32"
    attention: Attention = "folded"  # `auto` runs and is planned as `folded`, the costlier, until a self-check decides
    compiled: bool = False  # never in a plan, which follows the operators as they are written

    def kernel(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Return a block's function as training runs it. Evaluation has too many shapes to be worth compiling."""
        if self.compiled and torch.is_grad_enabled():
            return _compiled(function)
        return function

    def autocast(self, device: torch.device, cache: bool = False) -> torch.autocast:
        """Return the autocast context for tensors that really live on `device`."""
        if self.precision == "fp32":
            return torch.autocast(device.type, enabled=False, cache_enabled=cache)
        return torch.autocast(device.type, DTYPES[self.precision], cache_enabled=cache)

    def fallback(self, error: Exception) -> "tuple[DeviceProfile, str] | None":
        """Return the target for another try after an error other than running out of memory, and a note, if any."""
        if isinstance(error, KernelError) and self.attention == "triton":
            note = f"The Triton kernel failed, so attention takes the folded form: {error}"
            return replace(self, attention="folded"), note
        if self.compiled:  # the compiler's errors are of any type. One that is not its own comes again without it.
            cause = str(error).strip().partition("\n")[0]
            return replace(self, compiled=False), f"torch.compile failed, so the run goes on without: {cause}"
        return None


@dataclass(frozen=True)
class MemorySettings:
    """The settings that decide what a step costs in memory and time. Only `8bit` state changes what it learns."""

    micro_batch_size: int = 1  # the images in one pass through the model
    recomputed: int = 0  # how many of the model's `recomputable()` parts, counted from the first
    optimizer_state: OptimizerState = "fp32"
    offload_gradients: bool = False  # with `host` state, accumulate them there too
    cuda_graphs: bool = False


@dataclass(frozen=True)
class Execution:
    """What a model needs to know for one pass."""

    target: DeviceProfile = DeviceProfile()
    recompute: frozenset[str] = frozenset()  # the parts that keep no activations, and run again in backward
    # Hold every size that depends on values at its cap, as a trained model can: for plans and probes.
    worst_case: bool = False
    # Set where the run uses CUDA graphs. It takes over the call of `static`.
    replay: "Callable[[StaticFunction, Execution, Sequence[Tensor]], Sequence[Tensor]] | None" = None

    def autocast(self, device: torch.device) -> torch.autocast:
        """Return the target's autocast context, casting each weight once where backward would keep the copy anyway."""
        return self.target.autocast(device, cache=torch.is_grad_enabled() and not self.recompute)

    def run(self, part: str, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call one named part of a model, which must draw no random numbers, recomputing it in backward if asked."""
        if part in self.recompute and torch.is_grad_enabled():
            return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
        return function(*arguments)

    def static(self, function: StaticFunction, *inputs: Tensor) -> Sequence[Tensor]:
        """Call the part of a training pass that a CUDA graph can replay, as `function(execution, *inputs)`.

        What it launches must follow from the inputs' shapes alone. So it reads no value, uploads nothing and draws no
        random numbers, and its weights are those of the model's `static_module`.
        """
        if self.replay:
            return self.replay(function, self, inputs)
        return function(self, *inputs)


@cache
def _compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    with_higher_limit = torch._dynamo.config.patch(recompile_limit=MOST_COMPILATIONS)
    return with_higher_limit(torch.compile(function))
