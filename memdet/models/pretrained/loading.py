"""Putting pretrained tensors into a model, with every one accounted for."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memdet.errors import ConfigError, WeightsError
from memdet.models.inputs import PATCH
from memdet.models.pretrained.sources import Pretrained

MOST_LISTED = 40  # tensors in a note

logger = logging.getLogger(__name__)


def load_exactly(
    model: nn.Module, tensors: dict[str, Tensor], source: str, fresh: Collection[str], may_reset: bool
) -> None:
    """Load all of `tensors` into the model, or raise before anything is changed.

    The model's tensors that are named in `fresh` keep their random values, which only `may_reset` allows. So do
    those that a subclass has added.
    """
    state = model.state_dict()
    changed = _changed_by_subclass(model, tensors) if may_reset else []
    fresh = {*fresh, *changed}
    random = [name for name in state if name in fresh]
    if random and not may_reset:
        raise WeightsError(
            f"{source} is no detector of these classes: {len(random)} tensors would be random ({random[-1]})."
        )
    expected = {name: tensor for name, tensor in state.items() if name not in fresh}
    given = {name: tensor for name, tensor in tensors.items() if name not in fresh}
    faults = _faults(expected, given)
    if faults:
        raise WeightsError(f"{source} does not fit this model: {'; '.join(faults)}. Is it for another preset?")
    model.load_state_dict(given, strict=False)
    added = [name for name in changed if name in state]
    if added:
        logger.info(fresh_note(added))


def family_class_of(model: nn.Module) -> Any:
    """Return the class of memdet's family that the model is or derives from, or None if there is none."""
    return next((cls for cls in type(model).__mro__ if vars(cls).get("spec_type")), None)


def without_additions(run: Pretrained, model: nn.Module) -> Pretrained:
    """Leave out what a subclass has added to a run's weights, as far as this model has no place for it."""
    family_class = family_class_of(model)
    if family_class is None:
        return run
    try:
        stock = _stock_state(family_class, run.config)
    except ConfigError:  # the run is of another family, which loading it will say
        return run
    known = stock.keys() | model.state_dict().keys()
    additions = [name for name in run.tensors if name not in known]
    if additions:
        logger.info(unused_note(additions))
    return replace(run, tensors={name: tensor for name, tensor in run.tensors.items() if name in known})


def _stock_state(family_class: Any, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Return the names and shapes of the family's own model with these arguments. The tensors have no values."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        state: dict[str, Tensor] = family_class(**arguments).state_dict()
    return state


def _changed_by_subclass(model: nn.Module, tensors: dict[str, Tensor]) -> list[str]:
    """Name the tensors that the weights cannot fill because a subclass has added, reshaped or removed them."""
    family_class = family_class_of(model)
    if family_class is None or family_class is type(model):
        return []
    stock = _stock_state(family_class, model.spec.plain())  # type: ignore[operator, union-attr]

    def shape_in(named: dict[str, Tensor], name: str) -> torch.Size | None:
        return named[name].shape if name in named else None

    own = model.state_dict()
    changed = []
    for name in own | stock:
        if shape_in(own, name) not in (shape_in(stock, name), shape_in(tensors, name)):
            changed.append(name)
    return changed


def fresh_note(names: Sequence[str]) -> str:
    """List the tensors that keep the values that their constructor gave them; nothing if there are none."""
    if not names:
        return ""
    listed = ", ".join(names[:MOST_LISTED])
    if len(names) > MOST_LISTED:
        listed += f", and {len(names) - MOST_LISTED} more"
    return f"{len(names)} tensors are not in the weights, or have another shape there, and start fresh: {listed}."


def _faults(expected: dict[str, Tensor], given: dict[str, Tensor]) -> list[str]:
    """Describe each way in which the given tensors are not the expected ones, with an example."""
    reshaped = []
    for name, tensor in expected.items():
        if name in given and given[name].shape != tensor.shape:
            reshaped.append(f"{name} is {list(given[name].shape)}, not {list(tensor.shape)}")
    names_by_fault = {
        "of another shape": reshaped,
        "missing": [name for name in expected if name not in given],
        "that the model has no place for": [name for name in given if name not in expected],
        "not finite": [name for name, tensor in given.items() if not tensor.isfinite().all()],
    }
    return [f"{len(names)} tensors {fault} ({names[0]})" for fault, names in names_by_fault.items() if names]


def unused_note(names: Iterable[str]) -> str:
    """Say which of a file's tensors are left out, by the first part of their names; nothing if there are none."""
    parts = Counter(name.partition(".")[0] for name in names)
    if not parts:
        return ""
    return f"The model has no use for {parts.total()} of the file's tensors: {', '.join(parts)}."


def with_unused(note: str, names: Iterable[str]) -> str:
    """Add the sentence of `unused_note` to another note."""
    return f"{note} {unused_note(names)}".strip()


def resized_grid(rows: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Resize position tables of (..., H × W, C) from one grid to another."""
    if tuple(old) == tuple(new):
        return rows
    channels = rows.shape[-1]
    grids = rows.float().reshape(-1, *old, channels).permute(0, 3, 1, 2)  # (tables, C, H, W)
    resized = F.interpolate(grids, tuple(new), mode="bicubic")
    return resized.permute(0, 2, 3, 1).reshape(*rows.shape[:-2], -1, channels)


def resized_patch_kernel(kernel: Tensor, new_side: int = PATCH) -> Tensor:
    """Return the kernel of `new_side` that answers as `kernel` does to the same patch resized to its own side."""
    side = kernel.shape[-1]
    if side == new_side:
        return kernel
    # Resizing is linear: resizing the identity gives its matrix, (side, new_side).
    resize = F.interpolate(torch.eye(new_side)[None, None], (side, new_side), mode="bicubic")[0, 0]
    return resize.T @ kernel.float() @ resize
