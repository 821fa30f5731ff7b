"""Recording the allocations and the kernels of PyTorch code without doing its arithmetic.

The code runs on the CPU, on tensors that have no memory (`blanks.py`), under a dispatch mode that skips the large
operators (`skipping.py`) and takes a card's kernels and autocast rules (`kernels.py`). `tracing.py` records what is
allocated, with the kernels' own buffers (`workspaces.py`), and what each kernel has to do (`work.py`, `calls.py`).

Only this package uses torch's private names. Import its modules where they are needed, after `check_torch()`, so that
a new torch can cost a plan but never a run.
"""

import gc
from pkgutil import resolve_name

import torch

from memdet.errors import MemdetError

PRIVATE_NAMES = (
    "torch._C:_construct_storage_from_data_pointer",
    "torch._C:_current_graph_task_id",
    "torch._C:_dispatch_get_registrations_for_dispatch_key",
    "torch._C:_dispatch_has_kernel",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "torch._C:_ExcludeDispatchKeyGuard",
    "torch._C:DispatchKey.AutocastCPU",
    "torch._C:DispatchKey.CompositeImplicitAutograd",
    "torch._C:DispatchKeySet",
    "torch._prims_common:suggest_memory_format",
    "torch.library:_scoped_library",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._pytree:tree_flatten",
    "torch.utils._pytree:tree_leaves",
    "torch.utils._pytree:tree_map",
    "torch.utils._pytree:tree_map_only",
    "torch.utils._pytree:tree_unflatten",
    "torch.utils._pytree:TreeSpec",
    "torch:ops.aten.add.Tensor._op_dk",
    "torch:ops.aten.add.Tensor._schema",
    "torch:ops.aten._scaled_dot_product_attention_math",
    "torch:ops.aten._scaled_dot_product_efficient_attention",
    "torch:ops.aten._scaled_dot_product_flash_attention",
    "torch:ops.aten._scaled_dot_product_flash_attention_backward",
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "torch:ops.aten._softmax",
    "torch:Tensor._is_view",
)


def check_torch() -> None:
    """Raise an error that names what the tracer needs and this torch lacks."""
    missing = []
    for name in PRIVATE_NAMES:
        try:
            resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name.replace(":", "."))
    if missing:
        raise MemdetError(f"torch {torch.__version__} lacks {', '.join(missing)}, which memdet's tracer needs")


def release_cached_memory() -> None:
    """Give back to the card all that no tensor holds, as a trace assumes of the start of a run."""
    gc.collect()
    # A self-check leaves cuBLAS's workspaces behind, each of which would keep a whole segment.
    if torch.cuda.is_initialized() and hasattr(torch._C, "_cuda_clearCublasWorkspaces"):
        torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
