"""Starting YOLOS from a detector in the Hub's naming, or from a plain ViT."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from memdet.errors import WeightsError
from memdet.models.inputs import PATCH
from memdet.models.pretrained.loading import load_exactly, resized_grid, with_unused
from memdet.models.pretrained.plain_vit import PlainVit, is_plain_vit, plain_vit, require_heads
from memdet.models.pretrained.sources import Pretrained, find_pretrained
from memdet.models.set_prediction.weights import fit_class_layer, hub_name_of, repeated_queries
from memdet.models.yolos.network import MID_POSITIONS
from memdet.models.yolos.spec import YolosSpec

TOKENS = "vit.embeddings.detection_tokens"
# A position table has a row for the class token, then one for each patch, then one for each detection token.
POSITIONS = "vit.embeddings.position_embeddings"
CLASS_LAYER = ("class_labels_classifier.layers.2.weight", "class_labels_classifier.layers.2.bias")
FROM_PLAIN_VIT = (
    (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"^cls_token", "embeddings.cls_token"),
    (r"^blocks\.", "encoder.layer."),
    (r"^norm\.", "layernorm."),
    (r"attn\.qkv", "attention.attention.qkv"),
    (r"attn\.proj", "attention.output.dense"),
    (r"mlp\.fc1", "intermediate.dense"),
    (r"mlp\.fc2", "output.dense"),
    (r"norm1", "layernorm_before"),
    (r"norm2", "layernorm_after"),
    (r"^", "vit."),
)
BACKBONE_WARNING = (
    "Warning: from a backbone alone YOLOS learns very slowly; its authors train for 150 epochs of COCO. "
    "On a small dataset use --weights coco, or --preset vitdet_s."
)


def load_yolos(
    model: nn.Module, spec: YolosSpec, source: str | Pretrained, classes: Sequence[str], may_reset: bool
) -> list[str]:
    """Do what `DetectionModel.load_pretrained` describes."""
    pretrained = find_pretrained(source, spec)
    require_heads(pretrained, spec.heads)
    model_state = model.state_dict()

    if is_plain_vit(pretrained.tensors):
        vit = plain_vit(pretrained)
        tensors = _from_backbone(vit, spec, model_state[POSITIONS])
        heads = {name for name in model_state if not name.startswith("vit.")}
        fresh = heads | {TOKENS, MID_POSITIONS}
        notes = [with_unused(BACKBONE_WARNING, vit.unused)]
    else:
        tensors = dict(pretrained.tensors)
        notes = _fit_tokens(tensors, pretrained, spec)
        fresh, class_notes = fit_class_layer(tensors, model_state, CLASS_LAYER, pretrained, classes, may_reset)
        notes += class_notes

    load_exactly(model, tensors, pretrained.name, fresh, may_reset)
    return notes


def _from_backbone(vit: PlainVit, spec: YolosSpec, model_positions: Tensor) -> dict[str, Tensor]:
    """Return the ViT's tensors under YOLOS's names. The detection tokens' positions stay the model's own."""
    tensors = {}
    for name, tensor in vit.tensors.items():
        if name == "pos_embed":
            continue
        name = hub_name_of(name, FROM_PLAIN_VIT)
        if ".qkv." in name:
            for part, rows in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                tensors[name.replace("qkv", part)] = rows
        else:
            tensors[name] = tensor

    table = vit.tensors["pos_embed"]  # (1, 1 + patches, C)
    if table.shape[-1] == spec.width:  # one of another width is left for `load_exactly` to report
        of_patches = resized_grid(table[:, 1:], (vit.grid_side, vit.grid_side), _grid(spec.position_size))
        of_tokens = model_positions[:, -spec.detection_tokens :].to(table)
        table = torch.cat([table[:, :1], of_patches, of_tokens], dim=1)
    tensors[POSITIONS] = table
    return tensors


def _fit_tokens(tensors: dict[str, Tensor], pretrained: Pretrained, spec: YolosSpec) -> list[str]:
    """Fit the position tables to the model's grid, and the detection tokens to its number of them. Return notes."""
    if TOKENS not in tensors or POSITIONS not in tensors:
        return []
    old_size = _position_size(pretrained, spec)
    old_grid = _grid(old_size)
    new_grid = _grid(spec.position_size)
    old_patches = old_grid[0] * old_grid[1]
    old_count = tensors[TOKENS].shape[1]
    if tensors[POSITIONS].shape[1] != 1 + old_patches + old_count:
        raise WeightsError(
            f"{pretrained.name} has position tables for another size than {list(old_size)}. "
            "Put its config.json beside it, or set model.position_size."
        )

    source_tokens = torch.arange(spec.detection_tokens) % old_count
    for name in (POSITIONS, MID_POSITIONS):
        if name not in tensors:
            continue
        of_class, of_patches, of_tokens = tensors[name].float().split([1, old_patches, old_count], dim=-2)
        of_patches = resized_grid(of_patches, old_grid, new_grid)
        tensors[name] = torch.cat([of_class, of_patches, of_tokens[..., source_tokens, :]], dim=-2)
    tensors[TOKENS] = repeated_queries(tensors[TOKENS], spec.detection_tokens)

    notes = []
    if old_grid != new_grid:
        notes.append("The position tables are resized for this model's input.")
    if old_count != spec.detection_tokens:
        notes.append(f"The model's {spec.detection_tokens} detection tokens start from the weights' {old_count}.")
    return notes


def _position_size(pretrained: Pretrained, spec: YolosSpec) -> Sequence[int]:
    """Return the height and width that the weights' position tables span. A run and the Hub name it differently."""
    size = pretrained.config.get("position_size") or pretrained.config.get("image_size") or spec.position_size
    is_pair = isinstance(size, list | tuple) and len(size) == 2
    if not is_pair or any(type(side) is not int for side in size):
        raise WeightsError(f"{pretrained.name}: image_size in its config.json is not a height and a width.")
    return size


def _grid(size: Sequence[int]) -> tuple[int, int]:
    """Turn a height and a width in pixels into patches."""
    return size[0] // PATCH, size[1] // PATCH
