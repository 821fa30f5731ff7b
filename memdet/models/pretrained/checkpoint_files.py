"""Reading tensors from safetensors, PyTorch and detectron2 files, without running any code in them."""

import _codecs
import io
import pickle
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from memdet.errors import WeightsError
from memdet.models.pretrained.pickled_configs import CONFIG_PARTS

# All that a pickle of NumPy arrays refers to. NumPy 2 renamed `core` to `_core`, so they are found by use.
_ARRAY_PARTS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): np.zeros(1).__reduce__()[0],
    ("numpy.core.multiarray", "scalar"): np.float32(0).__reduce__()[0],
    ("numpy.core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): _codecs.encode,
    # Some converters pickle tensors instead. PyTorch's own reader of their storage would run code.
    ("torch._utils", "_rebuild_tensor_v2"): torch.zeros(1).__reduce_ex__(2)[0],
    ("torch.storage", "_load_from_bytes"): lambda content: torch.load(io.BytesIO(content), "cpu", weights_only=True),
}
_NAMESPACES = [Namespace, SimpleNamespace]  # the rfdetr package saves its arguments beside the weights


class _ArrayUnpickler(pickle.Unpickler):
    """Reads detectron2's .pkl files, and refuses every class and function but those that make up an array."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return _ARRAY_PARTS[module.replace("numpy._core", "numpy.core"), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only arrays are loaded") from None


def read_checkpoint(path: Path) -> Any:
    """Return all that the file holds."""
    try:
        return _read(path)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if "Weights only load failed" in cause:
            cause = "it holds more than tensors and plain values, or is no checkpoint"
        raise WeightsError(f"{path} cannot be read as weights: {cause}.") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the model's tensors, by name."""
    return tensors_in(read_checkpoint(path), path)


def tensors_in(content: Any, path: Path) -> dict[str, Tensor]:
    """Return the model's tensors among what the file at `path` holds."""
    if not isinstance(content, Mapping):
        raise WeightsError(f"{path} holds no named tensors.")
    is_from_lightning = "pytorch-lightning_version" in content and "model" not in content
    for wrapper in ("model", "state_dict"):
        if isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]

    tensors = {}
    for stored_name, value in content.items():
        name = _without_wrappers(str(stored_name), is_from_lightning)
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "fiub":  # numbers and booleans
            tensors[name] = torch.tensor(value)
    if not tensors:
        raise WeightsError(f"{path} holds no named tensors.")
    return tensors


def _without_wrappers(name: str, is_from_lightning: bool) -> str:
    """Take off what a Lightning module, DistributedDataParallel and torch.compile put before a parameter's name."""
    if is_from_lightning:
        name = name.removeprefix("model.")
    return name.removeprefix("module.").replace("_orig_mod.", "")


def _read(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    if path.suffix.lower() == ".pkl":
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()
    with torch.serialization.safe_globals([*CONFIG_PARTS, *_NAMESPACES]):
        return torch.load(path, map_location="cpu", weights_only=True)
