"""Loading starting weights into ViTDet: a whole detector under detectron2's names, or an image backbone alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from memdet.errors import WeightsError
from memdet.models.backbones import Backbone
from memdet.models.pretrained.classes import ClassMatch, match_classes, take_rows
from memdet.models.pretrained.loading import load_exactly, resized_grid, unused_note, with_unused
from memdet.models.pretrained.plain_vit import is_plain_vit, plain_vit, require_heads
from memdet.models.pretrained.sources import Pretrained, find_pretrained
from memdet.models.vitdet.attention import resize_rel_pos
from memdet.models.vitdet.spec import ViTDetSpec

# Parts of the parameters' names.
VIT = "backbone.net."
STEM = "backbone.stem."
MASK_HEAD = "roi_heads.mask_head."
TOKEN_SCORE = "cls_token_score."
ORIENTATION = "orientation_pred."
REL_POS = ".rel_pos_"
NOT_WEIGHTS = ("pixel_mean", "pixel_std", "proposal_generator.anchor_generator.")  # detectron2's buffers

# These arguments change what the same tensors compute. Fine-tuning gets used to a change in the second group.
ARGUMENTS_THAT_MUST_MATCH = ("backbone", "class_token", "taps")
ARGUMENTS_THAT_MAY_DIFFER = ("anchor_size", "window_size", "global_blocks", "global_up_to", "square_pad")


@dataclass
class Checkpoint:
    """Pretrained tensors under the model's names, while they are being adapted to the model."""

    tensors: dict[str, Tensor]
    skipped: set[str] = field(default_factory=set)  # names that are not loaded, so the model keeps its random values
    notes: list[str] = field(default_factory=list)  # for the user


def load_vitdet(
    model: nn.Module, spec: ViTDetSpec, source: str | Pretrained, classes: Sequence[str], may_reset: bool
) -> list[str]:
    """Load the weights into the model, and return notes for the user. See `DetectionModel.load_pretrained`."""
    if spec.backbone and source == "coco":
        raise WeightsError(
            "The published COCO weights are for memdet's own ViT. With model.backbone, use --weights backbone."
        )
    if spec.backbone and source == "backbone":
        return _load_other_backbone(model, None, may_reset)
    pretrained = find_pretrained(source, spec)
    is_detector = any(name.startswith("roi_heads.") for name in pretrained.tensors)
    if spec.backbone and not is_detector:
        return _load_other_backbone(model, pretrained, may_reset)

    require_heads(pretrained, spec.heads)
    model_state = model.state_dict()
    if is_plain_vit(pretrained.tensors):
        checkpoint = _from_backbone(pretrained, model_state, spec)
    else:
        checkpoint = _from_detector(pretrained, model_state, spec, classes, may_reset)
    _resize_position_tables(checkpoint, model_state, spec)
    load_exactly(model, checkpoint.tensors, pretrained.name, checkpoint.skipped, may_reset)
    return checkpoint.notes


def class_layers(match: ClassMatch, cascade: bool = False) -> dict[str, tuple[list[int | None], int]]:
    """Describe the layers that have rows for each class, by a part of their names.

    Each value gives the rows to take from the pretrained layer, with None for a new row, and how many rows it has.
    """
    count = match.known_count
    layers = {
        "cls_score.": ([*match.rows, count], count + 1),  # the background is last
        TOKEN_SCORE: (match.rows, count),
        "mask_head.predictor.": (match.rows, count),
    }
    if not cascade:  # a cascade's stages predict one box for all classes
        layers["bbox_pred."] = (_repeat_rows(match.rows, 4), 4 * count)
    return layers


def _repeat_rows(class_rows: Sequence[int | None], per_class: int) -> list[int | None]:
    """Return the rows to take from a layer that has `per_class` successive rows for each class."""
    rows: list[int | None] = []
    for row in class_rows:
        if row is None:
            rows += [None] * per_class
        else:
            rows += range(per_class * row, per_class * (row + 1))
    return rows


