"""The weights of transformers' detectors: the names that they are stored under, and fitting them to other data.

transformers moves parameters between its releases, but the Hub's files keep their names. So runs use the Hub's names.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memdet.models.pretrained.classes import match_classes, take_rows
from memdet.models.pretrained.sources import Pretrained

# Pairs of a pattern and its replacement. Applied in order, they give a tensor's name in the Hub's files, and they
# leave such a name as it is. Where the query, key and value projections come to one name, their tensors are joined.
Renaming = Sequence[tuple[str, str]]

QUERY_NOISE = 0.02  # the deviation of what is added to a copied query


def under_hub_names(tensors: Mapping[str, Tensor], renaming: Renaming) -> dict[str, Tensor]:
    """Return the tensors as the Hub's files hold them."""
    renamed = {}
    for hub_name, names in _group_by_hub_name(tensors, renaming).items():
        renamed[hub_name] = _joined([tensors[name] for name in names])
    return renamed


def store_under_hub_names(owner: nn.Module, attribute: str, renaming: Renaming) -> None:
    """Make `owner.state_dict()` and `owner.load_state_dict()` use the Hub's names for the network in `attribute`."""
    network = getattr(owner, attribute)
    groups = {}
    for hub_name, names in _group_by_hub_name(network.state_dict(), renaming).items():
        groups[hub_name] = [f"{attribute}.{name}" for name in names]
    owner.register_state_dict_post_hook(_ToHubNames(groups))
    owner.register_load_state_dict_pre_hook(_FromHubNames(groups))


def fit_class_layer(
    tensors: dict[str, Tensor],
    model_state: Mapping[str, Tensor],
    layer_names: Sequence[str],
    pretrained: Pretrained,
    classes: Sequence[str],
    may_reset: bool,
) -> tuple[set[str], list[str]]:
    """Give a class layer in `tensors`, whose last row is "no object", a row for each of `classes`.

    Return the names of the tensors that keep their random values, and notes for the user.
    """
    if any(name not in tensors for name in layer_names):
        return set(), []
    known_count = len(tensors[layer_names[0]]) - 1
    match = match_classes(pretrained, known_count, classes, may_reset)
    if not match.keeps_any:
        return set(layer_names), [match.note]

    no_object_row = match.known_count
    for name in layer_names:
        tensors[name] = take_rows(tensors[name], model_state[name], [*match.rows, no_object_row])
    return set(), [match.note]


def repeated_queries(queries: Tensor, count: int) -> Tensor:
    """Cut or repeat (..., Q, C) queries to `count`."""
    known_count = queries.shape[-2]
    repeated = queries.float()[..., torch.arange(count) % known_count, :]
    # Exact copies would get equal gradients, and so stay equal for ever.
    copies = repeated[..., known_count:, :]
    copies += QUERY_NOISE * torch.randn_like(copies)
    return repeated


def hub_name_of(name: str, renaming: Renaming) -> str:
    for pattern, replacement in renaming:
        name = re.sub(pattern, replacement, name)
    return name


def _group_by_hub_name(names: Iterable[str], renaming: Renaming) -> dict[str, list[str]]:
    """Return, for each of the Hub's names, the names of its parts: one, or a query, a key and a value in that order."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(hub_name_of(name, renaming), []).append(name)
    for group in groups.values():
        group.sort(key=lambda name: ("v_proj" in name, "k_proj" in name))
    return groups


def _joined(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]  # not a copy, so that a state_dict shares the parameter's memory as usual
    return torch.cat(parts)


class _ToHubNames:
    """A hook that runs after `state_dict`. It is a class, and no closure, so that a model can be pickled."""

    def __init__(self, groups: dict[str, list[str]]) -> None:
        self.groups = groups

    def __call__(self, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for hub_name, names in self.groups.items():
            state[prefix + hub_name] = _joined([state.pop(prefix + name) for name in names])


class _FromHubNames:
    """A hook that runs before `load_state_dict`."""

    def __init__(self, groups: dict[str, list[str]]) -> None:
        self.groups = groups

    def __call__(self, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for hub_name, names in self.groups.items():
            tensor = state.pop(prefix + hub_name, None)
            if tensor is None:
                continue
            if len(names) == 1:
                state[prefix + names[0]] = tensor
                continue
            for name, part in zip(names, tensor.tensor_split(len(names)), strict=True):
                state[prefix + name] = part
