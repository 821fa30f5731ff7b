"""Triton chooses between its interpreter and its compiler when it is imported, so the first needs its own process."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import simulated_card
import tiny
import torch
import torch.nn.functional as F
from fake_cuda import backward, on_a_fake_card
from torch._subclasses import FakeTensorMode

from memdet.execution import DTYPES, DeviceProfile, Execution, KernelError
from memdet.models.vitdet import triton_attention
from memdet.models.vitdet.attention import resize_rel_pos, windowed_attention

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TRITON = DeviceProfile(attention="triton")
SHARED_MEMORY_BYTES = 99 * 1024  # for one block, on sm_86, sm_89 and sm_120 (CUDA's programming guide)
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")


def interpreted(test):
    """Run the test here under TRITON_INTERPRET=1. Otherwise `test_under_the_interpreter` runs it."""
    test.__test__ = INTERPRETED
    return needs_triton(test)


def plain(qkv, grid, heads, tables, window, padding):
    """Every score between the cells of the padded grid, and the class token's, with other windows masked."""
    rows, columns = (window, window) if window else grid
    height, width = grid[0] + -grid[0] % rows, grid[1] + -grid[1] % columns
    y, x = torch.cartesian_prod(torch.arange(height), torch.arange(width)).to(qkv.device).T
    real, leading = (y < grid[0]) & (x < grid[1]), qkv.shape[1] - grid[0] * grid[1]
    cells = padding.expand(len(qkv), len(y), -1).masked_scatter(real[:, None], qkv[:, leading:])
    query, key, value = torch.cat([qkv[:, :leading], cells], 1).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    bias = 0
    for table, side, place in zip(tables, (rows, columns), (y, x), strict=True):
        offset = place[:, None] % side - place % side + side - 1
        by_offset = query[:, :, leading:] @ resize_rel_pos(table, 2 * side - 1).T
        bias = bias + by_offset.gather(3, offset.expand(len(qkv), heads, -1, -1))
        bias = bias.masked_fill(place[:, None] // side != place // side, -torch.inf)
    scores = query @ key.mT / query.shape[-1] ** 0.5 + F.pad(bias, (leading, 0, leading, 0))
    kept = F.pad(real, (leading, 0), value=True)
    scores = scores.masked_fill((torch.arange(len(kept), device=kept.device) < leading)[:, None] & ~kept, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)[:, kept]


def inputs_of(images, grid, heads, head_width, class_tokens, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    qkv = torch.randn(images, class_tokens + grid[0] * grid[1], 3 * heads * head_width, dtype=dtype, device=device)
    tables = [torch.randn(length, head_width, device=device) / head_width**0.5 for length in (7, 9)]
    return [tensor.requires_grad_() for tensor in (qkv, *tables, torch.randn(qkv.shape[2], device=device))]


def attend(inputs, grid, heads, window, target=TRITON):
    return windowed_attention(inputs[0], grid, heads, tuple(inputs[1:3]), window, inputs[3], target)


def assert_equals_plain(images, grid, window, heads, head_width, class_tokens, precision, device="cpu"):
    inputs = inputs_of(images, grid, heads, head_width, class_tokens, DTYPES[precision], device)
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    found, expected = attend(inputs, grid, heads, window), plain(exact[0], grid, heads, exact[1:3], window, exact[3])
    upstream = torch.randn_like(found)
    ours = found, *torch.autograd.grad(found, inputs, upstream, materialize_grads=True)
    theirs = expected, *torch.autograd.grad(expected, exact, upstream.double(), materialize_grads=True)
    tolerance = {"fp32": 1e-5, "fp16": 5e-3, "bf16": 4e-2}[precision]
    for result, wanted in zip(ours, theirs, strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=0, atol=tolerance * max(wanted.abs().max().item(), 1))
    return ours


@needs_triton
@pytest.mark.skipif(INTERPRETED, reason="this process interprets")
def test_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-x", "-p", "no:cacheprovider", "-k", "interpreted"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@interpreted
@pytest.mark.parametrize(
    ("images", "grid", "window", "heads", "head_width", "class_tokens", "precision"),
    [
        (1, (9, 11), 0, 1, 80, 1, "fp32"),  # tiles both ways, and a head of two blocks
        (1, (3, 10), 9, 1, 20, 1, "fp32"),  # padding, with whole tiles of it
        (2, (3, 4), 0, 2, 8, 1, "fp32"),
        (1, (1, 17), 0, 1, 16, 0, "fp32"),
        (1, (5, 6), 4, 1, 64, 0, "fp16"),
    ],
)
def test_interpreted_outputs_and_gradients_equal_plain_attention(
    images, grid, window, heads, head_width, class_tokens, precision
):
    assert_equals_plain(images, grid, window, heads, head_width, class_tokens, precision)


@interpreted
def test_interpreted_blocks_give_the_folded_gradients_when_recomputed_and_compiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    vit, pixels = tiny.model(depth=1, heads=1, class_token=True).backbone.net, torch.randn(1, 3, 32, 64)
    gradients = [
        torch.autograd.grad(vit(pixels, execution).square().sum(), vit.parameters())
        for execution in (Execution(replace(TRITON, compiled=True), frozenset({"block0"})), Execution())
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@needs_triton
@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="this process interprets")
@pytest.mark.parametrize("architecture", [86, 89, 120])
@pytest.mark.parametrize(
    ("head_width", "class_tokens", "precision"), [(64, 0, "bf16"), (64, 1, "fp16"), (80, 0, "bf16")]
)
def test_one_build_serves_all_grids_and_fits_a_consumer_card(
    architecture, head_width, class_tokens, precision, monkeypatch, tmp_path
):
    import triton
    from triton.backends.compiler import GPUTarget

    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    builds = set()

    def only_build(kernel, grid):
        return lambda *arguments, **options: builds.add(kernel.run(*arguments, grid=grid, warmup=True, **options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", only_build)
    for images, grid, window, heads in [(1, (16, 16), 0, 1), (2, (5, 30), 14, 3), (1, (1, 7), 0, 2)]:
        attend(
            inputs_of(images, grid, heads, head_width, class_tokens, DTYPES[precision]), grid, heads, window
        ).sum().backward()

    assert len(builds) == 3  # one forward and two backward
    for build in builds:
        assert build.metadata.shared <= SHARED_MEMORY_BYTES / 2  # so that two programs share a processor
        assert "mma.sync" in build.asm["ptx"] and "atom." not in build.asm["ptx"]
        assert "cp.async" in build.asm["ptx"]  # which is lost when the compiler cannot see that the keys are aligned


def test_fake_tensors_get_every_shape_without_triton(monkeypatch):
    monkeypatch.delattr(triton_attention, "_launch")
    with FakeTensorMode():
        inputs = inputs_of(2, (20, 30), 16, 80, 0, torch.bfloat16)
        mixed = attend(inputs, (20, 30), 16, 14)
        gradients = torch.autograd.grad(mixed.sum(), inputs)
    assert (mixed.shape, mixed.dtype) == ((2, 600, 1280), torch.bfloat16)
    assert [(each.shape, each.dtype) for each in gradients] == [(each.shape, each.dtype) for each in inputs]


@pytest.mark.parametrize(("precision", "class_token"), [("bf16", True), ("fp16", False)])
def test_under_cudas_autocast_blocks_with_drop_path_stay_on_the_card_and_never_wait(precision, class_token):
    vit = tiny.model(class_token=class_token, drop_path=0.5).backbone.net
    execution = Execution(DeviceProfile("cuda", (8, 6), precision=precision, attention="triton"))

    with on_a_fake_card(vit, DTYPES[precision]) as card:
        features = vit(torch.empty(8, 3, 80, 112, device="cuda"), execution, vit.draw_keep_mask(range(8)))
        gradients = backward(features.sum())

    assert not card.reads
    # In fp16, drop path sends the numbers of the images that it keeps. In bf16 it picks them by slices.
    assert bool(card.pinned) == (precision == "fp16")
    assert vit.pos_embed in gradients  # so backward went through every block
    assert all((each.device.type, each.dtype) == ("cuda", torch.float32) for each in gradients.values())


@pytest.fixture
def failing(monkeypatch):
    """Makes every launch raise this error, and returns the list of launches."""

    def install(error):
        launches = []

        class Kernel:
            def __getitem__(self, grid):
                launches.append(grid)
                raise error

        monkeypatch.setattr("memdet.models.vitdet.triton_kernels", SimpleNamespace(forward=Kernel()), raising=False)
        monkeypatch.setattr(triton_attention, "_failures", {})
        return launches

    return install


def test_prediction_goes_on_in_the_folded_form_when_a_build_fails(failing, caplog):
    launches, inputs = failing(OSError("at 12:4:\nthe cache is read-only")), inputs_of(1, (4, 5), 2, 8, 0)
    with torch.no_grad():
        for _ in range(2):
            assert torch.equal(attend(inputs, (4, 5), 2, 3), attend(inputs, (4, 5), 2, 3, DeviceProfile()))
    assert len(launches) == caplog.text.count("folded form: OSError: the cache is read-only") == 1


@pytest.mark.parametrize(
    ("message", "raised", "tries"),
    [("Triton Error [CUDA]: out of memory", torch.OutOfMemoryError, 2), ("ptxas failed", KernelError, 1)],
)
def test_training_is_told_whether_memory_or_the_kernel_failed(message, raised, tries, failing):
    launches = failing(RuntimeError(message))
    for _ in range(2):
        with pytest.raises(raised):
            attend(inputs_of(1, (4, 5), 2, 8, 0), (4, 5), 2, 0)
    assert len(launches) == tries


# The interpreter would take hours over a real card's sizes, so a simulated card gets one small grid.
if simulated_card.installed():
    LAYOUTS = [(1, (3, 5), 4)]
else:
    LAYOUTS = [(1, (64, 64), 0), (2, (30, 44), 14), (2, (1, 300), 0), (1, (37, 5), 0)]
    LAYOUTS += [(4000, (6, 6), 2)]  # over 65535 programs


@needs_triton
@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("head_width", "class_tokens"), [(64, 0), (64, 1), (80, 0)])
@pytest.mark.parametrize(("images", "grid", "window"), LAYOUTS)
def test_on_a_card_outputs_and_gradients_equal_plain_attention_and_repeat_exactly(
    images, grid, window, head_width, class_tokens, precision
):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("Triton needs an RTX 30 card or a later one")
    first, second = (
        assert_equals_plain(images, grid, window, 2, head_width, class_tokens, precision, "cuda") for _ in range(2)
    )
    # Resizing the tables, and the class token's own query, go through PyTorch's kernels, which add atomically.
    assert torch.equal(first[0], second[0]) and (class_tokens or torch.equal(first[1], second[1]))
