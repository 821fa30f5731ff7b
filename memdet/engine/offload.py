"""CPU offloading: AdamW whose moments, and if need be the accumulated gradients, live in the host's RAM.

The arithmetic stays on the card, in the fused kernel that `fp32` uses, so the updates are the same. The tensors
visit it a bucket at a time.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from memdet.engine.host_gradients import HostGradients
from memdet.engine.host_memory import HostMemory
from memdet.engine.transfers import Transfers, buckets

FUSED = {"fused": True, "foreach": None, "capturable": False}


class HostAdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, with the same arguments, updates and checkpoints. Make it once the model is on its card."""

    def __init__(self, params: Any, *positional: Any, **arguments: Any) -> None:
        arguments.update(FUSED)
        super().__init__(params, *positional, **arguments)
        self._trained = [parameter for parameter in self._all_parameters() if parameter.requires_grad]
        self.memory = HostMemory(self._trained[0].device)
        self.transfers = Transfers.for_parameters(self._trained)
        self.gradients: HostGradients | None = None

    def init_state(self, owned: set[Tensor]) -> None:
        """Give these parameters their state now, rather than on their first step."""
        wanted: list[tuple[Tensor, str]] = []  # each parameter, with the name of each of its moments
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter in owned:
                    wanted += [(parameter, name) for name in _moments_of(group)]

        moments = self.memory.zeros_like([parameter for parameter, _ in wanted])
        for (parameter, name), moment in zip(wanted, moments, strict=True):
            self.state[parameter][name] = moment
        for parameter in dict(wanted):
            self.state[parameter]["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)

    def state_dict(self) -> dict[str, Any]:
        self.transfers.synchronize()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy the moments straight to the host's tensors. torch would put them all on the card."""
        self.transfers.synchronize()
        earlier_state = self.state
        saved_groups = [group | FUSED for group in state_dict["param_groups"]]
        super().load_state_dict({"state": {}, "param_groups": saved_groups})

        saved: dict[Tensor, dict[str, Tensor]] = {}
        for saved_group, group in zip(saved_groups, self.param_groups, strict=True):
            for number, parameter in zip(saved_group["params"], group["params"], strict=True):
                if state_dict["state"].get(number):
                    saved[parameter] = state_dict["state"][number]

        # Pinned memory is scarce, so the tensors that exist already are used again.
        for parameter, state in saved.items():
            if earlier_state.get(parameter, {}).keys() == state.keys():
                self.state[parameter] = earlier_state[parameter]
        self.init_state(saved.keys() - self.state.keys())
        for parameter, state in saved.items():
            for name, tensor in self.state[parameter].items():
                tensor.copy_(state[name])

    def offload_gradients(self) -> None:
        """Keep the accumulated gradients on the host too, from now on."""
        if self.gradients is None:
            self.gradients = HostGradients(self._trained, self.memory, self.transfers)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.gradients:
            self.gradients.zero()
        else:
            super().zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None

        stepped = {parameter for parameter in self._all_parameters() if parameter.grad is not None}
        self.init_state({parameter for parameter in stepped if not self.state.get(parameter)})
        if self.gradients:  # then no parameter has a `grad`
            stepped = {parameter for parameter, state in self.state.items() if state}

        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter in stepped]
            for bucket in buckets(parameters, self.transfers.bucket_bytes):
                moments = [self.state[parameter][name] for name in _moments_of(group) for parameter in bucket]
                inputs = list(moments)
                if self.gradients:
                    inputs += [self.gradients.sums[parameter] for parameter in bucket]
                self.transfers.submit(inputs, partial(self._update, group, bucket, moments))
        self.transfers.drain()
        return loss

    def _update(
        self, group: dict[str, Any], parameters: list[Tensor], moments: list[Tensor], copies: list[Tensor]
    ) -> Iterable[tuple[Tensor, Tensor]]:
        """Update one bucket on the card. `copies` are those of the `moments`, and then of any offloaded gradients."""
        count = len(parameters)
        moments_on_card = copies[: len(moments)]
        gradients: list[Any]
        if self.gradients:
            assert self.gradients.factor is not None
            gradients = [gradient.mul_(self.gradients.factor) for gradient in copies[len(moments) :]]
        else:
            gradients = [parameter.grad for parameter in parameters]

        adamw(
            parameters,
            gradients,
            exp_avgs=moments_on_card[:count],
            exp_avg_sqs=moments_on_card[count : 2 * count],
            max_exp_avg_sqs=moments_on_card[2 * count :],
            state_steps=[self.state[parameter]["step"] for parameter in parameters],
            fused=True,
            grad_scale=getattr(self, "grad_scale", None),  # a GradScaler sets these two for the length of a step
            found_inf=getattr(self, "found_inf", None),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("amsgrad", "lr", "weight_decay", "eps", "maximize")},
        )
        return zip(moments, moments_on_card, strict=True)

    def _all_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]


def _moments_of(group: dict[str, Any]) -> tuple[str, ...]:
    if group["amsgrad"]:
        return "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
    return "exp_avg", "exp_avg_sq"
