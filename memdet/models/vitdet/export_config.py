"""A lazy config from which detectron2's main branch builds the same ViTDet. This writes text; it imports none of it."""

import re
from collections.abc import Sequence

from memdet.models.inputs import PATCH, PIXEL_MEAN, PIXEL_STD
from memdet.models.vitdet.export_subclasses import CLASS_TOKEN_VIT, PADDED_PYRAMID, STEM_PYRAMID, TAPPED_VIT
from memdet.models.vitdet.heads import BOX_POOL, MASK_POOL
from memdet.models.vitdet.layers import NORM_EPS
from memdet.models.vitdet.pyramid import STRIDES
from memdet.models.vitdet.regions import STAGE_CODERS, STAGE_IOUS
from memdet.models.vitdet.rpn import ASPECT_RATIOS, NMS_IOU
from memdet.models.vitdet.spec import NEGATIVE_IOU, ViTDetSpec

CHECKPOINT_FILE = "model.pth"

_IMPORTS = '''\
"""A ViTDet trained with memdet, for detectron2's main branch."""

from functools import partial
from pathlib import Path

import torch
from detectron2.config import LazyCall as L
from detectron2.data import DatasetMapper, build_detection_test_loader, get_detection_dataset_dicts
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.evaluation import COCOEvaluator
from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import GeneralizedRCNN, SimpleFeaturePyramid, ViT, roi_heads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone import utils
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
'''


def lazy_config(spec: ViTDetSpec, classes: Sequence[str]) -> str:
    parts = (_backbone(spec), _proposal_generator(spec), _roi_heads(spec), _top_level(spec, classes))
    subclasses = (
        CLASS_TOKEN_VIT if spec.class_token else "",
        TAPPED_VIT.format(base=_untapped_vit(spec), blocks=spec.tapped_blocks) if spec.taps else "",
        "" if spec.square_pad else PADDED_PYRAMID,
        STEM_PYRAMID.format(base=_stemless_pyramid(spec), width=spec.stem_channels) if spec.stem_channels else "",
    )
    return re.sub(r"\n{4,}", "\n\n\n", "".join((_IMPORTS, *subclasses, *parts)))


def _untapped_vit(spec: ViTDetSpec) -> str:
    return "ClassTokenViT" if spec.class_token else "ViT"


def _stemless_pyramid(spec: ViTDetSpec) -> str:
    return "SimpleFeaturePyramid" if spec.square_pad else "PaddedPyramid"


def _backbone(spec: ViTDetSpec) -> str:
    return f"""
backbone = L({"StemPyramid" if spec.stem_channels else _stemless_pyramid(spec)})(
    net=L({"TappedViT" if spec.taps else _untapped_vit(spec)})(
        img_size={spec.image_size},
        patch_size={PATCH},
        embed_dim={spec.width},
        depth={spec.depth},
        num_heads={spec.heads},
        drop_path_rate={spec.drop_path},
        norm_layer=partial(torch.nn.LayerNorm, eps={NORM_EPS}),
        use_rel_pos=True,
        window_size={spec.window_size},
        window_block_indexes={[block for block in range(spec.depth) if spec.window_of(block)]},
        pretrain_img_size={spec.position_grid * PATCH},
    ),
    in_feature="last_feat",
    out_channels={spec.channels},
    scale_factors=[4.0, 2.0, 1.0, 0.5],
    top_block=L(LastLevelMaxPool)(),
    square_pad={spec.padded_size(1, 1)[0] if spec.square_pad else 0},
)
"""


def _proposal_generator(spec: ViTDetSpec) -> str:
    return f"""
proposal_generator = L(RPN)(
    in_features=["p2", "p3", "p4", "p5", "p6"],
    head=L(StandardRPNHead)(
        in_channels={spec.channels}, num_anchors={len(ASPECT_RATIOS)}, conv_dims={[-1] * spec.rpn_convs}
    ),
    anchor_generator=L(DefaultAnchorGenerator)(
        sizes={[[spec.anchor_size * 2**level] for level in range(len(STRIDES))]},
        aspect_ratios={list(ASPECT_RATIOS)},
        strides={list(STRIDES)},
        offset=0.0,
    ),
    anchor_matcher=L(Matcher)(
        thresholds={[NEGATIVE_IOU, spec.anchor_iou]}, labels=[0, -1, 1], allow_low_quality_matches=True
    ),
    box2box_transform=L(Box2BoxTransform)(weights=[1.0, 1.0, 1.0, 1.0]),
    batch_size_per_image={spec.anchor_samples},
    positive_fraction=0.5,
    pre_nms_topk={list(spec.pre_nms_topk)},
    post_nms_topk={list(spec.post_nms_topk)},
    nms_thresh={NMS_IOU},
)
"""


