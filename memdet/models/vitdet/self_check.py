"""Trying the forms of attention on the device at hand, and choosing one."""

import logging
import os
import shutil
import sysconfig
import time
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from memdet.execution import DTYPES, Attention, DeviceProfile
from memdet.models.vitdet.attention import windowed_attention

# Of a result's largest value. Rounding stays well below these, and a wrong kernel lands far above.
TOLERANCE = {"fp32": 5e-3, "fp16": 2e-2, "bf16": 1e-1}
NEGLIGIBLE = 0.01  # with one key, the tables' gradient is nothing but rounding
TRITON_CAPABILITY = (8, 0)  # Triton 3.3 dropped the tensor cores of older cards
TIMED_PASSES = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttentionShape:
    """A block's attention over one image. The defaults are a global block of ViTDet-B at 1024 pixels."""

    grid: tuple[int, int] = (64, 64)
    window: int = 0
    heads: int = 12
    head_width: int = 64
    class_token: bool = False


@dataclass(frozen=True)
class SelfCheck:
    name: Attention
    passed: bool
    error: float | None = None  # the largest against the chunked form, as a share of the result's largest value
    times: dict[str, float] = field(default_factory=dict)  # seconds for a pass through each shape, by form
    reason: str = ""  # why it did not pass


VITDET_B = AttentionShape(), AttentionShape(window=14)


def self_checks(
    target: DeviceProfile, device: torch.device, shapes: Collection[AttentionShape] = VITDET_B, training: bool = True
) -> list[SelfCheck]:
    """Try the Triton kernel and the folded form, best first. Running out of memory is the only failure that raises.

    Unless the target names it, the Triton kernel must also be the faster of the two.
    """
    folded = _check_folded(target, device, shapes, training)
    return [_check_triton(target, device, shapes, training, "folded" if folded.passed else "chunked"), folded]


def checked_attention(
    target: DeviceProfile, device: torch.device, shapes: Collection[AttentionShape], training: bool = True
) -> DeviceProfile:
    """Return the target with the form that it names, or the best one for `auto`, and say why if that does not work."""
    if target.attention == "chunked" or not shapes:
        return target
    if target.attention == "triton" or (target.attention == "auto" and target.device == "cuda"):
        checks = self_checks(target, device, shapes, training)
    else:
        checks = [_check_folded(target, device, shapes, training)]
    taken: Attention = next((check.name for check in checks if check.passed), "chunked")
    for check in checks:
        if check.passed:
            break
        level = logging.INFO if (target.attention, taken) == ("auto", "folded") else logging.WARNING
        log.log(level, f"Attention takes the {taken} form, not the {check.name} one: {check.reason}.")
    return replace(target, attention=taken)


def attention_pass(
    shape: AttentionShape, target: DeviceProfile, device: torch.device, training: bool = True, images: int = 1
) -> Callable[[], list[Tensor]]:
    """Return a function that gives the output, and in training the gradients, for the same random inputs each time."""
    generator, width = torch.Generator().manual_seed(0), shape.heads * shape.head_width
    tokens = shape.class_token + shape.grid[0] * shape.grid[1]
    sizes = [(images, tokens, 3 * width), (images, tokens, width), (3 * width,)]
    sizes += [(2 * (shape.window or side) - 1, shape.head_width) for side in shape.grid]
    drawn = (torch.randn(size, generator=generator, dtype=torch.float32) for size in sizes)
    qkv, upstream, padding, *tables = (tensor.to(device) for tensor in drawn)
    qkv, upstream = qkv.to(DTYPES[target.precision]), upstream.to(DTYPES[target.precision])
    rows, columns = (table / shape.head_width**0.5 for table in tables)  # biases as large as the products
    inputs = [tensor.requires_grad_(training) for tensor in (qkv, rows, columns, padding)]

    def run() -> list[Tensor]:
        with torch.enable_grad(), target.autocast(device):  # or a Triton kernel that fails would hand over unseen
            mixed = windowed_attention(qkv, shape.grid, shape.heads, (rows, columns), shape.window, padding, target)
        gradients = torch.autograd.grad(mixed, inputs, upstream, allow_unused=True) if training else ()
        return [mixed.detach(), *(gradient for gradient in gradients if gradient is not None)]

    return run


