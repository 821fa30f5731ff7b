"""Which preset suits some weights, and which arguments that preset's model then takes.

Each family recognises its own weights, in its `architecture.py`. This module asks them, and matches the presets.
"""

import os
from dataclasses import replace
from pathlib import Path

from memdet.config.presets import PRESETS, closest_preset
from memdet.config.received import require_data
from memdet.errors import MemdetError, WeightsError
from memdet.models import FAMILIES, architecture_modules, model_class
from memdet.models.pretrained.architecture import REFUSED, STATISTICS, Architecture, config_from_shapes
from memdet.models.pretrained.sources import KEYWORDS, Pretrained, read_description
from memdet.models.registry import MODELS
from memdet.runs.description import DETECTRON2_FAMILY, RunDescription
from memdet.runs.layout import CONFIG_FILE
from memdet.runs.own_class import called_arguments
from memdet.runs.weights import run_of, weights_file


def architecture_of(location: str) -> Architecture | None:
    """Describe a run, weights with a config.json, or a bare file. None says that nothing is known of them."""
    if location in KEYWORDS:
        return None
    file = describing_file(location)
    run = run_of(location)
    if run:
        return architecture_of_run(run, file)

    try:
        described = read_description(weights_file(location))
    except WeightsError:
        if os.path.exists(os.path.expanduser(location)):
            raise
        return None  # a plan can do without them, and loading them will say why they are out of reach
    try:
        found = _ask_the_families(described, location)
    except MemdetError:
        raise
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise WeightsError(f"{file} is damaged: a value is of the wrong kind ({error}).") from error

    if found.preset:
        require_data(found.arguments, file, "model", taken_by=model_class(PRESETS[found.preset]))
    return replace(found, input_arguments=found.input_arguments | described.preprocessing.statistics())


def architecture_of_run(run: RunDescription, file: str) -> Architecture | None:
    if run.family == DETECTRON2_FAMILY:
        return None
    if run.family not in FAMILIES:
        return _architecture_of_own_model(run, file)
    require_data(run.arguments, file, "arguments", taken_by=model_class(run.family))
    preset = closest_preset(run.family, run.arguments)
    if not preset:
        return None
    names = getattr(architecture_modules().get(run.family), "RUN_INPUT_ARGUMENTS", STATISTICS)
    inputs = {name: run.arguments[name] for name in names if name in run.arguments}
    return Architecture(preset, run.arguments, input_arguments=inputs)


def _architecture_of_own_model(run: RunDescription, file: str) -> Architecture:
    """Its registered name is its preset. If it is a subclass, the weights also fit a preset of its base."""
    cls = MODELS.find(run.family)
    arguments = run.arguments | called_arguments(run)
    require_data(arguments, file, "arguments", taken_by=cls)
    base = closest_preset(cls.family, arguments) if cls else ""
    return Architecture(run.family, arguments, also_fits=(base,) if base else ())


def describing_file(weights: str) -> str:
    """Name the file that describes the model, for messages."""
    path = Path(os.path.expanduser(weights_file(weights)))
    if not os.path.exists(path):
        return f"{weights}/config.json"  # on the Hub
    folder = path if path.is_dir() else path.parent
    for name in (CONFIG_FILE, "config.json", "config.py"):
        if (folder / name).is_file():
            return str(folder / name)
    return str(path)


def _ask_the_families(described: Pretrained, source: str) -> Architecture:
    config = described.config or config_from_shapes(described.tensors)
    kind = config.get("model_type", "")
    if kind in REFUSED:
        raise WeightsError(f"{source} is {REFUSED[kind]}. Take --preset rfdetr_medium or detr_r50 instead.")
    for family, module in architecture_modules().items():
        found: Architecture | None = module.describe(config, described.preprocessing, source)
        if found:
            return replace(found, preset=found.preset or closest_preset(family, found.resembles))
    return Architecture(is_backbone=True)  # which says nothing of the model around it