def _load_other_backbone(model: nn.Module, pretrained: Pretrained | None, may_reset: bool) -> list[str]:
    """Load the network that `model.backbone` names, from a file, or for None from its own published weights."""
    if not may_reset:
        raise WeightsError("These weights are a backbone alone, so there is no detector to score. Give --weights RUN.")
    backbone = model.get_submodule(VIT.rstrip("."))
    assert isinstance(backbone, Backbone)
    return [*backbone.load_pretrained(pretrained), "The pyramid and the heads start from random values."]


def _from_backbone(pretrained: Pretrained, model_state: dict[str, Tensor], spec: ViTDetSpec) -> Checkpoint:
    """Take the ViT from an image backbone, such as MAE or DINOv2."""
    vit = plain_vit(pretrained, registers=spec.register_tokens > 0, swiglu=spec.swiglu)
    vit_tensors = dict(vit.tensors)
    if spec.class_token and "cls_token" in vit_tensors:
        # Here the class token has no parameter of its own: it is the first row of the position table.
        vit_tensors["pos_embed"][:, :1] += vit_tensors.pop("cls_token")
    unused = [name for name in vit_tensors if name.startswith(("cls_token", "norm."))]  # ViTDet has no final norm
    tensors = {VIT + name: tensor for name, tensor in vit_tensors.items() if name not in unused}

    heads = {name for name in model_state if not name.startswith(VIT)}
    # Relative positions that the file lacks stay at zero, where they change nothing.
    missing_rel_pos = {name for name in model_state if REL_POS in name and name not in tensors}
    note = "The weights are a backbone alone: the pyramid and the heads start from random values."
    return Checkpoint(tensors, heads | missing_rel_pos, [with_unused(note, [*vit.unused, *unused])])


def _from_detector(
    pretrained: Pretrained, model_state: dict[str, Tensor], spec: ViTDetSpec, classes: Sequence[str], may_reset: bool
) -> Checkpoint:
    """Take the weights of a whole detector, whose classes and optional parts may differ from the model's."""
    buffers = [name for name in pretrained.tensors if name.startswith(NOT_WEIGHTS)]
    checkpoint = Checkpoint({name: tensor for name, tensor in pretrained.tensors.items() if name not in buffers})

    score_biases = [tensor for name, tensor in checkpoint.tensors.items() if name.endswith("cls_score.bias")]
    if score_biases:  # without them this is no detector, which `load_exactly` will say
        pretrained_classes = len(score_biases[0]) - 1  # the last row is the background's
        match = match_classes(pretrained, pretrained_classes, classes, may_reset)
        _adapt_mask_head(checkpoint, model_state, spec)
        _adapt_class_layers(checkpoint, model_state, match, spec)
        _adapt_orientation_layers(checkpoint, model_state, spec)

    if note := unused_note(buffers):
        checkpoint.notes.append(note)
    checkpoint.notes += _compare_arguments(pretrained, spec, may_reset)

    has_stem = any(name.startswith(STEM) for name in checkpoint.tensors)
    needs_stem = any(name.startswith(STEM) for name in model_state)
    if needs_stem and not has_stem:
        if not may_reset:
            raise WeightsError(f"{pretrained.name} was trained without a stem. Set model.stem_channels=0.")
        _add_inactive_stem(checkpoint, model_state)

    for name, tensor in model_state.items():
        if TOKEN_SCORE in name and name not in checkpoint.tensors:
            checkpoint.tensors[name] = torch.zeros_like(tensor)  # at zero, this layer changes no score
    return checkpoint


def _adapt_mask_head(checkpoint: Checkpoint, model_state: dict[str, Tensor], spec: ViTDetSpec) -> None:
    """Skip the mask head if only one of the weights and the model has it."""
    pretrained_names = {name for name in checkpoint.tensors if name.startswith(MASK_HEAD)}
    if pretrained_names and not spec.masks:
        checkpoint.skipped |= pretrained_names
        checkpoint.notes.append("The weights' mask head is left out, since this model predicts boxes alone.")
    elif spec.masks and not pretrained_names:
        checkpoint.skipped |= {name for name in model_state if name.startswith(MASK_HEAD)}
        checkpoint.notes.append("The weights have no mask head, so it starts from random values.")


