"""Pinned memory, from which a card copies while it works, and doing without it where the system has none to give."""

import logging
import warnings
from functools import cache

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


def pinned(tensor: Tensor) -> Tensor:
    """Return a host tensor in pinned memory, or as it is if the system refuses."""
    try:
        return tensor.pin_memory()
    except RuntimeError:  # it says "out of memory", though the card may be empty
        _go_on_unpinned()
        return tensor


def check_pinning() -> None:
    """Find out now, and not at the first read of a value, whether the system pins anything at all."""
    if torch.cuda.is_initialized():
        pinned(torch.zeros(1))


@cache  # once for the process, and the library has to stay alive
def _go_on_unpinned() -> torch.library.Library:
    """Replace the operators for which PyTorch itself pins a few bytes, with forms that need none."""
    logger.warning("The system refuses to pin memory, so copies to and from the card are slower.")
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl("_local_scalar_dense", lambda tensor: tensor.cpu().item(), "CUDA")
        library.impl("nonzero", lambda tensor: tensor.cpu().nonzero().to(tensor.device), "CUDA")
        library.impl("_foreach_norm.Scalar", _norm_of_each, "CUDA")
    return library


def _norm_of_each(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
