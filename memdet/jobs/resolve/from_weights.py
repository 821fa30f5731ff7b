"""The keys that follow from the starting weights: the model's shape, and how it expects its images."""

import logging
from collections.abc import Mapping
from typing import Any

from memdet.config.architecture import architecture_of, architecture_of_run, describing_file
from memdet.config.defaults import spec_of
from memdet.config.draft import Change, Draft
from memdet.config.lazy import target_of, to_plain
from memdet.config.presets import ADDRESSES, PRESETS, SHORT_SIDE_RANGE, closest_preset
from memdet.config.registered import constructor_defaults
from memdet.jobs.resolve.from_run import StoredRun
from memdet.models.pretrained.architecture import Architecture
from memdet.models.pretrained.sources import KEYWORDS
from memdet.models.registry import MODELS
from memdet.runs.description import RunDescription
from memdet.runs.weights import run_of

NOT_INHERITED = ("num_classes", "oriented", *ADDRESSES)  # the first two follow the data
SIZES_IN_PIXELS = ("image_size", "position_size")
AUGMENTATION = "dataloader.train.augmentation"

logger = logging.getLogger(__name__)


def changes(draft: Draft, resumed: StoredRun | None) -> list[Change]:
    """Return what the weights imply for the keys that nobody has set. A resumed run keeps what it began with."""
    if draft.is_detectron2:
        return []
    if resumed:
        began_with = resumed.record.setting("train").get("init_checkpoint")
        keys = _implied_keys(draft, began_with, resumed.record, resumed.file)
        return [Change(key, value, "The run began with this.", file=resumed.file) for key, value in keys.items()]

    weights = str(draft.get("train.init_checkpoint"))
    file = describing_file(weights)
    keys = _implied_keys(draft, weights, run_of(weights), file)
    if keys:
        listed = ", ".join(f"{key}={value}".replace(" ", "") for key, value in keys.items())
        logger.info("To match %s, this run has %s.", weights, listed)
    return [Change(key, value, f"This matches the weights, {weights}.", file=file) for key, value in keys.items()]


def _implied_keys(draft: Draft, weights: Any, run: RunDescription | None, file: str) -> dict[str, Any]:
    """`run` is the record that describes the weights, if they belong to a run."""
    model = to_plain(draft.config.model)
    if weights in KEYWORDS:  # a preset is made for its own published weights
        architecture = None
    elif run:
        architecture = architecture_of_run(run, file)
    elif not target_of(draft.config.model).family:  # a file's config.json says nothing of a user's arguments
        architecture = None
    else:
        architecture = architecture_of(weights)

    keys = {}
    is_for_another_backbone = architecture and architecture.is_backbone and model.get("backbone")
    if architecture and not is_for_another_backbone:
        for key, value in _keys_for(architecture, draft, model).items():
            if _is_open(draft, key, model):
                keys[key] = value
    if "model.short_side" in keys:
        usual_short_side = (_argument_defaults(draft) | model)["short_side"]
        keys |= _training_sides(draft, keys["model.short_side"] / usual_short_side, run)
    if run:  # what was fitted to its data must not be chosen anew
        keys |= {f"model.{name}": value for name, value in run.arguments.items() if model.get(name) == "auto"}
    return keys


def _is_open(draft: Draft, key: str, model: Mapping[str, Any]) -> bool:
    """Say whether nobody has set a key. What cannot be marked as a default is compared with the model's own."""
    if key in draft.defaults:
        return True
    if not key.startswith("model.") or key in draft.explicit:
        return False
    name = key.removeprefix("model.")
    if name not in model:
        return True
    return not _can_be_marked(model[name]) and model[name] == to_plain(_argument_defaults(draft).get(name))


def _can_be_marked(value: Any) -> bool:
    """`auto` marks a number, a switch or a list of them. It cannot mark text, a map or a list of lists."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float)


def _keys_for(architecture: Architecture, draft: Draft, model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys in which the weights differ from the config, whose model has the arguments `model`."""
    model_class = target_of(draft.config.model)
    family = getattr(model_class, "family", "")
    preset = draft.name
    if preset not in PRESETS:  # a config that began as one
        preset = closest_preset(family, model) or MODELS.name_of(model_class) or ""

    # Weights of another preset change no shape. They are then refused, rather than overrule the name that was given.
    wanted = dict(architecture.arguments) if architecture.fits(preset) else {}
    present = dict(model)
    if architecture.is_backbone or PRESETS.get(architecture.preset) == family:
        wanted |= architecture.input_arguments
        defaults = _argument_defaults(draft)
        for name in architecture.input_arguments.keys() & defaults.keys():
            present.setdefault(name, defaults[name])

    # Weights that have a mask head keep it, unless the data has no masks. Weights that have none may gain one.
    if not wanted.get("masks"):
        wanted.pop("masks", None)
    # Weights whose patches get resized, as RF-DETR's are for RF-DETR-Seg, see the same grid in a smaller image.
    patch_size = wanted.get("patch_size", model.get("patch_size"))
    if architecture.arguments.get("patch_size", patch_size) != patch_size:
        wanted = {name: value for name, value in wanted.items() if name not in SIZES_IN_PIXELS}

    keys = {}
    for name, value in wanted.items():
        if name in present and name not in NOT_INHERITED and value not in (present[name], "auto"):
            key = "train.image_size" if name == "image_size" else f"model.{name}"
            keys[key] = value

    # The same share of a deeper or a shallower ViT is frozen.
    if keys.get("model.depth") and "model.depth" in draft.defaults and family and model_class.has_vit:
        frozen = draft.get("train.freeze_blocks")
        same_share = frozen * keys["model.depth"] // model["depth"]
        if same_share != frozen:
            keys["train.freeze_blocks"] = same_share
    return keys


def _argument_defaults(draft: Draft) -> dict[str, Any]:
    """Return what the model takes for the arguments that a config leaves out."""
    cls = target_of(draft.config.model)
    spec = spec_of(cls)
    of_family = spec().plain() if spec else {}
    return of_family | constructor_defaults(cls)


def _training_sides(draft: Draft, factor: float, run: RunDescription | None) -> dict[str, Any]:
    """The range of short sides in training follows the one that is tested on. A run has its own."""
    stored = run.setting(*AUGMENTATION.split(".")) if run else {}
    keys = {}
    for name in SHORT_SIDE_RANGE:
        key = f"{AUGMENTATION}.{name}"
        if key in draft.defaults:
            scaled = min(round(draft.get(key) * factor, 4), 1.0)
            keys[key] = stored.get(name, scaled)
    return keys
