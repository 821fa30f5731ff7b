"""Starting RF-DETR from a detector in the Hub's naming, which is the `rfdetr` package's, or from DINOv2."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import cycle

import torch
from torch import Tensor

from memdet.errors import WeightsError
from memdet.models.pretrained.classes import match_classes, take_rows
from memdet.models.pretrained.loading import load_exactly, resized_grid, resized_patch_kernel, with_unused
from memdet.models.pretrained.plain_vit import is_plain_vit, plain_vit, require_heads
from memdet.models.pretrained.sources import Pretrained, find_pretrained
from memdet.models.protocol import DetectionModel
from memdet.models.rfdetr.network import HUB_NAMES, MASK_HEAD, VIT
from memdet.models.rfdetr.spec import RfDetrSpec
from memdet.models.set_prediction.weights import repeated_queries, under_hub_names

POSITIONS = f"{VIT}embeddings.position_embeddings"
PATCH_KERNEL = f"{VIT}embeddings.patch_embeddings.projection.weight"
QUERY_TABLES = ("query_feat.weight", "refpoint_embed.weight")  # each has the groups' rows one after another
GROUP_LAYER = re.compile(r"(?P<layer>transformer\.enc_out\w+)\.(?P<group>\d+)\.(?P<rest>.*)")
DECODER_LAYER = re.compile(r"transformer\.decoder\.layers\.(?P<index>\d+)\.(?P<rest>.*)")
BRANCH_ENDS = ("self_attn.out_proj.", "cross_attn.output_proj.", "linear2.")  # of a decoder layer's three residuals
UNUSED = r"\.mask_token$|^classifier\.|^_kp_active_mask$"


def load_rfdetr(
    model: DetectionModel, spec: RfDetrSpec, source: str | Pretrained, classes: Sequence[str], may_reset: bool
) -> list[str]:
    """Do what `DetectionModel.load_pretrained` describes."""
    pretrained = find_pretrained(source, spec)
    require_heads(pretrained, spec.heads)
    model_state = model.state_dict()
    used = {name: tensor for name, tensor in pretrained.tensors.items() if _is_used(name, spec)}

    if is_plain_vit(used):
        tensors = _from_dinov2(pretrained, used, spec)
        fresh = {name for name in model_state if not name.startswith(VIT)}
        notes = ["All of RF-DETR but its ViT starts from random values. --weights coco learns much sooner."]
    else:
        tensors = under_hub_names(used, HUB_NAMES)
        fresh = set()
        notes = _fit_queries(tensors, spec)
        if spec.masks and not any(name.startswith(MASK_HEAD) for name in tensors):
            if not may_reset:
                raise WeightsError(f"{pretrained.name} has no mask head. Set model.masks=False to use it for boxes.")
            fresh = {name for name in model_state if name.startswith(MASK_HEAD)}
            notes.append("These weights are for boxes alone, so the mask head starts from random values.")
            notes += _fit_patches(tensors, spec) + _add_decoder_layers(tensors, spec)
        notes += _fit_classes(tensors, model_state, pretrained, spec, classes, may_reset)
    _fit_positions(tensors, spec)
    load_exactly(model, tensors, pretrained.name, fresh, may_reset)
    if not may_reset:  # weights that train on are shown memdet's own antialiased images
        model.antialias = pretrained.preprocessing.antialias

    # The note lists the first word of each name, which for the mask token would be that of the whole ViT.
    unused = [re.sub(r".*\.(?=mask_token$)", "", name) for name in pretrained.tensors if name not in used]
    notes[-1] = with_unused(notes[-1], unused)
    return notes


def _is_used(name: str, spec: RfDetrSpec) -> bool:
    if MASK_HEAD in name:
        return spec.masks
    return not re.search(UNUSED, name)


def _from_dinov2(pretrained: Pretrained, tensors: dict[str, Tensor], spec: RfDetrSpec) -> dict[str, Tensor]:
    # This refuses the ViTs that memdet cannot run. Its result is of no use here: it has LayerScale folded in, which
    # RF-DETR trains.
    plain_vit(pretrained)
    if not any(".layer_scale1." in name for name in tensors):
        raise WeightsError(
            f"{pretrained.name} is not a DINOv2 in transformers' format, which is what RF-DETR starts from. "
            "Use --weights backbone, or --preset vitdet_s."
        )
    tensors = under_hub_names(tensors, ((r"^(dinov2\.)?", VIT), *HUB_NAMES))
    tensors[PATCH_KERNEL] = resized_patch_kernel(tensors[PATCH_KERNEL], spec.patch_size)
    return tensors


def _fit_positions(tensors: dict[str, Tensor], spec: RfDetrSpec) -> None:
    """Resize the ViT's position table to the model's. One that is not square is left for `load_exactly` to report."""
    if POSITIONS not in tensors:
        return
    of_class, of_patches = tensors[POSITIONS].tensor_split([1], dim=1)
    old_side = math.isqrt(of_patches.shape[1])
    new_side = spec.position_size // spec.patch_size
    if old_side**2 == of_patches.shape[1]:
        of_patches = resized_grid(of_patches, (old_side, old_side), (new_side, new_side))
        tensors[POSITIONS] = torch.cat([of_class, of_patches], dim=1)


def _fit_patches(tensors: dict[str, Tensor], spec: RfDetrSpec) -> list[str]:
    """Resize the patch embedding, since the models for masks have smaller patches than those for boxes."""
    kernel = tensors.get(PATCH_KERNEL)
    if kernel is None or kernel.shape[-1] == spec.patch_size:
        return []
    tensors[PATCH_KERNEL] = resized_patch_kernel(kernel, spec.patch_size)
    return [f"Their patches of {kernel.shape[-1]} pixels are resized to this model's {spec.patch_size}."]


def _add_decoder_layers(tensors: dict[str, Tensor], spec: RfDetrSpec) -> list[str]:
    """Deepen the decoder to the model's, with layers that at first change no detection. Return notes.

    A new layer is a copy of the last one, whose three branches add zero and whose norms neither scale nor shift. All
    that it does is normalise, which the decoder's final norm does anyway.
    """
    matches = [match for match in map(DECODER_LAYER.match, tensors) if match]
    old_count = len({match["index"] for match in matches})
    if not 0 < old_count < spec.decoder_layers:
        return []

    last_layer = {match["rest"]: tensors[match.string] for match in matches if int(match["index"]) == old_count - 1}
    for name, tensor in last_layer.items():
        if name.startswith("norm") and name.endswith(".weight"):
            tensor = torch.ones_like(tensor)
        elif name.startswith(("norm", *BRANCH_ENDS)):
            tensor = torch.zeros_like(tensor)
        for index in range(old_count, spec.decoder_layers):
            tensors[f"transformer.decoder.layers.{index}.{name}"] = tensor
    return [f"Their decoder of {old_count} layers is deepened to {spec.decoder_layers}."]


def _fit_queries(tensors: dict[str, Tensor], spec: RfDetrSpec) -> list[str]:
    """Cut or repeat the groups, and the queries in each. Return notes."""
    group_layers = [match for match in map(GROUP_LAYER.match, tensors) if match]
    old_groups = len({match["group"] for match in group_layers})
    if not old_groups or any(name not in tensors or len(tensors[name]) % old_groups for name in QUERY_TABLES):
        return []  # this is no RF-DETR, which `load_exactly` reports
    old_queries = len(tensors[QUERY_TABLES[0]]) // old_groups
    if old_groups == spec.groups and old_queries == spec.queries:
        return []

    # New group g starts from old group g % old_groups.
    for match in group_layers:
        tensor = tensors.pop(match.string)
        for group in range(int(match["group"]), spec.groups, old_groups):
            tensors[f"{match['layer']}.{group}.{match['rest']}"] = tensor
    for name in QUERY_TABLES:
        by_group = tensors[name].unflatten(0, (old_groups, old_queries))
        by_group = by_group[torch.arange(spec.groups) % old_groups]
        tensors[name] = repeated_queries(by_group, spec.queries).flatten(0, 1)
    return [
        f"The model's {spec.groups} groups of {spec.queries} queries start from the weights' {old_groups} groups of "
        f"{old_queries}."
    ]


def _fit_classes(
    tensors: dict[str, Tensor],
    model_state: Mapping[str, Tensor],
    pretrained: Pretrained,
    spec: RfDetrSpec,
    classes: Sequence[str],
    may_reset: bool,
) -> list[str]:
    """Give the decoder's class layer, and that of each group's proposals, a row for each of `classes`. Return notes."""
    names = [name for name in tensors if "class_embed." in name and name in model_state]
    if not names:
        return []
    old_rows = len(tensors[names[0]])
    has_background = pretrained.config.get("background_row") is True
    match = match_classes(pretrained, old_rows - has_background, classes, may_reset)
    notes = [match.note]

    # These layers also choose the patches that become queries. So, as in the package, a new class starts from an old
    # one, which knows what an object is. But not from one that is kept, whose objects it would then find as its own.
    spare_rows = cycle(match.spare_rows)
    rows = []
    for row in match.rows:
        if row is None:
            row = next(spare_rows, None)
        rows.append(row)

    if spec.background_row and has_background:
        rows.append(match.known_count)
    elif spec.background_row:
        rows.append(None)
    elif has_background:
        notes.append("Their last row, which names no class, is left out. model.background_row=True keeps it.")

    for name in names:
        if len(tensors[name]) == old_rows:
            tensors[name] = take_rows(tensors[name], model_state[name], rows)
    return notes