def _adapt_orientation_layers(checkpoint: Checkpoint, model_state: dict[str, Tensor], spec: ViTDetSpec) -> None:
    """Add or drop the layers that turn the boxes. All the other layers mean the same in both kinds of model."""
    pretrained_names = {name for name in checkpoint.tensors if ORIENTATION in name}
    if pretrained_names and not spec.oriented:
        checkpoint.skipped |= pretrained_names
        checkpoint.notes.append("The weights predict oriented boxes, and this model the upright boxes around them.")
    elif spec.oriented and not pretrained_names:
        for name, tensor in model_state.items():
            if ORIENTATION in name:
                checkpoint.tensors[name] = torch.zeros_like(tensor)
        checkpoint.notes.append("The weights predict upright boxes, so this model has yet to learn to turn them.")


def _adapt_class_layers(
    checkpoint: Checkpoint, model_state: dict[str, Tensor], match: ClassMatch, spec: ViTDetSpec
) -> None:
    """Keep the rows of the classes that the weights know. The other classes' rows keep their random values."""
    tensors = checkpoint.tensors
    for layer, (rows, pretrained_length) in class_layers(match, spec.cascade).items():
        names = [name for name in tensors if layer in name and name in model_state]
        for name in names:
            if not match.keeps_any:
                checkpoint.skipped.add(name)
            elif len(tensors[name]) == pretrained_length:
                tensors[name] = take_rows(tensors[name], model_state[name], rows)
    checkpoint.notes.append(match.note)


def _compare_arguments(pretrained: Pretrained, spec: ViTDetSpec, may_reset: bool) -> list[str]:
    """Refuse, or return a note for, each argument with which a run's weights would compute something else."""
    arguments = spec.plain()
    notes = []
    for name in (*ARGUMENTS_THAT_MUST_MATCH, *ARGUMENTS_THAT_MAY_DIFFER):
        trained_with = pretrained.config.get(name, arguments[name])
        if trained_with == arguments[name]:
            continue
        difference = f"{pretrained.name} was trained with model.{name}={trained_with}, not {arguments[name]}."
        if name in ARGUMENTS_THAT_MUST_MATCH or not may_reset:
            raise WeightsError(f"{difference} Set model.{name} to the value that the weights were trained with.")
        notes.append(difference)
    return notes


def _add_inactive_stem(checkpoint: Checkpoint, model_state: dict[str, Tensor]) -> None:
    """Add the model's random stem with its last norms scaled to zero, so that it leaves the trained pyramid alone."""
    last_scales = (STEM + "out_4.norm.weight", STEM + "out_8.norm.weight")
    for name, tensor in model_state.items():
        if name in last_scales:
            checkpoint.tensors[name] = torch.zeros_like(tensor)
        elif name.startswith(STEM):
            checkpoint.tensors[name] = tensor.clone()
    checkpoint.notes.append("The weights have no stem, so a new one is added, whose output starts at zero.")


def _resize_position_tables(checkpoint: Checkpoint, model_state: dict[str, Tensor], spec: ViTDetSpec) -> None:
    """Interpolate the absolute and relative position tables that were made for another input or window size."""
    resized = {}
    for name, table in checkpoint.tensors.items():
        if name not in model_state or table.shape == model_state[name].shape:
            continue
        if REL_POS in name:
            resized[name] = resize_rel_pos(table.float(), len(model_state[name]))
        elif name.endswith(".pos_embed"):
            resized[name] = _resize_pos_embed(table.float(), spec.position_grid)
    if resized:
        checkpoint.tensors.update(resized)
        checkpoint.notes.append("The position tables are resized for this model's input.")


def _resize_pos_embed(table: Tensor, new_side: int) -> Tensor:
    """Resize (1, 1 + side², C) to (1, 1 + new_side², C). The class token's row stays as it is."""
    side = math.isqrt(table.shape[1])
    grid = resized_grid(table[:, -(side**2) :], (side, side), (new_side, new_side))
    return torch.cat([table[:, :1], grid], dim=1)
