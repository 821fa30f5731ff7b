"""The optimizer's state by parameter name, so that it outlives a change of groups, of shards or of precision."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

State = dict[str, Any]
BLOCK_SIZE = 256  # values per scale in bitsandbytes' optimizers
MOMENTS = {"exp_avg": "1", "exp_avg_sq": "2"}  # torch's names, and the endings of bitsandbytes'


def on_host(state: State) -> State:
    return {key: value.cpu() if isinstance(value, Tensor) else value for key, value in state.items()}


def load_state(optimizer: Optimizer, parameter: Tensor, saved: State) -> None:
    """Copy into the state that exists, so that loading needs no memory on the device."""
    held = optimizer.state[parameter]
    if "state1" in saved and "state1" not in held:
        saved = _from_8bit(saved)
    elif "state1" in held and "state1" not in saved:
        saved = _to_8bit(saved, held)
    counts_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    for key, value in saved.items():
        if isinstance(held.get(key), Tensor):
            held[key].copy_(value)
        elif isinstance(value, Tensor) and (key != "step" or counts_on_device):
            held[key] = value.to(parameter.device)
        else:
            held[key] = value


def _from_8bit(saved: State) -> State:
    state = {"step": torch.tensor(saved["step"], dtype=torch.float32)}
    for name, end in MOMENTS.items():
        state[name] = moment = saved[f"state{end}"]
        if moment.dtype == torch.uint8:  # small tensors stay in fp32
            scales = saved[f"absmax{end}"].repeat_interleave(BLOCK_SIZE)[: moment.numel()].view(moment.shape)
            state[name] = saved[f"qmap{end}"][moment.int()] * scales
    return state


def _to_8bit(saved: State, held: State) -> State:
    state: State = {"step": int(saved["step"])}
    for name, end in MOMENTS.items():
        state[f"state{end}"] = moment = saved[name]
        if held[f"state{end}"].dtype == torch.uint8:
            state[f"state{end}"], state[f"absmax{end}"] = _quantised(moment, held[f"qmap{end}"].cpu())
    return state


def _quantised(moment: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each value's nearest level, and each block's scale."""
    blocks = torch.nn.functional.pad(moment.float().flatten(), (0, -moment.numel() % BLOCK_SIZE)).view(-1, BLOCK_SIZE)
    scales = blocks.abs().amax(1)
    codes = torch.bucketize((blocks / scales[:, None]).nan_to_num(), (levels[1:] + levels[:-1]) / 2)
    return codes.flatten()[: moment.numel()].view(moment.shape).to(torch.uint8), scales
