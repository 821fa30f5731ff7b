import logging
from dataclasses import asdict, replace

import pytest
import tiny
import torch
import torch.nn.functional as F

from memdet.execution import DeviceProfile, KernelError
from memdet.models.vitdet import attention, self_check
from memdet.models.vitdet.self_check import AttentionShape, checked_attention, self_checks

CPU, SHAPES = torch.device("cpu"), [AttentionShape((5, 6), 0, 2, 16), AttentionShape((5, 6), 3, 2, 16)]


@pytest.fixture
def stand_in(monkeypatch):
    """Puts the folded form in the Triton kernel's place, with a change to its result, and with these times."""

    def install(change=lambda mixed: mixed, seconds=(1, 2)):
        def kernel(qkv, grid, heads, tables, padding):
            rows, columns = ((len(table) + 1) // 2 for table in tables)
            window = 0 if (rows, columns) == grid else rows
            return change(attention.windowed_attention(qkv, grid, heads, tables, window, padding, DeviceProfile()))

        times = iter([each / 1000 for each in seconds for _ in SHAPES])
        monkeypatch.setattr(attention, "triton_attention", kernel)
        monkeypatch.setattr(self_check, "_triton_obstacle", lambda *_: "")
        monkeypatch.setattr(self_check, "least_seconds", lambda *_: next(times))

    return install


def no_compiler(_):
    raise KernelError("Failed to find C compiler.")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_self_check_keeps_a_kernel_that_works(precision):
    assert tiny.model().checked_target(DeviceProfile(precision=precision)).attention == "folded"


def test_auto_on_the_cpu_is_the_folded_form_without_a_word_even_in_inference_mode(caplog):
    with torch.inference_mode(), caplog.at_level(logging.INFO, "memdet"):
        assert tiny.model().checked_target(DeviceProfile(attention="auto")).attention == "folded"
    assert not caplog.text


def test_a_card_without_triton_and_with_a_kernel_that_refuses_takes_chunks_and_says_why(caplog, monkeypatch):
    monkeypatch.setattr(self_check, "find_spec", lambda _: None)
    # The CPU's kernel does refuse the unequal widths of the CUDA branch.
    assert tiny.model().checked_target(DeviceProfile("cuda", (8, 6), attention="auto")).attention == "chunked"
    assert "Triton is not installed" in caplog.text and "not the folded one" in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_self_check_falls_back_when_the_kernel_ignores_the_positions(precision, monkeypatch):
    real = F.scaled_dot_product_attention

    def truncating(query, key, value, scale):
        return real(query * (torch.arange(query.shape[-1]) < 16), key, value, scale=scale)

    monkeypatch.setattr(F, "scaled_dot_product_attention", truncating)
    assert tiny.model().checked_target(DeviceProfile(precision=precision)).attention == "chunked"


@pytest.mark.parametrize(
    ("seconds", "reason"), [((1, 2), ""), ((3, 2), "it takes 6.00 ms against 4.00 ms on this card")]
)
def test_auto_wants_the_triton_kernel_faster_than_the_folded_form(seconds, reason, stand_in):
    stand_in(seconds=seconds)
    triton, folded = self_checks(DeviceProfile(attention="auto"), CPU, SHAPES)
    times = {"triton": seconds[0] / 500, "folded": seconds[1] / 500}
    assert asdict(triton) == dict(
        name="triton", passed=not reason, error=pytest.approx(0, abs=1e-5), times=pytest.approx(times), reason=reason
    )
    assert folded.passed


def test_a_triton_kernel_that_is_asked_for_need_not_be_faster(stand_in):
    stand_in(seconds=(3, 2))
    assert checked_attention(DeviceProfile(attention="triton"), CPU, SHAPES).attention == "triton"


@pytest.mark.parametrize(
    ("change", "training", "reason"),
    [
        (lambda mixed: 1.1 * mixed, True, "off by 10.0%"),
        (lambda mixed: 1.1 * mixed - 0.1 * mixed.detach(), True, "off by 10.0%"),  # in the gradients alone
        (lambda mixed: mixed * torch.nan, False, "off by nan"),
        (no_compiler, True, "Failed to find C compiler"),
        (no_compiler, False, "Failed to find C compiler"),
    ],
)
def test_a_triton_kernel_that_is_wrong_or_fails_gives_way_aloud(change, training, reason, stand_in, caplog):
    stand_in(change)
    target = DeviceProfile(attention="triton")
    assert checked_attention(target, CPU, SHAPES, training) == replace(target, attention="folded")
    assert reason in caplog.text


def test_triton_on_the_cpu_names_the_interpreter(monkeypatch, caplog):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(self_check, "find_spec", lambda _: True)
    assert checked_attention(DeviceProfile(attention="triton"), CPU, SHAPES).attention == "folded"
    assert "TRITON_INTERPRET=1" in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_on_a_card_the_forms_that_it_can_run_are_right(precision):
    capability = torch.cuda.get_device_capability()
    if precision == "bf16" and capability < (8, 0):
        pytest.skip("this card has no bf16")
    triton, folded = self_checks(
        DeviceProfile("cuda", capability, precision=precision, attention="triton"), torch.device(0)
    )
    assert folded.passed, folded
    assert triton.passed or capability < (8, 0) or "not installed" in triton.reason, triton
