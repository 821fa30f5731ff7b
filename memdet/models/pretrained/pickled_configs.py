"""Reading omegaconf's containers in a checkpoint as plain lists and dicts.

Trainers save them beside the weights: Adam's betas in detectron2, and the arguments in Lightning. A real container
looks up `${...}` whenever it is read, even among the environment's variables. In these stand-ins, text stays text.
"""

from collections import defaultdict
from typing import Any

from omegaconf.base import ContainerMetadata, Metadata


class _Node:
    """Holds one value, as `_val`."""


class _List(list[Any]):
    def __setstate__(self, state: dict[str, Any]) -> None:
        items = state["_content"]
        if isinstance(items, list):  # else it is None, or a reference to another container
            self.extend(map(_value_of, items))


class _Dict(dict[Any, Any]):
    def __setstate__(self, state: dict[str, Any]) -> None:
        items = state["_content"]
        if isinstance(items, dict):
            self.update({name: _value_of(item) for name, item in items.items()})


def _value_of(item: Any) -> Any:
    if isinstance(item, _Node):
        return vars(item)["_val"]
    return item


# For `torch.serialization.safe_globals`. A pair gives the class that is made in place of the named one.
CONFIG_PARTS: list[Any] = [
    (_List, "omegaconf.listconfig.ListConfig"),
    (_Dict, "omegaconf.dictconfig.DictConfig"),
    (_Node, "omegaconf.nodes.AnyNode"),
    *(ContainerMetadata, Metadata, Any, defaultdict, dict, list, int),  # what describes them
]
