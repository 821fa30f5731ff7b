"""A ViTDet trained with memdet, as a lazy config for detectron2's main branch.

The model is built from detectron2's own classes. The few subclasses here add what memdet's small ViTDets have beyond
the paper, and are used only if this model needs them.
"""

from collections import UserList
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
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
from torch import Tensor, nn

spec = SimpleNamespace()  # `memdet export` writes the model's values here


class SmallViT(ViT):
    """ViT's parameters, with what memdet's small models add.

    With `class_token`, the first row of pos_embed is a token that sees every patch and that every window sees.
    With `tapped_blocks`, the output is the sum of those blocks' normalised outputs.
    """

    def __init__(self, *, class_token: bool, tapped_blocks: list[int], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.class_tokens = int(class_token)
        self.tapped_blocks = list(tapped_blocks)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        patches = self.patch_embed(images)  # (B, H, W, C)
        grid = patches.shape[1:3]
        patches = patches + utils.get_abs_pos(self.pos_embed, True, grid)
        class_token = self.pos_embed[:, : self.class_tokens].expand(len(patches), -1, -1)  # (B, 1 or 0, C)
        tokens = torch.cat([class_token, patches.flatten(1, 2)], dim=1)

        tapped = []
        for index, block in enumerate(self.blocks):
            tokens = tokens + block.drop_path(self.attend(block.attn, block.norm1(tokens), grid, block.window_size))
            tokens = tokens + block.drop_path(block.mlp(block.norm2(tokens)))
            if index in self.tapped_blocks:
                tapped.append(F.layer_norm(tokens, tokens.shape[-1:]))
        if tapped:
            tokens = torch.stack(tapped).sum(dim=0)
        return {"last_feat": tokens[:, self.class_tokens :].unflatten(1, grid).permute(0, 3, 1, 2)}

    def attend(self, attn: Any, tokens: Tensor, grid: torch.Size, window: int) -> Tensor:
        """Run a block's attention on (B, T, C) tokens, of which the first may be the class token."""

        def project(x: Tensor) -> Tensor:
            """Return the queries, keys and values, (3, B * heads, T, D)."""
            return attn.qkv(x).unflatten(2, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4).flatten(1, 2)

        def weighted_sum(scores: Tensor, values: Tensor) -> Tensor:
            """Return (B, queries, C)."""
            return (scores.softmax(dim=-1) @ values).unflatten(0, (-1, attn.num_heads)).transpose(1, 2).flatten(2)

        # The class token attends to the whole image.
        first_patch = self.class_tokens
        queries, keys, values = project(tokens)
        class_output = weighted_sum(attn.scale * queries[:, :first_patch] @ keys.mT, values)

        # A patch attends to its window, and to the class token, which has no relative position.
        patches = tokens[:, first_patch:].unflatten(1, grid)
        if window:
            patches, padded_grid = utils.window_partition(patches, window)
        shape = patches.shape[1:3]
        class_token = tokens[:, :first_patch].repeat_interleave(len(patches) // len(tokens), dim=0)
        queries, keys, values = project(torch.cat([class_token, patches.flatten(1, 2)], dim=1))
        queries = queries[:, first_patch:]
        class_scores = attn.scale * queries @ keys[:, :first_patch].mT
        scores = attn.scale * queries @ keys[:, first_patch:].mT
        scores = utils.add_decomposed_rel_pos(scores, queries, attn.rel_pos_h, attn.rel_pos_w, shape, shape)
        patches = weighted_sum(torch.cat([class_scores, scores], dim=-1), values).unflatten(1, shape)
        if window:
            patches = utils.window_unpartition(patches.contiguous(), window, padded_grid, grid)
        return attn.proj(torch.cat([class_output, patches.flatten(1, 2)], dim=1))


class SmallPyramid(SimpleFeaturePyramid):
    """With `stem_channels`, convolutions on the pixels add detail to the two finest levels.

    The ViT's own map is one more output, `last_feat`.
    """

    size_divisibility = spec.size_divisor  # without square_pad, the base class asks for no padding at all

    def __init__(self, *, out_channels: int, stem_channels: int, **arguments: Any) -> None:
        super().__init__(out_channels=out_channels, **arguments)
        width = stem_channels
        half_width = (width + 1) // 2

        def layer(in_channels: int, stride: int) -> list[nn.Module]:
            return [nn.Conv2d(in_channels, width, stride + 2, stride, 1), get_norm("LN", width), nn.GELU()]

        self.stem = nn.ModuleDict()
        if stem_channels:
            self.stem.to_4 = nn.Sequential(
                nn.Conv2d(3, half_width, 4, 2, 1), nn.GELU(), *layer(half_width, 2), *layer(width, 1)
            )
            self.stem.to_8 = nn.Sequential(*layer(width, 2))
            self.stem.out_4 = Conv2d(width, out_channels, 1, bias=False, norm=get_norm("LN", out_channels))
            self.stem.out_8 = Conv2d(width, out_channels, 1, bias=False, norm=get_norm("LN", out_channels))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        levels = self.net(images)
        levels |= {f"p{number}": getattr(self, f"simfp_{number}")(levels["last_feat"]) for number in range(2, 6)}
        (levels["p6"],) = self.top_block(levels["p5"])
        if self.stem:
            fine = self.stem["to_4"](images)
            levels["p2"] = levels["p2"] + self.stem["out_4"](fine)
            levels["p3"] = levels["p3"] + self.stem["out_8"](self.stem["to_8"](fine))
        return levels


class TokenPooler(ROIPooler):
    """Pools from the pyramid and from the ViT's own map, which comes last. Each RoI's two results share one row."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.vit_pooler = ROIPooler(spec.class_pool, [1 / spec.patch_size], 0, "ROIAlignV2")

    def forward(self, maps: list[Tensor], boxes: list[Any]) -> Tensor:
        features = super().forward(maps[:-1], boxes)
        vit_features = self.vit_pooler(maps[-1:], boxes)
        return torch.cat([features.flatten(1), vit_features.flatten(1)], dim=1)


class TokenHead(roi_heads.FastRCNNConvFCHead):
    """Runs the box head on the first part of each row, and hands the ViT's features on to the predictor."""

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        shape = spec.channels, spec.box_pool, spec.box_pool
        end = spec.channels * spec.box_pool**2
        return super().forward(rows[:, :end].unflatten(1, shape)), rows[:, end:]


class TokenPredictor(roi_heads.FastRCNNOutputLayers):
    """Lets the ViT's features change which class an object has, but not how likely it is that there is one."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.cls_token_score = nn.Linear(spec.width * spec.class_pool**2, self.num_classes, bias=False)

    def forward(self, features: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        box_features, vit_features = features
        logits, deltas = super().forward(box_features)
        class_logits = logits[:, :-1]
        background_logit = logits[:, -1:]
        class_log_probs = (class_logits + self.cls_token_score(vit_features)).log_softmax(dim=1)
        object_logit = class_logits.logsumexp(dim=1, keepdim=True)
        return torch.cat([class_log_probs + object_logit, background_logit], dim=1), deltas


def backbone() -> Any:
    net = L(ViT)(
        img_size=spec.image_size,
        patch_size=spec.patch_size,
        embed_dim=spec.width,
        depth=spec.depth,
        num_heads=spec.heads,
        drop_path_rate=spec.drop_path,
        norm_layer=partial(nn.LayerNorm, eps=spec.norm_eps),
        use_rel_pos=True,
        window_size=spec.window_size,
        window_block_indexes=spec.window_blocks,
        pretrain_img_size=spec.position_grid * spec.patch_size,
    )
    if spec.class_token or spec.tapped_blocks:
        net.update(_target_=SmallViT, class_token=spec.class_token, tapped_blocks=spec.tapped_blocks)
    pyramid = L(SimpleFeaturePyramid)(
        net=net,
        in_feature="last_feat",
        out_channels=spec.channels,
        scale_factors=[4.0, 2.0, 1.0, 0.5],
        top_block=L(LastLevelMaxPool)(),
        square_pad=spec.square_side,
    )
    if spec.stem_channels or spec.class_pool or not spec.square_side:
        pyramid.update(_target_=SmallPyramid, stem_channels=spec.stem_channels)
    return pyramid


def proposal_generator() -> Any:
    return L(RPN)(
        in_features=["p2", "p3", "p4", "p5", "p6"],
        head=L(StandardRPNHead)(
            in_channels=spec.channels, num_anchors=len(spec.aspect_ratios), conv_dims=[-1] * spec.rpn_convs
        ),
        anchor_generator=L(DefaultAnchorGenerator)(
            sizes=[[spec.anchor_size * 2**level] for level in range(len(spec.strides))],
            aspect_ratios=spec.aspect_ratios,
            strides=spec.strides,
            offset=0.0,
        ),
        anchor_matcher=L(Matcher)(thresholds=spec.anchor_ious, labels=[0, -1, 1], allow_low_quality_matches=True),
        box2box_transform=L(Box2BoxTransform)(weights=[1.0, 1.0, 1.0, 1.0]),
        batch_size_per_image=spec.anchor_samples,
        positive_fraction=0.5,
        pre_nms_topk=spec.pre_nms_topk,
        post_nms_topk=spec.post_nms_topk,
        nms_thresh=spec.rpn_nms_threshold,
    )


def pooler(side: int) -> Any:
    return L(ROIPooler)(
        output_size=side,
        scales=[1 / stride for stride in spec.strides[:4]],
        sampling_ratio=0,
        pooler_type="ROIAlignV2",
        canonical_box_size=7 * spec.anchor_size,
    )


def box_stage(index: int) -> tuple[Any, Any, Any]:
    """Return the box head, the predictor and the matcher of one stage."""
    head = L(roi_heads.FastRCNNConvFCHead)(
        input_shape=L(ShapeSpec)(channels=spec.channels, height=spec.box_pool, width=spec.box_pool),
        conv_dims=[spec.channels] * spec.box_convs,
        fc_dims=spec.box_fcs,
        conv_norm="LN",
    )
    predictor = L(roi_heads.FastRCNNOutputLayers)(
        input_shape=L(ShapeSpec)(channels=spec.box_fcs[-1] if spec.box_fcs else spec.channels * spec.box_pool**2),
        num_classes=spec.num_classes,
        box2box_transform=L(Box2BoxTransform)(weights=spec.stage_weights[index]),
        cls_agnostic_bbox_reg=spec.cascade,
        test_score_thresh=spec.score_threshold,
        test_nms_thresh=spec.nms_threshold,
        test_topk_per_image=spec.max_detections,
    )
    if spec.class_pool:
        head._target_ = TokenHead
        predictor._target_ = TokenPredictor
    matcher = L(Matcher)(thresholds=[spec.stage_ious[index]], labels=[0, 1], allow_low_quality_matches=False)
    return head, predictor, matcher


def box_and_mask_heads() -> Any:
    heads = L(roi_heads.CascadeROIHeads if spec.cascade else roi_heads.StandardROIHeads)(
        num_classes=spec.num_classes,
        batch_size_per_image=spec.roi_samples,
        positive_fraction=spec.foreground_share,
        box_in_features=["p2", "p3", "p4", "p5"],
        box_pooler=pooler(spec.box_pool),
    )
    if spec.class_pool:
        heads.box_in_features.append("last_feat")
        heads.box_pooler._target_ = TokenPooler
    if spec.cascade:
        stages = [box_stage(index) for index in range(len(spec.stage_ious))]
        heads.box_heads, heads.box_predictors, heads.proposal_matchers = map(list, zip(*stages, strict=True))
    else:
        heads.box_head, heads.box_predictor, heads.proposal_matcher = box_stage(0)
    if spec.masks:
        heads.mask_in_features = ["p2", "p3", "p4", "p5"]
        heads.mask_pooler = pooler(spec.mask_pool)
        heads.mask_head = L(roi_heads.MaskRCNNConvUpsampleHead)(
            input_shape=L(ShapeSpec)(channels=spec.channels, height=spec.mask_pool, width=spec.mask_pool),
            num_classes=spec.num_classes,
            conv_dims=[spec.mask_channels] * (spec.mask_convs + 1),
            conv_norm="LN",
        )
    return heads


model = L(GeneralizedRCNN)(
    backbone=backbone(),
    proposal_generator=proposal_generator(),
    roi_heads=box_and_mask_heads(),
    pixel_mean=spec.pixel_mean,
    pixel_std=spec.pixel_std,
    input_format="RGB",
)

metadata = dict(thing_classes=UserList(spec.classes))  # in a plain list, omegaconf would read "${...}" and "???"

dataloader = dict(
    test=L(build_detection_test_loader)(
        dataset=L(get_detection_dataset_dicts)(names="???", filter_empty=False),
        mapper=L(DatasetMapper)(
            is_train=False,
            augmentations=[L(ResizeShortestEdge)(short_edge_length=spec.image_size, max_size=spec.image_size)],
            image_format="RGB",
        ),
    ),
    evaluator=L(COCOEvaluator)(dataset_name="${..test.dataset.names}", max_dets_per_image=spec.max_detections),
)

train = dict(
    init_checkpoint=str(Path(__file__).with_name("model.pth")),
    output_dir="./output",
    device="cuda",
    ddp=dict(broadcast_buffers=False),
)
