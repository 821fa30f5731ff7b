"""Finding the parts of a detectron2 model that can be recomputed in backward."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from detectron2.layers import CNNBlockBase
from torch import nn

from memdet.models.recomputing import CurrentPass, is_trained, make_recomputable


class Head(NamedTuple):
    part: str  # its name in a plan
    place: str  # a pattern for the module's name in detectron2's models
    method: str  # the one that holds its layers and no loss


HEADS = (
    Head("pyramid", r"backbone\.simfp_\d+", "forward"),
    Head("box_head", r"roi_heads\.box_head(\.\d+)?", "forward"),
    Head("box_head", r"roi_heads\.res5", "forward"),
    Head("mask_head", r"roi_heads\.mask_head", "layers"),
    Head("keypoint_head", r"roi_heads\.keypoint_head", "layers"),
    Head("dense_head", r"head|proposal_generator\.rpn_head", "forward"),
)


def route_parts(model: nn.Module, current: CurrentPass) -> list[str]:
    """Make the backbone's blocks and the heads recomputable, as far as they are trained. Return the parts' names."""
    found = [(f"block{index}", block, "forward") for index, block in enumerate(_blocks(model))]
    for head in HEADS:
        for name, module in model.named_modules():
            if re.fullmatch(head.place, name) and not isinstance(module, nn.ModuleList):
                found.append((head.part, module, head.method))

    parts = []
    for part, module, method in found:
        if hasattr(module, method) and is_trained(module):
            make_recomputable(module, part, current, method)
            parts.append(part)
    return list(dict.fromkeys(parts))


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the backbone's residual and transformer blocks, but none that lies within another."""
    last_block = None
    for name, module in model.named_modules():
        is_block = isinstance(module, CNNBlockBase) or re.search(r"\.blocks\.\d+$", name)
        is_nested = last_block is not None and name.startswith(f"{last_block}.")
        if name.startswith("backbone.") and is_block and not is_nested:
            last_block = name
            yield module
