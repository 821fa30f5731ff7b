"""Optimizer state shared out among the ranks, as in ZeRO's first stage (Rajbhandari et al. 2020).

Each rank updates only the parameters that it owns, and sends them to the others. torch's `ZeroRedundancyOptimizer` does
the same, but hands CUDA tensors to gloo, which is fatal on Windows, and cannot be traced without a process group.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from memdet.data.loading.sampling import deal


@dataclass(frozen=True)
class Shard:
    """One rank's part of the optimizer's state, out of `count` parts."""

    index: int | None = 0  # None for the largest, which is the one to plan for
    count: int = 1

    def shares(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        """Return the parameters that each shard owns."""
        dealt = deal([parameter.numel() for parameter in parameters], self.count)
        return [[parameters[position] for position in share] for share in dealt]

    def owned(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        shares = self.shares(parameters)
        if self.index is None:
            return max(shares, key=lambda share: sum(parameter.numel() for parameter in share))
        return shares[self.index]


WHOLE = Shard()


def leave_to_others(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """Hide these parameters' gradients during each step. An optimizer then neither moves them nor keeps their state."""
    hidden: dict[Tensor, Tensor] = {}

    def hide(*_: object) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                hidden[parameter] = parameter.grad
                parameter.grad = None

    def restore(*_: object) -> None:
        while hidden:
            parameter, gradient = hidden.popitem()
            parameter.grad = gradient

    for parameter in parameters:
        optimizer.state.pop(parameter, None)
    optimizer.register_step_pre_hook(hide)
    optimizer.register_step_post_hook(restore)
