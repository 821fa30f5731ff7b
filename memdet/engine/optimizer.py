"""Parameter groups, and the optimizer with its gradients and state in place from the start."""

from collections.abc import Iterator
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from memdet.config.lazy import TARGET, instantiate, target_of
from memdet.distributed.sharding import WHOLE, Shard, leave_to_others
from memdet.engine.host_gradients import HostGradients
from memdet.engine.offload import HostAdamW
from memdet.errors import ConfigError
from memdet.execution import OptimizerState
from memdet.models.protocol import DetectionModel

ADAM_ARGUMENTS = ("lr", "betas", "eps", "weight_decay")


def parameter_groups(
    model: DetectionModel,
    base_lr: float,
    layer_decay: float = 1.0,
    backbone_factor: float = 1.0,
    decoder_factor: float = 1.0,
) -> list[dict[str, Any]]:
    """Group the trained parameters by rate and weight decay.

    The ViT's rate is `backbone_factor` times the heads', times `layer_decay` once more for each block from its end.
    A transformer decoder's is `decoder_factor` times the heads'.
    """
    if layer_decay <= 0 or min(backbone_factor, decoder_factor) < 0:
        raise ConfigError(
            "optimizer.params.layer_decay must be positive, and backbone_factor and decoder_factor at least 0."
        )
    depths = {name: model.depth_of(name) for name, _ in model.named_parameters()}
    head_depth = 1 + max(depth or 0 for depth in depths.values())
    undecayed = model.no_weight_decay()

    parameters_by_treatment: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        lr_factor = 1.0
        depth = depths[name]
        if depth is not None:  # it belongs to the backbone
            lr_factor = backbone_factor * layer_decay ** (head_depth - depth)
        if ".decoder." in name:
            lr_factor *= decoder_factor
        has_weight_decay = name not in undecayed
        parameters_by_treatment.setdefault((lr_factor, has_weight_decay), []).append(parameter)

    groups = []
    for (lr_factor, has_weight_decay), parameters in parameters_by_treatment.items():
        group: dict[str, Any] = {"params": parameters, "lr": base_lr * lr_factor}
        if not has_weight_decay:
            group["weight_decay"] = 0.0
        groups.append(group)
    return groups


def build_optimizer(
    config: DictConfig,
    model: nn.Module,
    state: OptimizerState = "fp32",
    shard: Shard = WHOLE,
    offload_gradients: bool = False,
) -> Optimizer:
    """Build the config's `optimizer`, with its state and the gradients in place.

    torch would allocate these during the first step. Done here, step 1 needs as much memory as any other.
    """
    groups = instantiate(config.params, model=model)
    if state != "fp32" and target_of(config) is not torch.optim.AdamW:
        raise ConfigError(f"train.optimizer_state={state} needs the optimizer to be torch.optim.AdamW.")
    try:
        optimizer = _construct(config, groups, state)
    except (ValueError, TypeError, IndexError) as error:
        raise ConfigError(f"The optimizer cannot be built from `optimizer`: {error}") from error
    for group in optimizer.param_groups:
        group["initial_lr"] = group["lr"]

    parameters = trained_parameters(optimizer)
    owned = set(shard.owned(parameters))
    if shard.count > 1:
        leave_to_others(optimizer, [parameter for parameter in parameters if parameter not in owned])

    if isinstance(optimizer, HostAdamW):
        if offload_gradients:  # first, since they cross the bus most often, and pinned memory may run out
            optimizer.offload_gradients()
        optimizer.init_state(owned)
    else:
        _init_state_on_device(optimizer, owned, state)
    hold_gradients(optimizer)
    return optimizer


def _construct(config: DictConfig, groups: Any, state: OptimizerState) -> Optimizer:
    if state == "8bit":
        from memdet.engine.eight_bit import EightBitAdamW  # bitsandbytes takes a second to import

        arguments = {key: instantiate(config[key]) for key in ADAM_ARGUMENTS if key in config}
        return EightBitAdamW(groups, **arguments)
    if state == "host":
        arguments = {str(key): instantiate(config[key]) for key in config if key not in (TARGET, "params")}
        return HostAdamW(groups, **arguments)

    user_chose_a_kernel = not {"fused", "foreach"}.isdisjoint(config)
    if target_of(config) is torch.optim.AdamW and not user_chose_a_kernel:
        # The unfused form on CUDA briefly holds another four bytes for every parameter.
        return instantiate(config, params=groups, fused=True)
    return instantiate(config, params=groups)


def _init_state_on_device(optimizer: Optimizer, owned: set[Tensor], state: OptimizerState) -> None:
    """Allocate AdamW's state for the `owned` parameters. Any other optimizer allocates its own in the first step."""
    for group_index, group in enumerate(optimizer.param_groups):
        is_fused_adamw = type(optimizer) is torch.optim.AdamW and group["fused"] and not group["amsgrad"]
        for index, parameter in enumerate(group["params"]):
            if parameter not in owned:
                continue
            if state == "8bit":
                optimizer.init_state(group, parameter, group_index, index)  # type: ignore[attr-defined]
            elif is_fused_adamw:
                optimizer.state[parameter] = {
                    "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }


def trained_parameters(optimizer: Optimizer) -> list[Tensor]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [parameter for parameter in parameters if parameter.requires_grad]


def host_gradients(optimizer: Optimizer) -> HostGradients | None:
    return optimizer.gradients if isinstance(optimizer, HostAdamW) else None


def host_tensors(optimizer: Optimizer) -> list[Tensor]:
    return optimizer.memory.slabs if isinstance(optimizer, HostAdamW) else []


def hold_gradients(optimizer: Optimizer) -> None:
    """Give every parameter a gradient, so that its update does not depend on whether some image reached it."""
    if host_gradients(optimizer):
        return
    for parameter in trained_parameters(optimizer):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


def set_lr(optimizer: Optimizer, multiplier: float) -> float:
    """Scale every group's initial rate, and return the highest."""
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * multiplier
    return max(group["lr"] for group in optimizer.param_groups)


def step_if(optimizer: Optimizer, is_wanted: Tensor) -> None:
    """Step the optimizer if `is_wanted`, a bool on the device.

    A fused optimizer reads the condition there, as it does from a GradScaler. For any other, the host has to wait.
    """
    if all(group.get("fused") for group in optimizer.param_groups):
        optimizer.found_inf = (~is_wanted).float()  # type: ignore[attr-defined]
        optimizer.step()
    elif is_wanted:
        optimizer.step()


def resident_tensors(model: nn.Module, optimizer: Optimizer) -> Iterator[Tensor]:
    """Yield what stays on the device between steps."""
    yield from model.parameters()
    yield from model.buffers()
    yield from (parameter.grad for parameter in model.parameters() if parameter.grad is not None)
    if not isinstance(optimizer, HostAdamW):
        for state in optimizer.state.values():
            yield from (value for value in state.values() if isinstance(value, Tensor))