def _roi_heads(spec: ViTDetSpec) -> str:
    weights = [[coder.shift_weight] * 2 + [coder.scale_weight] * 2 for coder in STAGE_CODERS]
    stages = f"""\
    box_head=box_head(),
    box_predictor=box_predictor({weights[0]}),
    proposal_matcher=matcher({STAGE_IOUS[0]}),"""
    if spec.cascade:
        stages = f"""\
    box_heads=[box_head() for _ in range({len(STAGE_IOUS)})],
    box_predictors=[box_predictor(weights) for weights in {weights}],
    proposal_matchers=[matcher(iou) for iou in {list(STAGE_IOUS)}],"""
    masks = f"""
    mask_in_features=["p2", "p3", "p4", "p5"],
    mask_pooler=pooler({MASK_POOL}),
    mask_head=L(roi_heads.MaskRCNNConvUpsampleHead)(
        input_shape=L(ShapeSpec)(channels={spec.channels}, height={MASK_POOL}, width={MASK_POOL}),
        num_classes={spec.num_classes},
        conv_dims={[spec.mask_channels] * (spec.mask_convs + 1)},
        conv_norm="LN",
    ),"""
    return f"""{_head_parts(spec)}

heads = L(roi_heads.{"CascadeROIHeads" if spec.cascade else "StandardROIHeads"})(
    num_classes={spec.num_classes},
    batch_size_per_image={spec.roi_samples},
    positive_fraction={spec.foreground_share},
    box_in_features=["p2", "p3", "p4", "p5"],
    box_pooler=pooler({BOX_POOL}),
{stages}{masks if spec.masks else ""}
)
"""


def _head_parts(spec: ViTDetSpec) -> str:
    return f"""

def pooler(side):
    return L(ROIPooler)(
        output_size=side,
        scales=[1 / 4, 1 / 8, 1 / 16, 1 / 32],
        sampling_ratio=0,
        pooler_type="ROIAlignV2",
        canonical_box_size={7 * spec.anchor_size},
    )


def matcher(iou):
    return L(Matcher)(thresholds=[iou], labels=[0, 1], allow_low_quality_matches=False)


def box_head():
    return L(roi_heads.FastRCNNConvFCHead)(
        input_shape=L(ShapeSpec)(channels={spec.channels}, height={BOX_POOL}, width={BOX_POOL}),
        conv_dims={[spec.channels] * spec.box_convs},
        fc_dims={list(spec.box_fcs)},
        conv_norm="LN",
    )


def box_predictor(weights):
    return L(roi_heads.FastRCNNOutputLayers)(
        input_shape=L(ShapeSpec)(channels={spec.box_fcs[-1] if spec.box_fcs else spec.channels * BOX_POOL**2}),
        num_classes={spec.num_classes},
        box2box_transform=L(Box2BoxTransform)(weights=weights),
        cls_agnostic_bbox_reg={bool(spec.cascade)},
        test_score_thresh={spec.score_threshold},
        test_nms_thresh={spec.nms_threshold},
        test_topk_per_image={spec.max_detections},
    )
"""


def _top_level(spec: ViTDetSpec, classes: Sequence[str]) -> str:
    # Escaped twice: detectron2 reads this file in the system's encoding, and omegaconf would resolve "${...}".
    names = ascii([name.replace("${", r"\${") for name in classes])
    return f"""
model = L(GeneralizedRCNN)(
    backbone=backbone,
    proposal_generator=proposal_generator,
    roi_heads=heads,
    pixel_mean={list(PIXEL_MEAN)},
    pixel_std={list(PIXEL_STD)},
    input_format="RGB",
)
del backbone, proposal_generator, heads  # they are copied into `model`, so an override of these would do nothing

metadata = dict(thing_classes={names})

dataloader = dict(
    test=L(build_detection_test_loader)(
        dataset=L(get_detection_dataset_dicts)(names="???", filter_empty=False),
        mapper=L(DatasetMapper)(
            is_train=False,
            augmentations=[L(ResizeShortestEdge)(short_edge_length={spec.image_size}, max_size={spec.image_size})],
            image_format="RGB",
        ),
    ),
    evaluator=L(COCOEvaluator)(dataset_name="${{..test.dataset.names}}", max_dets_per_image={spec.max_detections}),
)

train = dict(
    init_checkpoint=str(Path(__file__).with_name("{CHECKPOINT_FILE}")),
    output_dir="./output",
    device="cuda",
    ddp=dict(broadcast_buffers=False),
)
"""
