"""Time ViTDet's attention, forward and backward: the Triton kernel against the folded form and unbiased attention.

    python benchmarks/attention.py                        # ViTDet-B at 1024 pixels
    python benchmarks/attention.py --heads 16 --head-width 80 --images 2
    TRITON_INTERPRET=1 python benchmarks/attention.py --device cpu --grid 4 --window 3 --heads 1 --repeats 1

Our two forms start from the projection, so their times include the biases and the windows. Unbiased attention is handed
its windows ready cut, and takes the flash kernel where the build has one.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from timing import Comparison, Work, compare, matmul_rate
from torch.nn.attention import SDPBackend, sdpa_kernel

from memdet.devices import choose_device, training_target
from memdet.execution import DTYPES, DeviceProfile
from memdet.models.vitdet.self_check import AttentionShape, attention_pass, self_checks


def unbiased_pass(
    shape: AttentionShape, target: DeviceProfile, device: torch.device, images: int
) -> Callable[[], object]:
    side = shape.window or shape.grid[0]
    size = images * (-(-shape.grid[0] // side)) ** 2, shape.heads, side**2, shape.head_width
    query, key, value, upstream = (torch.randn(size, dtype=DTYPES[target.precision], device=device) for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in (query, key, value)]
    return lambda: torch.autograd.grad(F.scaled_dot_product_attention(query, key, value), inputs, upstream)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", choices=["bf16", "fp16"], help="by default the card's best, and fp32 on the CPU")
    defaults = {"images": 4, "grid": 64, "window": 14, "heads": 12, "head-width": 64, "repeats": 20}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    device, images = choose_device(arguments.device), arguments.images
    target = replace(training_target(device, dtype=arguments.dtype), attention="triton")
    whole = AttentionShape((arguments.grid, arguments.grid), 0, arguments.heads, arguments.head_width)
    shapes = {"global": whole, "windows": replace(whole, window=arguments.window)}
    for check in self_checks(target, device, shapes.values()):
        if not check.passed:
            raise SystemExit(f"The {check.name} form cannot be timed here: {check.reason}.")
    comparisons = []
    for name, shape in shapes.items():
        ours = Work(f"{name}, triton", attention_pass(shape, target, device, images=images))
        folded = attention_pass(shape, replace(target, attention="folded"), device, images=images)
        peers = {"folded": folded, "no bias": unbiased_pass(shape, target, device, images)}
        for peer, run in peers.items():
            work = Work(f"{name}, {peer}", run)
            comparisons.append(Comparison(f"{work.name} over triton", ours, work))
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}, {target.precision}")
    # Pinned, since a Hopper card would take cuDNN's kernel, which consumer cards do not.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        compare(comparisons, target, arguments.repeats, matmul_rate(target))


if __name__ == "__main__":
    main()
