import numpy as np
import pytest
import torch
from torch import nn

from memdet.execution import DeviceProfile, Execution
from memdet.models.vitdet.residual import TokenNorm, add_half_branch
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.vit import ViT


@pytest.mark.parametrize("kept", [None, [0, 1, 2, 3, 4], [0, 1, 3], [2], [1, 4]])
def test_the_fused_sum_and_its_gradients_are_those_of_the_plain_one(kept):
    torch.manual_seed(0)
    branch = nn.Sequential(TokenNorm(6), nn.Linear(6, 6)).double()
    tokens, upstream = torch.randn(2, 5, 3, 6, dtype=torch.float64)
    inputs = [tokens.requires_grad_(), *branch.parameters()]
    flags = torch.tensor([kept is None or image in kept for image in range(5)])

    expected = tokens + 1.25 * branch(tokens) * flags[:, None, None]
    found = add_half_branch(tokens, branch, kept, 1.25, torch.float64)

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (found, expected)))


def test_the_branch_runs_in_bf16_and_the_tokens_keep_every_digit():
    tokens, norm, seen = 1000 + torch.rand(2, 3, 6), TokenNorm(6), []

    def branch(half):
        seen.append(norm(half))
        return 0 * seen[0]

    assert torch.equal(add_half_branch(tokens, branch, None, 1, torch.bfloat16), tokens)
    assert seen[0].dtype == torch.bfloat16


@pytest.mark.parametrize("as_graph_input", [False, True])
def test_a_vits_gradient_in_bf16_is_near_that_in_fp32_and_the_same_when_recomputed(as_graph_input):
    torch.manual_seed(0)
    vit = ViT(ViTDetSpec(width=16, depth=2, heads=2, image_size=64, window_size=2, global_blocks=(1,), drop_path=0.5))
    pixels, upstream = torch.randn(3, 3, 64, 64), torch.randn(3, 16, 4, 4)
    keep_mask = np.array([[[1, 1, 1], [1, 1, 1]], [[1, 0, 1], [0, 1, 1]]], bool)

    def gradient(precision, keep_mask, recompute=()):
        execution = Execution(DeviceProfile("cuda", (8, 6), precision=precision), frozenset(recompute))
        with execution.autocast(pixels.device):
            features = vit(pixels, execution, keep_mask)
        return nn.utils.parameters_to_vector(torch.autograd.grad(features, list(vit.blocks.parameters()), upstream))

    expected = gradient("fp32", keep_mask)
    if as_graph_input:
        keep_mask = torch.from_numpy(keep_mask)
    found = gradient("bf16", keep_mask)

    assert 0 < (found - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(gradient("bf16", keep_mask, recompute=["block0", "block1"]), found)
