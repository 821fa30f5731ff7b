"""The few operations that NumPy and torch spell differently."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # a NumPy array or a tensor
Size: TypeAlias = tuple[int, int]  # height and width


def concatenate(arrays: Sequence[Array]) -> Array:
    if isinstance(arrays[0], np.ndarray):
        return np.concatenate(arrays)
    import torch

    return torch.cat(list(arrays))


def to_numpy(array: Array) -> NDArray[Any]:
    if not hasattr(array, "detach"):
        return np.asarray(array)
    array = array.detach().cpu()
    if array.is_floating_point() and array.element_size() < 4:  # NumPy has no bfloat16
        array = array.float()
    return array.numpy()


def convert_like(values: NDArray[Any], other: Array) -> Array:
    """Return `values` in the library, the dtype and the device of `other`."""
    if isinstance(other, np.ndarray):
        return values.astype(other.dtype)
    return other.new_tensor(values)
