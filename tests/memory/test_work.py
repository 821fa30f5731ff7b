"""The work that a trace notes for each operator, against PyTorch's own FLOP counts and worked examples."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import nms, roi_align

from memdet.execution import DeviceProfile
from memdet.memory.trace.blanks import blank
from memdet.memory.trace.tracing import Tracer
from memdet.models.vitdet.triton_attention import triton_attention

CARD = DeviceProfile("cuda", (8, 6), "linux", "fp16")


def trained(*shape, dtype=torch.float16):
    return blank(shape, dtype).requires_grad_()


def traced(run):
    with Tracer(CARD).recording(nn.Module()) as recording:
        run()
    return [call.operation for call in recording.calls], recording.flops


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(3, 50, 64), (96, 64), (96,)]),
        (torch.bmm, [(6, 50, 64), (6, 64, 20)]),
        (lambda *tensors: F.conv2d(*tensors, padding=1), [(2, 16, 20, 20), (32, 16, 3, 3)]),
        (lambda *tensors: F.conv_transpose2d(*tensors, stride=2), [(2, 16, 20, 20), (16, 8, 2, 2)]),
        (F.scaled_dot_product_attention, [(2, 4, 100, 64)] * 3),
    ],
)
def test_the_products_hold_the_flops_that_pytorch_counts_in_forward_and_backward(function, shapes):
    tensors = [trained(*shape) for shape in shapes]
    operations, flops = traced(lambda: function(*tensors).sum().backward())
    assert sum(product.flops for each in operations for product in each.products) == flops > 0


def test_the_triton_kernel_is_priced_by_the_tiles_that_it_really_multiplies():
    qkv, tables = trained(1, 64 * 64, 3 * 128), (trained(127, 64), trained(127, 64))
    operations, _ = traced(lambda: triton_attention(qkv, (64, 64), 2, tables, None).sum().backward())
    flops = {each.name: each.products[0].flops for each in operations if "attention" in each.name}
    one_product = 2 * 2 * 4096 * 4096 * 64
    assert flops == {"grid_attention": 2 * one_product, "grid_attention_backward": 7 * one_product}


def test_a_broadcast_operand_is_read_once_and_a_change_of_layout_is_told_apart():
    table, row = blank((1000, 64), torch.float32), blank((64,), torch.float32)
    (same, broadcast, turned), _ = traced(lambda: (table + table, table + row, table.T.contiguous()))
    assert (same.kind, broadcast.kind, turned.kind) == ("pointwise", "strided", "transposing")
    assert (same.moved_bytes, broadcast.moved_bytes) == (3 * table.nbytes, 2 * table.nbytes + row.nbytes)


def test_a_detectors_operators_are_priced_by_their_taps_and_pairs():
    features = blank((1, 8, 50, 50), torch.float32)
    rois = torch.tensor([[0.0, 2, 2, 30, 30]] * 10)
    half_empty = rois * (torch.arange(10) % 2)[:, None]
    grid = blank((1, 20, 30, 2), torch.float32)

    def run():
        roi_align(features, rois, 7, sampling_ratio=2)
        roi_align(features, half_empty, 7)
        F.grid_sample(features, grid, align_corners=False)
        nms(rois[:, 1:], features[0, 0, 0, :10], 0.5)

    units = [each.units for each in traced(run)[0] if each.kind in ("gather", "pairs")]
    assert units == [10 * 8 * 49 * 16, 5 * 8 * 49 * 16, 8 * 600 * 4, 50]


def test_only_values_from_the_card_make_the_host_wait():
    weight, on_host = blank((4,), torch.float32), torch.ones(4)

    def run():
        on_host.sum().item(), on_host.tolist(), on_host.numpy(), on_host[on_host > 0]
        doubled = weight * 2
        doubled.sum().item(), doubled[doubled > 0], doubled.tolist()
        doubled.cpu().numpy()
        on_host.to(weight.device, non_blocking=True).nonzero()
        on_host.to(weight.device)

    waits = [each.name for each in traced(run)[0] if each.waits]
    assert waits == ["_local_scalar_dense", "index", "download", "download", "nonzero", "upload"]


def test_a_log_sigmoid_under_real_weights_can_be_traced_backward():
    logits, weights = trained(50, 80, dtype=torch.float32), torch.rand(50, 80)
    operations, _ = traced(lambda: F.logsigmoid(logits).backward(weights))
    assert [each.name for each in operations][:2] == ["log_sigmoid_forward", "log_sigmoid_backward"]


def test_a_list_operator_may_start_with_a_number():
    exponents = [blank((8,), torch.float32) for _ in range(50)]
    (operation,), _ = traced(lambda: torch._foreach_pow(0.9, exponents))
    assert (operation.launches, operation.listed_tensors) == (2, 50)
