"""Going on with a run that detectron2's own script began."""

import logging
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn

from memdet.config.lazy import instantiate
from memdet.errors import WeightsError
from memdet.models.pretrained.checkpoint_files import read_checkpoint
from memdet.runs.checkpoints import Checkpoint, Progress

POINTER_FILE = "last_checkpoint"  # holds the name of detectron2's newest checkpoint

logger = logging.getLogger(__name__)


def last_detectron2_checkpoint(folder: Path, optimizer: DictConfig, model: nn.Module) -> Checkpoint:
    """Read detectron2's newest checkpoint in `folder` as one of memdet's. `model` gives only names and shapes."""
    path = folder / (folder / POINTER_FILE).read_text(encoding="utf-8").strip()
    way_out = f"To start a new run from its weights, leave out --resume and give --weights {path}"
    saved = read_checkpoint(path)
    trainer = saved.get("trainer", saved)
    state = trainer.get("_trainer", trainer).get("optimizer")
    if state is None or "iteration" not in saved:
        raise WeightsError(f"{path} lacks the optimizer's state or the iteration. {way_out}")
    by_name = _state_by_name(state, optimizer, model)
    if by_name is None:
        raise WeightsError(f"{path} was trained with other parameter groups than this config gives. {way_out}")
    content = {
        "model": saved["model"],
        "optimizer": by_name,
        "optimizer_state": "fp32",
        "scaler": {},
        "memory": [],
        "average": {},
        "average_updates": 0,
    }
    logger.info("The run goes on from detectron2's %s, with its optimizer state.", path)
    return Checkpoint(path, content, Progress(steps=saved["iteration"] + 1))


def _state_by_name(saved: dict[str, Any], optimizer: DictConfig, model: nn.Module) -> dict[str, Any] | None:
    """Return each parameter's optimizer state by its name, or None if `saved` is of other parameters.

    torch saves the state by number, and numbers the parameters in the order of their groups.
    """
    parameters = []
    for group in instantiate(optimizer.params, model=model):
        if isinstance(group, dict):
            parameters += group["params"]
        else:  # a bare parameter
            parameters.append(group)
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    if len(numbers) != len(parameters):
        return None

    states = {}
    for parameter, number in zip(parameters, numbers, strict=True):
        state = saved["state"].get(number, {})
        moments = [value for value in state.values() if torch.is_tensor(value) and value.dim() > 0]
        if any(moment.shape != parameter.shape for moment in moments):
            return None
        states[parameter] = state
    return {name: states[parameter] for name, parameter in model.named_parameters() if parameter in states}
