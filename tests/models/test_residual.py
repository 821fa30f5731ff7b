import pytest
import torch
from torch import nn

from memdet.models.vitdet.residual import TokenNorm, add_half_branch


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
