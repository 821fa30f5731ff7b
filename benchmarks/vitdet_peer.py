"""The ViTDet that memdet is timed against: detectron2's own, or transformers' backbone under detectron2 0.6's heads."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from memdet.models.inputs import PATCH, PIXEL_MEAN, PIXEL_STD
from memdet.models.vitdet import ViTDet
from memdet.models.vitdet.layers import NORM_EPS, NormedConv
from memdet.models.vitdet.pyramid import STRIDES
from memdet.structures import Sample

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import detectron2_source

LEVELS = ("p2", "p3", "p4", "p5", "p6")


def import_detectron2() -> str:
    """Make the right detectron2 importable, and say which peer that gives."""
    if detectron2_source.source():
        detectron2_source.activate()
        return "detectron2's ViTDet"
    try:
        import detectron2
    except ImportError:
        raise SystemExit(f"This needs detectron2: use environment.yml, or set {detectron2_source.VARIABLE}.") from None
    return f"transformers' VitDetModel under the heads of detectron2 {detectron2.__version__}"


def peer_of(ours: ViTDet) -> nn.Module:
    """Return a `GeneralizedRCNN` with the weights of a ViTDet-B."""
    from detectron2 import model_zoo
    from detectron2.config import instantiate

    spec, from_source = ours.spec, detectron2_source.source()
    if from_source:
        config = model_zoo.get_config("common/models/mask_rcnn_vitdet.py").model
        config.backbone.square_pad = config.backbone.net.img_size = spec.image_size
    else:
        config = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model
        config.update(backbone=None, pixel_mean=PIXEL_MEAN, pixel_std=PIXEL_STD, input_format="RGB")
        config.proposal_generator.head.conv_dims = [-1] * spec.rpn_convs
        config.roi_heads.box_head.update(conv_dims=[spec.channels] * spec.box_convs, fc_dims=list(spec.box_fcs))
        config.roi_heads.box_head.conv_norm = config.roi_heads.mask_head.conv_norm = _PlainNorm
    config.roi_heads.num_classes = spec.num_classes
    model = instantiate(config)
    model.load_state_dict({k: v for k, v in ours.state_dict().items() if from_source or not k.startswith("backbone.")})
    if not from_source:
        model.backbone = _TransformersBackbone(ours)
    return model.to(ours.device)


def inputs_of(samples: Sequence[Sample], records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The samples show whole records, unflipped. Masks stay polygons, as in detectron2's recipe."""
    by_file = {record["file_name"]: record for record in records}
    inputs = []
    for sample in samples:
        record = by_file[sample.file_name]
        scale = sample.image.shape[1] / record["height"]
        outlines = []
        for annotation in record["annotations"]:
            outlines.append([scale * np.asarray(part) for part in annotation["segmentation"]])
        inputs.append(_input_of(sample, outlines))
    return inputs


def boxed_inputs(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """For samples that were made up, each object's outline is its box."""
    inputs = []
    for sample in samples:
        outlines = [[[x0, y0, x1, y0, x1, y1, x0, y1]] for x0, y0, x1, y1 in sample.instances.boxes.tolist()]
        inputs.append(_input_of(sample, outlines))
    return inputs


def _input_of(sample: Sample, outlines: list[Any]) -> dict[str, Any]:
    from detectron2.structures import Boxes, Instances, PolygonMasks

    targets = Instances(
        sample.image.shape[1:],
        gt_boxes=Boxes(sample.instances.boxes),
        gt_classes=sample.instances.classes,
        gt_masks=PolygonMasks(outlines),
    )
    return {"image": sample.image, "instances": targets}


@contextmanager
def checkpointed(peer: Any) -> Iterator[None]:
    """Recompute every block, as `use_act_checkpoint` does, without needing fairscale."""
    blocks = peer.backbone.net.blocks if detectron2_source.source() else peer.backbone.net.encoder.layer
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


class _PlainNorm(nn.Module):
    """LayerNorm over channels in separate operators, as on detectron2's main branch. Release 0.6 has none."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, features: Tensor) -> Tensor:
        centred = features - features.mean(1, keepdim=True)
        unit = centred / (centred.square().mean(1, keepdim=True) + NORM_EPS).sqrt()
        return unit * self.weight[:, None, None] + self.bias[:, None, None]


class _TransformersBackbone(nn.Module):
    def __init__(self, ours: ViTDet) -> None:
        from transformers import VitDetConfig, VitDetModel

        super().__init__()
        spec, self.size_divisibility = ours.spec, ours.spec.image_size  # which pads to the square
        options: dict[str, Any] = {
            "hidden_size": spec.width,
            "num_hidden_layers": spec.depth,
            "num_attention_heads": spec.heads,
            "image_size": spec.image_size,
            "pretrain_image_size": spec.position_grid * PATCH,
            "window_size": spec.window_size,
            "window_block_indices": [block for block in range(spec.depth) if spec.window_of(block)],
            "use_relative_position_embeddings": True,
            "drop_path_rate": spec.drop_path,
        }
        self.net = VitDetModel(VitDetConfig(**options))
        self.net.load_state_dict({_in_transformers(k): v for k, v in ours.backbone.net.state_dict().items()})
        stages = [ours.backbone.get_submodule(f"simfp_{number}") for number in range(2, 1 + len(STRIDES))]
        self.stages = nn.ModuleList(nn.Sequential(*map(_with_plain_norm, stage.children())) for stage in stages)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        last = self.net(pixels).last_hidden_state
        levels = [stage(last) for stage in self.stages]
        return dict(zip(LEVELS, [*levels, levels[-1][:, :, ::2, ::2]], strict=True))


def _in_transformers(name: str) -> str:
    for ours, theirs in (
        ("patch_embed.proj", "embeddings.projection"),
        ("pos_embed", "embeddings.position_embeddings"),
        ("blocks.", "encoder.layer."),
        (".attn.", ".attention."),
    ):
        name = name.replace(ours, theirs)
    return name


def _with_plain_norm(layer: nn.Module) -> Any:
    if isinstance(layer, nn.LayerNorm):
        plain = _PlainNorm(len(layer.weight))
        plain.load_state_dict(layer.state_dict())
        return plain
    copy = deepcopy(layer)
    if isinstance(copy, NormedConv):
        copy.norm = _with_plain_norm(copy.norm)
    return copy
