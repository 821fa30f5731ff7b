"""Whether a model that memdet did not write has the same gradient however a step is split into passes.

memdet's own models do, which is why a plan is free to choose the micro-batch. Another may not: BatchNorm normalises by
its pass, a loss may be divided by a count of its own pass, and random draws follow the order of the passes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from memdet.execution import DeviceProfile, Execution
from memdet.memory.limit import is_out_of_memory
from memdet.models.protocol import DetectionModel
from memdet.models.recomputing import batch_norms, statistics_untouched
from memdet.structures import Instances, Sample

# Rounding in fp32 stays well below these shares. A gradient's is the larger, since rounding can flip a ReLU.
LOSS_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 1e-2
NEGLIGIBLE_SHARE = 1e-3  # of the whole gradient. A parameter with less, such as a bias before a norm, holds only noise.


@dataclass(frozen=True)
class Finding:
    depends: bool
    note: str  # what was found, for the user


@dataclass(frozen=True)
class _Result:
    losses: dict[str, float]
    gradients: dict[str, Tensor]  # on the host
    draws_random_numbers: bool


def pretrained_norms(model: DetectionModel) -> list[str]:
    """Name the BatchNorm layers whose running statistics have been learned. A fresh layer has 0 and 1."""
    norms = set(batch_norms(model))
    names = []
    for name, module in model.named_modules():
        mean, variance = getattr(module, "running_mean", None), getattr(module, "running_var", None)
        if module not in norms or mean is None or variance is None:
            continue
        if (mean != 0).any() or (variance != 1).any():
            names.append(name)
    return names


def check_split(model: DetectionModel, samples: Sequence[Sample], target: DeviceProfile) -> Finding:
    """Take two images of a step in one pass and in two, and compare. The model is left as it was."""
    pair = _unlike_pair(model, samples)
    # In fp32, so that rounding is small, and with all recomputed, since nothing has been planned yet.
    exact = replace(target, precision="fp32", attention="folded")
    execution = Execution(exact, frozenset(model.recomputable()))
    try:
        together = _result_of(model, [pair], execution)
        apart = _result_of(model, [pair[:1], pair[1:]], execution)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        note = "Two images do not fit in one pass in fp32, so memdet could not try the first batch both ways."
        return Finding(True, f"{note} It assumes that the split changes the gradient.")

    tried = "Two images of the first batch were tried in one pass and in two"
    share, parameter = _largest_difference(together.gradients, apart.gradients)
    other_losses = [name for name, loss in together.losses.items() if _differ(loss, apart.losses.get(name, 0.0))]
    if share <= GRADIENT_TOLERANCE and not other_losses:
        if together.draws_random_numbers:  # stochastic depth, for one, often drops no block of two images
            return Finding(True, f"{tried}, and agree. But the model draws random numbers, so others may not.")
        return Finding(False, f"{tried}, and gave the same gradient. So the micro-batch changes only the cost.")

    found = f"{tried}, and the gradient differs by up to {share:.1%} ({parameter})."
    return Finding(True, f"{found} {_causes(model, together, other_losses)}")


def _unlike_pair(model: DetectionModel, samples: Sequence[Sample]) -> list[Sample]:
    """Return two samples that can share a pass, with different numbers of objects, which a normaliser may count."""
    by_objects = sorted(samples, key=lambda sample: len(sample.instances))
    crowded = by_objects.pop()
    companions = [sample for sample in by_objects if model.batch_key(sample) == model.batch_key(crowded)]
    negative = replace(crowded, image=255 - crowded.image, seed=crowded.seed + 1)
    sparse = next(iter(companions), negative)
    if len(sparse.instances) == len(crowded.instances):
        crowded = replace(crowded, instances=Instances.cat([crowded.instances, crowded.instances]))
    return [crowded, sparse]


def _result_of(model: DetectionModel, passes: list[list[Sample]], execution: Execution) -> _Result:
    normalisers = model.normalisers([sample for samples in passes for sample in samples])
    totals: dict[str, float] = {}
    draws = False
    try:
        with statistics_untouched(model), _without_tf32():
            for samples in passes:
                losses = model.pass_losses(samples, normalisers, execution)
                draws = draws or _has_drawn_since(samples[0].seed, model.device)
                torch.stack(list(losses.values())).sum().backward()
                for name, loss in losses.items():
                    totals[name] = totals.get(name, 0.0) + loss.item()
        gradients = {name: each.grad.cpu() for name, each in model.named_parameters() if each.grad is not None}
    finally:
        model.zero_grad(set_to_none=True)
    return _Result(totals, gradients, draws)


def _has_drawn_since(seed: int, device: torch.device) -> bool:
    """Say whether the global generator of the CPU, or of the model's card, has moved on from this seed."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    for generator in generators:
        untouched = torch.Generator(generator.device).manual_seed(seed)
        if not torch.equal(generator.get_state(), untouched.get_state()):
            return True
    return False


def _largest_difference(first: dict[str, Tensor], second: dict[str, Tensor]) -> tuple[float, str]:
    """Return the largest difference of one parameter's gradient, as a share of that gradient, and the parameter.

    Parameters are compared one by one, or a small head with a loss of its own would be lost in the whole.
    """
    whole = float(torch.nn.utils.get_total_norm(list(first.values())))
    shares = [(0.0, "")]
    for name in first.keys() | second.keys():
        one, other = first.get(name, torch.zeros(())), second.get(name, torch.zeros(()))
        size = max(float(one.norm()), float(other.norm()), NEGLIGIBLE_SHARE * whole)
        if size > 0:
            shares.append((float((one - other).norm()) / size, name))
    return max(shares)


def _differ(one: float, other: float) -> bool:
    return abs(one - other) > LOSS_TOLERANCE * max(abs(one), abs(other))


def _causes(model: DetectionModel, result: _Result, other_losses: Sequence[str]) -> str:
    causes = []
    learning = [norm for norm in batch_norms(model) if norm.training]
    if learning:
        causes.append(f"Its {len(learning)} BatchNorm layers without pretrained statistics see only their own pass.")
    if result.draws_random_numbers:
        causes.append("It draws random numbers, which are others in another split.")
    if not causes and other_losses:
        causes.append(
            f"The likely cause is that {' and '.join(other_losses)} is divided by a count of its own pass, and not by "
            "one of the step's normalisers."
        )
    return " ".join(causes) or "Some layer mixes the images of a pass."


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default, a card's convolutions round their fp32 operands to ten bits."""
    was_allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = was_allowed
