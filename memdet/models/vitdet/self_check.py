"""Trying the forms of attention on the device at hand, and choosing the best one that works.

A fused kernel can refuse a shape, fail to build, or be wrong on some card. So before a run uses one, its results are
compared with those of the chunked form, which needs only plain operators. attention.py describes the forms.
"""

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

# The largest error allowed, as a share of a result's largest value. Rounding stays well below these, and a wrong
# kernel lands far above.
TOLERANCE = {"fp32": 5e-3, "fp16": 2e-2, "bf16": 1e-1}
# A result counts as at least this large, because with a single key the tables' gradient is nothing but rounding.
SMALLEST_RESULT = 0.01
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

    @property
    def window_shape(self) -> tuple[int, int]:
        """The height and width of the tokens that attend to each other."""
        if self.window:
            return self.window, self.window
        return self.grid


@dataclass(frozen=True)
class SelfCheck:
    """The result of trying one form of attention."""

    name: Attention
    passed: bool
    error: float | None = None  # the largest difference from the chunked form, as a share of the largest value
    times: dict[str, float] = field(default_factory=dict)  # for each form, the seconds of one pass through all shapes
    reason: str = ""  # why it did not pass


VITDET_B = (AttentionShape(), AttentionShape(window=14))


def self_checks(
    profile: DeviceProfile, device: torch.device, shapes: Collection[AttentionShape] = VITDET_B, training: bool = True
) -> list[SelfCheck]:
    """Try the Triton kernel and the folded form, and return the results in that order of preference.

    Unless the profile asks for it by name, the Triton kernel must also be faster than the form that would replace it.
    Running out of memory is the only failure that raises an error.
    """
    folded = _check_folded(profile, device, shapes, training)
    alternative: Attention = "folded" if folded.passed else "chunked"
    return [_check_triton(profile, device, shapes, training, alternative), folded]


def checked_attention(
    profile: DeviceProfile, device: torch.device, shapes: Collection[AttentionShape], training: bool = True
) -> DeviceProfile:
    """Return the profile with a form of attention that works, and log why any better form was passed over."""
    if profile.attention == "chunked" or not shapes:
        return profile
    if profile.attention == "triton" or (profile.attention == "auto" and profile.device == "cuda"):
        checks = self_checks(profile, device, shapes, training)
    else:
        checks = [_check_folded(profile, device, shapes, training)]

    chosen: Attention = "chunked"
    failed = []
    for check in checks:
        if check.passed:
            chosen = check.name
            break
        failed.append(check)

    level = logging.WARNING
    if profile.attention == "auto" and chosen == "folded":  # this is usual, since Triton is optional
        level = logging.INFO
    for check in failed:
        log.log(level, f"Attention takes the {chosen} form, not the {check.name} one: {check.reason}.")
    return replace(profile, attention=chosen)


def attention_pass(
    shape: AttentionShape, profile: DeviceProfile, device: torch.device, training: bool = True, images: int = 1
) -> Callable[[], list[Tensor]]:
    """Return a function that gives the output, and in training the gradients, for the same random inputs each time."""
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32).to(device)

    channels = shape.heads * shape.head_width
    tokens = shape.class_token + shape.grid[0] * shape.grid[1]
    window_height, window_width = shape.window_shape
    qkv = random(images, tokens, 3 * channels).to(DTYPES[profile.precision])
    grad_output = random(images, tokens, channels).to(DTYPES[profile.precision])
    padding = random(3 * channels)
    # At this scale the biases are as large as the products of queries and keys, so an error in either one shows.
    rel_pos_h = random(2 * window_height - 1, shape.head_width) / shape.head_width**0.5
    rel_pos_w = random(2 * window_width - 1, shape.head_width) / shape.head_width**0.5
    inputs = [tensor.requires_grad_(training) for tensor in (qkv, rel_pos_h, rel_pos_w, padding)]

    def run() -> list[Tensor]:
        # Without gradients, a Triton kernel that fails would hand over to the folded form unnoticed.
        with torch.enable_grad(), profile.autocast(device):
            rel_pos = (rel_pos_h, rel_pos_w)
            output = windowed_attention(qkv, shape.grid, shape.heads, rel_pos, shape.window, padding, profile)
        results = [output.detach()]
        if training:
            gradients = torch.autograd.grad(output, inputs, grad_output, allow_unused=True)
            results += [gradient for gradient in gradients if gradient is not None]
        return results

    return run


