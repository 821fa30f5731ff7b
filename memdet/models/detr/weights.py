"""Starting DETR from a detector in the Hub's naming, or from a ResNet of timm, torchvision or transformers."""

import re
from collections.abc import Sequence

from torch import Tensor, nn

from memdet.models.detr.network import HUB_NAMES, RESNET
from memdet.models.detr.spec import DetrSpec
from memdet.models.pretrained.loading import load_exactly, with_unused
from memdet.models.pretrained.plain_vit import require_heads
from memdet.models.pretrained.sources import Pretrained, find_pretrained
from memdet.models.set_prediction.weights import fit_class_layer, repeated_queries, under_hub_names

QUERIES = "model.query_position_embeddings.weight"
CLASS_LAYER = ("class_labels_classifier.weight", "class_labels_classifier.bias")
FROM_OTHER_RESNETS = (
    # A bare ResNet goes where DETR has its own.
    (r"^(resnet\.)?(?=embedder\.|encoder\.stages\.|conv1\.|bn1\.|layer\d\.)", RESNET),
    # timm's and torchvision's names become transformers': those of the stem, the stages, and a block's layers.
    (r"\.model\.conv1\.", ".model.embedder.embedder.convolution."),
    (r"\.model\.bn1\.", ".model.embedder.embedder.normalization."),
    *((rf"\.layer{index + 1}\.", f".encoder.stages.{index}.layers.") for index in range(4)),
    *((rf"\.conv{index + 1}\.", f".layer.{index}.convolution.") for index in range(3)),
    *((rf"\.bn{index + 1}\.", f".layer.{index}.normalization.") for index in range(3)),
    (r"\.downsample\.0\.", ".shortcut.convolution."),
    (r"\.downsample\.1\.", ".shortcut.normalization."),
)
UNUSED = r"num_batches_tracked$|^(fc|classifier)\."
BACKBONE_WARNING = (
    "Warning: from a backbone alone DETR learns very slowly; its authors train for 300 epochs of COCO. "
    "On a small dataset use --weights coco, or --preset vitdet_s."
)


def load_detr(
    model: nn.Module, spec: DetrSpec, source: str | Pretrained, classes: Sequence[str], may_reset: bool
) -> list[str]:
    """Do what `DetectionModel.load_pretrained` describes."""
    pretrained = find_pretrained(source, spec)
    require_heads(pretrained, spec.heads)
    model_state = model.state_dict()
    used = {name: tensor for name, tensor in pretrained.tensors.items() if not re.search(UNUSED, name)}
    tensors = under_hub_names(used, (*HUB_NAMES, *FROM_OTHER_RESNETS))

    is_backbone = all(name.startswith(RESNET) for name in tensors)
    if is_backbone:
        fresh = {name for name in model_state if not name.startswith(RESNET)}
        notes = [BACKBONE_WARNING]
    else:
        fresh, notes = fit_class_layer(tensors, model_state, CLASS_LAYER, pretrained, classes, may_reset)
        notes += _fit_queries(tensors, spec)
    load_exactly(model, tensors, pretrained.name, fresh, may_reset)

    # The note lists the first word of each name. This makes one entry of all the norms' counters.
    unused = [re.sub(r".*\.(?=num_batches_tracked$)", "", name) for name in pretrained.tensors if name not in used]
    notes[-1] = with_unused(notes[-1], unused)
    return notes


def _fit_queries(tensors: dict[str, Tensor], spec: DetrSpec) -> list[str]:
    """Cut or repeat the queries to the model's number of them. Return notes."""
    if QUERIES not in tensors or len(tensors[QUERIES]) == spec.queries:
        return []
    known_count = len(tensors[QUERIES])
    tensors[QUERIES] = repeated_queries(tensors[QUERIES], spec.queries)
    return [f"The model's {spec.queries} queries start from the weights' {known_count}."]
