"""Converting AdamW's state between torch's form and bitsandbytes' 8 bits, for a run that is resumed with the other.

bitsandbytes stores each value as an index into a table of 256 levels, with one scale for each block of values.
"""

from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]  # of one parameter
BLOCK_SIZE = 256  # values per scale in bitsandbytes' optimizers
MOMENTS = {"exp_avg": "1", "exp_avg_sq": "2"}  # torch's names, and the endings of bitsandbytes'


def converted_like(saved: State, held: State) -> State:
    """Return the `saved` state in the form of the state that the optimizer `held`."""
    if _is_8bit(saved) and not _is_8bit(held):
        return _from_8bit(saved)
    if _is_8bit(held) and not _is_8bit(saved):
        return _to_8bit(saved, held)
    return saved


def _is_8bit(state: State) -> bool:
    return "state1" in state


def _from_8bit(saved: State) -> State:
    state = {"step": torch.tensor(saved["step"], dtype=torch.float32)}
    for name, ending in MOMENTS.items():
        moment = saved[f"state{ending}"]
        if moment.dtype == torch.uint8:  # small tensors stay in fp32
            scales = saved[f"absmax{ending}"].repeat_interleave(BLOCK_SIZE)[: moment.numel()]
            levels = saved[f"qmap{ending}"]  # (256,)
            moment = levels[moment.int()] * scales.view(moment.shape)
        state[name] = moment
    return state


def _to_8bit(saved: State, held: State) -> State:
    state: State = {"step": int(saved["step"])}
    for name, ending in MOMENTS.items():
        if held[f"state{ending}"].dtype == torch.uint8:
            codes, scales = _quantise(saved[name], held[f"qmap{ending}"].cpu())
            state[f"state{ending}"] = codes
            state[f"absmax{ending}"] = scales
        else:
            state[f"state{ending}"] = saved[name]
    return state


def _quantise(moment: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each value's nearest level, and each block's scale."""
    padding = -moment.numel() % BLOCK_SIZE
    blocks = torch.nn.functional.pad(moment.float().flatten(), (0, padding)).view(-1, BLOCK_SIZE)
    scales = blocks.abs().amax(dim=1)  # (blocks,)
    scaled = (blocks / scales[:, None]).nan_to_num()  # a block of zeros has the scale 0
    midpoints = (levels[1:] + levels[:-1]) / 2
    codes = torch.bucketize(scaled, midpoints).flatten()[: moment.numel()]
    return codes.view(moment.shape).to(torch.uint8), scales