def least_seconds(run: Callable[[], object], device: torch.device, repeats: int = TIMED_PASSES) -> float:
    """Return the best of several times, which leaves out the first call's costs and other programs' work."""
    synchronize = torch.get_device_module(device).synchronize
    times = []
    for _ in range(1 + repeats):
        synchronize(device)
        started = time.perf_counter()
        run()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def _check_folded(
    profile: DeviceProfile, device: torch.device, shapes: Collection[AttentionShape], training: bool
) -> SelfCheck:
    # Whether a fused kernel accepts the folded form depends on the size of a window, and not on how many there are.
    single_windows = {AttentionShape(shape.window_shape, heads=2, head_width=shape.head_width) for shape in shapes}
    with warnings.catch_warnings(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        warnings.simplefilter("ignore")  # each kernel that refuses would explain itself in a warning
        return _compare_with_chunked(replace(profile, attention="folded"), device, single_windows, training)


def _check_triton(
    profile: DeviceProfile,
    device: torch.device,
    shapes: Collection[AttentionShape],
    training: bool,
    alternative: Attention,
) -> SelfCheck:
    if reason := _triton_obstacle(profile, device):
        return SelfCheck("triton", passed=False, reason=reason)

    # One build serves every grid. So a small grid is tried, of the hardest kind: its windows span several tiles, and
    # overhang it.
    small_shapes = {replace(shape, grid=(9, 12), window=10, heads=2) for shape in shapes}
    check = _compare_with_chunked(replace(profile, attention="triton"), device, small_shapes, training)
    if not check.passed or profile.attention == "triton":
        return check

    triton_seconds = _time_form(replace(profile, attention="triton"), device, shapes, training)
    alternative_seconds = _time_form(replace(profile, attention=alternative), device, shapes, training)
    times: dict[str, float] = {"triton": triton_seconds, alternative: alternative_seconds}
    if triton_seconds <= alternative_seconds:
        return replace(check, times=times)
    reason = f"it takes {1000 * triton_seconds:.2f} ms against {1000 * alternative_seconds:.2f} ms on this card"
    return replace(check, passed=False, times=times, reason=reason)


@torch.inference_mode(False)
def _time_form(
    profile: DeviceProfile, device: torch.device, shapes: Collection[AttentionShape], training: bool
) -> float:
    return sum(least_seconds(attention_pass(shape, profile, device, training), device) for shape in shapes)


def _triton_obstacle(profile: DeviceProfile, device: torch.device) -> str:
    """Say why the Triton kernel cannot be tried here, or return an empty string if it can."""
    if find_spec("triton") is None:
        return "Triton is not installed; `pip install memdet[triton]` adds it"
    if device.type != "cuda":
        if _triton_is_interpreted():
            return ""
        return "on the CPU it needs TRITON_INTERPRET=1"
    if profile.capability < TRITON_CAPABILITY:
        return "it needs an RTX 30 card or a later one"
    if missing := _missing_build_tool(profile):
        return f"Triton needs {missing}"
    if profile.precision == "fp32" and profile.attention != "triton":
        return "it is made for bf16 and fp16"
    return ""


def _triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _missing_build_tool(profile: DeviceProfile) -> str:
    """Name what Triton lacks for building the small C module that launches each kernel, if anything."""
    if profile.system == "windows" or _triton_is_interpreted():  # on Windows, Triton brings its own tools
        return ""
    compilers = ["gcc", "clang"]
    if os.environ.get("CC"):
        compilers = [os.environ["CC"]]
    if not any(shutil.which(compiler) for compiler in compilers):
        return "a C compiler, such as gcc"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        return "Python's headers, which a package such as python3-dev has"
    return ""


@torch.inference_mode(False)
def _compare_with_chunked(
    profile: DeviceProfile, device: torch.device, shapes: Collection[AttentionShape], training: bool
) -> SelfCheck:
    errors = []
    for shape in shapes:
        expected_results = attention_pass(shape, replace(profile, attention="chunked"), device, training)()
        try:
            results = attention_pass(shape, profile, device, training)()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as refusal:
            first_line = str(refusal).partition("\n")[0].rstrip(".")
            return SelfCheck(profile.attention, passed=False, reason=first_line)
        for result, expected in zip(results, expected_results, strict=True):
            largest_difference = (result.float() - expected).abs().max()
            errors.append(largest_difference / expected.abs().max().clamp(min=SMALLEST_RESULT))

    error = torch.stack(errors).max().item()
    if error <= TOLERANCE[profile.precision]:  # this is False for NaN
        return SelfCheck(profile.attention, passed=True, error=error)
    return SelfCheck(profile.attention, passed=False, error=error, reason=f"its results are off by {error:.1%}")