def least_seconds(run: Callable[[], object], device: torch.device, repeats: int = TIMED_PASSES) -> float:
    """Return the best of several times, which leaves out the first call's costs and other programs' work."""
    synchronize, times = torch.get_device_module(device).synchronize, []
    for _ in range(1 + repeats):
        synchronize(device)
        started = time.perf_counter()
        run()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def _check_folded(
    target: DeviceProfile, device: torch.device, shapes: Collection[AttentionShape], training: bool
) -> SelfCheck:
    # Which fused kernel accepts it depends on the sides of what attends together, not on how many do.
    grids = {AttentionShape((s.window, s.window) if s.window else s.grid, 0, 2, s.head_width) for s in shapes}
    with warnings.catch_warnings(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        warnings.simplefilter("ignore")  # each kernel explains its refusal
        return _compared(replace(target, attention="folded"), device, grids, training)


def _check_triton(
    target: DeviceProfile, device: torch.device, shapes: Collection[AttentionShape], training: bool, rival: Attention
) -> SelfCheck:
    if reason := _triton_obstacle(target, device):
        return SelfCheck("triton", False, reason=reason)
    # One build serves every grid, so the hardest is tried, and small: windows of several tiles, which overhang.
    hardest = {replace(shape, grid=(9, 12), window=10, heads=2) for shape in shapes}
    check = _compared(replace(target, attention="triton"), device, hardest, training)
    if not check.passed or target.attention == "triton":
        return check
    times: dict[str, float] = {}
    with torch.inference_mode(False):
        for form in (check.name, rival):
            passes = (attention_pass(shape, replace(target, attention=form), device, training) for shape in shapes)
            times[form] = sum(least_seconds(run, device) for run in passes)
    if times["triton"] <= times[rival]:
        return replace(check, times=times)
    reason = f"it takes {1000 * times['triton']:.2f} ms against {1000 * times[rival]:.2f} ms on this card"
    return replace(check, passed=False, times=times, reason=reason)


def _triton_obstacle(target: DeviceProfile, device: torch.device) -> str:
    if find_spec("triton") is None:
        return "Triton is not installed; `pip install memdet[triton]` adds it"
    if device.type != "cuda":
        return "" if os.environ.get("TRITON_INTERPRET") == "1" else "on the CPU it needs TRITON_INTERPRET=1"
    if target.capability < TRITON_CAPABILITY:
        return "it needs an RTX 30 card or a later one"
    if missing := _missing_build_tool(target):
        return f"Triton needs {missing}"
    return "it is made for bf16 and fp16" if target.precision == "fp32" and target.attention != "triton" else ""


def _missing_build_tool(target: DeviceProfile) -> str:
    """Triton builds a small C module to launch each kernel. On Windows it brings its own tools for that."""
    if target.system == "windows" or os.environ.get("TRITON_INTERPRET") == "1":
        return ""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "a C compiler, such as gcc"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        return "Python's headers, which a package such as python3-dev has"
    return ""


@torch.inference_mode(False)
def _compared(
    target: DeviceProfile, device: torch.device, shapes: Collection[AttentionShape], training: bool
) -> SelfCheck:
    errors = []
    for shape in shapes:
        expected = attention_pass(shape, replace(target, attention="chunked"), device, training)()
        try:
            found = attention_pass(shape, target, device, training)()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as refusal:
            return SelfCheck(target.attention, False, reason=str(refusal).partition("\n")[0].rstrip("."))
        for ours, theirs in zip(found, expected, strict=True):
            errors.append((ours.float() - theirs).abs().max() / theirs.abs().max().clamp(min=NEGLIGIBLE))
    error = torch.stack(errors).max().item()
    passed = error <= TOLERANCE[target.precision]  # which NaN is not
    return SelfCheck(target.attention, passed, error, reason="" if passed else f"its results are off by {error:.1%}")
