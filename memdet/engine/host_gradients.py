"""A step's accumulated gradients, kept in the host's RAM. This is the last resort when a model barely fits."""

import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from memdet.distributed.comm import Communicator
from memdet.engine.host_memory import HostMemory
from memdet.engine.transfers import Transfers

CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grads_with_norm_


class HostGradients:
    """Takes each gradient off the card as backward finishes it, and adds it to the step's sum on the way."""

    def __init__(self, parameters: Sequence[Tensor], memory: HostMemory, transfers: Transfers) -> None:
        self.transfers = transfers
        self.sums = dict(zip(parameters, memory.zeros_like(parameters), strict=True))  # on the host
        self.factor: Tensor | None = None  # undoes the loss scale, and clips
        self.norms = parameters[0].new_zeros(len(parameters))  # (parameters,) of the sums, on the card
        self._norm_of = dict(zip(parameters, self.norms.unbind(), strict=True))
        self._begun: set[Tensor] = set()  # those whose sum is this step's, and not left from the last
        self._sent: set[Tensor] = set()  # in this pass
        self._finished: list[Tensor] = []  # those whose gradient waits on the card for its bucket to fill

        # The hooks hold this object weakly, since the garbage collector cannot see a cycle through a tensor's hooks.
        weak_take = weakref.WeakMethod(self._take)

        def on_gradient(parameter: Tensor) -> None:
            if take := weak_take():
                take(parameter)

        self._hooks = [parameter.register_post_accumulate_grad_hook(on_gradient) for parameter in parameters]
        self.zero()

    def zero(self) -> None:
        """Begin a step. The sums need no clearing, as a parameter's first gradient overwrites its sum."""
        self._finished.clear()
        self.after_backward()
        self._begun.clear()
        self.norms.zero_()
        for parameter in self.sums:
            parameter.grad = None

    def after_backward(self) -> None:
        """Send the last, part-filled bucket of a pass."""
        self._send()
        self.transfers.drain()  # the next pass fetches these sums again
        self._sent.clear()

    def reduce(self, comm: Communicator, scaler: torch.amp.GradScaler, clip_norm: float | None) -> Tensor:
        """Sum over the ranks, settle the `factor` that the update applies, and return the unscaled norm."""
        for parameter in self.sums:
            if parameter not in self._begun:  # no image reached it
                parameter.grad = torch.zeros_like(parameter)
                self._take(parameter)
        self.after_backward()

        if comm.world_size > 1:
            self.transfers.synchronize()
            comm.all_reduce(self.sums.values())
            self.norms.copy_(torch.stack([torch.linalg.vector_norm(total) for total in self.sums.values()]))

        # The scaler works on an optimizer's gradients, and ours are not on the card. So it gets a stand-in gradient of
        # two numbers. It finds an overflow in the norm as it would in the gradients, and turns the 1 into its factor.
        stand_in = self.norms.new_empty(2)
        stand_in.grad = torch.stack([torch.linalg.vector_norm(self.norms), self.norms.new_ones(())])
        scaler.unscale_(torch.optim.SGD([stand_in]))
        grad_norm, self.factor = stand_in.grad
        if clip_norm:
            self.factor = self.factor * (clip_norm / (grad_norm + CLIP_EPSILON)).clamp(max=1)
        return grad_norm

    def close(self) -> None:
        """Leave the model's gradients alone from now on."""
        for hook in self._hooks:
            hook.remove()

    def _take(self, parameter: Tensor) -> None:
        self._finished.append(parameter)
        if sum(finished.nbytes for finished in self._finished) >= self.transfers.bucket_bytes:
            self._send()

    @torch.no_grad()
    def _send(self) -> None:
        """Add the finished gradients to their sums on the card, store those on the host, and free the gradients."""
        gradients = {parameter: parameter.grad for parameter in self._finished if parameter.grad is not None}
        if not self._sent.isdisjoint(gradients):  # reentrant checkpointing can finish a gradient twice
            self.transfers.drain()
        begun = [parameter for parameter in gradients if parameter in self._begun]

        def add(earlier_sums: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
            totals = dict(gradients)
            for parameter, earlier_sum in zip(begun, earlier_sums, strict=True):
                # Not into the gradient, which may be a view of one that backward still needs.
                totals[parameter] = earlier_sum.add_(gradients[parameter])
            for parameter, total in totals.items():
                torch.linalg.vector_norm(total, out=self._norm_of[parameter])
                yield self.sums[parameter], total

        if gradients:
            self.transfers.submit([self.sums[parameter] for parameter in begun], add, held=list(gradients.values()))
        for parameter in gradients:
            parameter.grad = None
        self._begun.update(gradients)
        self._sent.update(gradients)
        self._finished.clear()
