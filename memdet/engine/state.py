"""All that changes while a run trains, and its way into and out of a checkpoint.

The optimizer's state is stored by parameter name, so that it outlives a change of groups, of shards or of precision.
"""

import logging
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from memdet.engine.moments import converted_like
from memdet.engine.offload import HostAdamW
from memdet.engine.optimizer import trained_parameters
from memdet.engine.recovery import Recovery
from memdet.engine.step import TrainStep
from memdet.execution import MemorySettings
from memdet.runs.migrate import upgrade_memory_settings

Content = dict[str, Any]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainState:
    """Every rank has one, with equal weights, and calls its methods in step with the others."""

    recovery: Recovery
    planned: MemorySettings

    @property
    def train_step(self) -> TrainStep:
        return self.recovery.train_step

    def state_dict(self) -> Content:
        """Return a checkpoint's content, which is complete on the main rank. It does not show how the run was split."""
        train_step = self.train_step
        optimizer = train_step.optimizer
        names = stored_names(train_step.model)
        if isinstance(optimizer, HostAdamW):
            optimizer.transfers.synchronize()

        optimizer_state = {names[each]: self._whole_state(each) for each in trained_parameters(optimizer)}
        average = {}
        average_updates = 0
        if train_step.ema:
            average = {names[parameter]: tensor for parameter, tensor in train_step.ema.tensors.items()}
            average_updates = train_step.ema.updates
        memory_by_rank = train_step.comm.all_gather({"given": self._given(), "reached": asdict(self.recovery.memory)})
        return {
            "model": train_step.model.state_dict(),
            "optimizer": optimizer_state,
            "optimizer_state": self.planned.optimizer_state,  # its kind: fp32, host or 8bit
            "scaler": train_step.scaler.state_dict(),
            "average": average,
            "average_updates": average_updates,
            "memory": memory_by_rank,
        }

    def load_state_dict(self, content: Content) -> None:
        """Load all but the weights from the main rank's `content`. The large parts are sent a parameter at a time."""
        train_step = self.train_step
        comm = train_step.comm
        names = stored_names(train_step.model)
        small_parts = comm.on_main(partial(_small_parts, content))

        parameters = trained_parameters(train_step.optimizer)
        owned = set(train_step.shard.owned(parameters))
        for parameter in parameters:
            state = comm.on_main(partial(_take, content, "optimizer", names[parameter]))
            if state and parameter in owned:
                _load_state(train_step.optimizer, parameter, state)

        if train_step.ema and small_parts["average_updates"]:
            train_step.ema.updates = small_parts["average_updates"]
            for parameter, average in train_step.ema.tensors.items():
                saved = comm.on_main(partial(_take, content, "average", names[parameter]))
                if saved is not None:  # a parameter that was frozen has none
                    average.copy_(saved)

        if small_parts["scaler"]:
            train_step.scaler.load_state_dict(small_parts["scaler"])
        if len(small_parts["memory"]) == comm.world_size:
            self._restore_memory(**small_parts["memory"][comm.rank])

        before = small_parts["optimizer_state"]
        now = self.planned.optimizer_state
        if before != now and "8bit" in (before, now):
            logger.info("The optimizer's state is converted from %s to %s.", before, now)

    def _restore_memory(self, given: Content, reached: Content) -> None:
        """On a CPU, go on with the settings that recovery had `reached`, so that sums keep their order and their bits.

        A card's sums have no fixed order anyway, so it starts from its plan again, and may now have more memory free.
        """
        if upgrade_memory_settings(given) == self._given() and self.train_step.target.device == "cpu":
            self.recovery.adopt(replace(self.planned, **reached))

    def _given(self) -> Content:
        """Return the memory settings and the limit with which this run was started."""
        return asdict(self.planned) | {"limit_bytes": self.recovery.meter.limit_bytes}

    def _whole_state(self, parameter: Tensor) -> Content:
        """Return a parameter's optimizer state, from whichever rank owns it."""
        state = self.train_step.optimizer.state.get(parameter, {})
        if self.train_step.shard.count == 1:
            return state
        whole: Content = {}
        for part in self.train_step.comm.gather(_host_copy(state)):
            whole.update(part)
        return whole


def stored_names(model: nn.Module) -> dict[Tensor, str]:
    """Return the name under which each tensor is stored.

    It is the name in the weights file, which does not change with a library's modules. A tensor that the file joins
    with others keeps its module's name.
    """
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    names.update({tensor: name for name, tensor in model.state_dict(keep_vars=True).items()})
    return names


def _small_parts(content: Content) -> Content:
    return {key: value for key, value in content.items() if key not in ("optimizer", "average")}


def _take(content: Content, section: str, name: str) -> Any:
    return _host_copy(content[section].pop(name, None))  # popped, so that it is freed as the loading goes


def _host_copy(value: Any) -> Any:
    """Copy tensors to the host. A view of a large block, as the EMA's are, would carry all of it to another rank."""
    if isinstance(value, dict):
        return {key: _host_copy(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True)
    return value


def _load_state(optimizer: Optimizer, parameter: Tensor, saved: Content) -> None:
    """Copy into the state that exists, so that loading needs no memory on the device."""
    held = optimizer.state[parameter]
    saved = converted_like(saved, held)
    counts_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    for key, value in saved.items():
        if isinstance(held.get(key), Tensor):
            held[key].copy_(value)
        elif isinstance(value, Tensor) and (key != "step" or counts_on_device):
            held[key] = value.to(parameter.device)
        else:
            held[key] = value
