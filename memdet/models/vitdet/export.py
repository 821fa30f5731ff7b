"""Exporting ViTDet: as an ONNX graph, and as a config with weights for detectron2."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memdet.errors import InputError
from memdet.execution import Execution
from memdet.models.exporting import TRACED_SHAPE, Exporter, OnnxGraph, exporter_for
from memdet.models.inputs import PATCH
from memdet.models.vitdet.export_attention import TraceableAttention
from memdet.models.vitdet.heads import BOX_POOL, MASK_POOL
from memdet.models.vitdet.layers import NORM_EPS
from memdet.models.vitdet.model import ViTDet
from memdet.models.vitdet.pyramid import STRIDES, Pyramid
from memdet.models.vitdet.roi_losses import STAGE_CODERS, STAGE_IOUS
from memdet.models.vitdet.rpn import ASPECT_RATIOS, NMS_IOU
from memdet.models.vitdet.spec import NEGATIVE_IOU, SIZE_DIVISOR, ViTDetSpec
from memdet.structures import Instances

TEMPLATE = Path(__file__).parent / "templates" / "detectron2_config.py"
TEMPLATE_PLACEHOLDER = "spec = SimpleNamespace()  # `memdet export` writes the model's values here"


@exporter_for.register(ViTDet)
class ViTDetExporter(Exporter):
    library = "detectron2"
    model: ViTDet

    def onnx_graph(self, size: tuple[int, int], fixed_shape: bool) -> OnnxGraph:
        from memdet.models.vitdet.export_graph import TRANSLATIONS, GraphViTDet  # which imports onnxscript

        spec = self.model.spec
        model = self._copy_sharing_weights()
        any_shape = not fixed_shape and not spec.square_pad
        if isinstance(model.backbone, Pyramid):
            for block in model.backbone.net.blocks:
                block.attn = TraceableAttention(block.attn, spec.leading_tokens)
        elif not model.backbone.net.traces_any_shape:
            any_shape = False

        if any_shape:
            height, width = spec.padded_size(*model.largest_input())
            traced_shape = TRACED_SHAPE
        else:
            height, width = spec.padded_size(*size)
            traced_shape = (height, width)
        return OnnxGraph(
            module=GraphViTDet(model),
            inputs={"image": torch.zeros(1, 3, *traced_shape, dtype=torch.uint8), "size": torch.tensor([traced_shape])},
            preprocessing=dict(
                height=height, width=width, resize="fit", longest_side=spec.image_size, pad="bottom and right"
            ),
            any_shape=any_shape,
            pad_to_multiple=SIZE_DIVISOR if any_shape else 0,
            translations=TRANSLATIONS,
        )

    def write_library_config(self, folder: Path, classes: Sequence[str]) -> None:
        for name in ("backbone", "register_tokens", "swiglu"):
            if getattr(self.model.spec, name):
                raise InputError(f"This run has model.{name}, which detectron2's ViTDet lacks. Use --format onnx.")
        if self.model.spec.oriented:
            raise InputError(
                "This model predicts oriented boxes, for which detectron2 has no matching head. Use --format onnx."
            )
        before, after = TEMPLATE.read_text(encoding="utf-8").split(TEMPLATE_PLACEHOLDER)
        values = _template_values(self.model.spec, classes)
        # The values are escaped to ASCII, since detectron2 reads the file in the system's encoding.
        lines = [f"    {name}={value!a},\n" for name, value in values.items() if f"spec.{name}" in after]
        config = f"{before}spec = SimpleNamespace(\n{''.join(lines)}){after}"
        (folder / "config.py").write_text(config, encoding="utf-8")

    def detect_all(self, image: Tensor) -> Instances:
        model = self._copy_sharing_weights()
        model.roi_heads.spec = replace(model.spec, score_threshold=0)
        return model.detect([image], Execution())[0]

    def _copy_sharing_weights(self) -> ViTDet:
        """Return a copy of the model whose modules can be replaced. Its parameters are the original's own."""
        already_copied = {id(parameter): parameter for parameter in self.model.parameters()}
        return deepcopy(self.model, already_copied)


def _template_values(spec: ViTDetSpec, classes: Sequence[str]) -> dict[str, Any]:
    """Return the model's arguments, and the constants that detectron2 takes as arguments too."""
    return spec.plain() | dict(
        window_blocks=[block for block in range(spec.depth) if spec.window_of(block)],
        tapped_blocks=spec.tapped_blocks,
        square_side=spec.padded_size(1, 1)[0] if spec.square_pad else 0,
        size_divisor=SIZE_DIVISOR,
        patch_size=PATCH,
        norm_eps=NORM_EPS,
        strides=list(STRIDES),
        aspect_ratios=list(ASPECT_RATIOS),
        anchor_ious=[NEGATIVE_IOU, spec.anchor_iou],
        rpn_nms_threshold=NMS_IOU,
        stage_ious=list(STAGE_IOUS),
        stage_weights=[[coder.shift_weight] * 2 + [coder.scale_weight] * 2 for coder in STAGE_CODERS],
        box_pool=BOX_POOL,
        mask_pool=MASK_POOL,
        classes=list(classes),
    )
