"""RF-DETR: a DINOv2 with windows, a first stage that proposes boxes, and a decoder that refines them.

Training runs G groups of Q queries, each matched with the objects on its own, so that every object teaches G queries
(Chen et al. 2023). Prediction runs the first group alone. With `masks`, the model is RF-DETR-Seg.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.pretrained.sources import Pretrained
from memdet.models.protocol import autocast_layers
from memdet.models.rfdetr.backbone import project, windowed_tokens
from memdet.models.rfdetr.grid import Grid, GridTables, grid_tables
from memdet.models.rfdetr.mask_head import MaskFactors, chosen_masks, mask_factors
from memdet.models.rfdetr.mask_loss import MaskCriterion
from memdet.models.rfdetr.network import HUB_NAMES, build_network
from memdet.models.rfdetr.proposals import apply_deltas, best_patches, propose
from memdet.models.rfdetr.spec import RfDetrSpec
from memdet.models.rfdetr.weights import load_rfdetr
from memdet.models.set_prediction.detector import BatchDetections, Ranking, SetDetector, ranked_corners
from memdet.models.set_prediction.layers import in_full_precision, sine_embedding
from memdet.models.set_prediction.losses import iou_aware_losses
from memdet.models.set_prediction.targets import Targets
from memdet.structures import Sample

UNDECAYED = r"\.embeddings\.|\.encoder\.layer\..*\.bias$"  # besides the norms: the ViT's embeddings and biases


class _DetectorOutputs(NamedTuple):
    logits: Tensor  # (S, B, Q, K)
    boxes: Tensor  # (S, B, Q, 4)
    # The mask head starts from these three.
    memory: Tensor  # (B, patches, C) the backbone's features
    proposal_tokens: Tensor  # (G, B, Q, C)
    tokens: Tensor  # (layers, B, G × Q, C) after each decoder layer


class RfDetr(SetDetector):
    """Takes the fields of `RfDetrSpec` as keyword arguments."""

    family = "rfdetr"
    spec_type = RfDetrSpec
    title = "RF-DETR"
    spec: RfDetrSpec

    def __init__(self, **arguments: Any) -> None:
        spec = RfDetrSpec.of(arguments)
        super().__init__(spec, build_network(spec), HUB_NAMES)

    def outputs(self, pixels: Tensor, execution: Execution, *constants: Tensor) -> tuple[Tensor, Tensor]:
        """The sets are each group's proposals, and then each group's result after each decoder layer."""
        result = self._run_detector(pixels, execution, constants)
        return result.logits, result.boxes

    def outputs_with_masks(
        self, pixels: Tensor, execution: Execution, *constants: Tensor
    ) -> tuple[Tensor, Tensor, MaskFactors]:
        """Return what `outputs` does, and the masks' factors: in training of every stage, and else of the last."""
        result = self._run_detector(pixels, execution, constants)
        if self.training:
            proposal_tokens = result.proposal_tokens.transpose(0, 1).flatten(1, 2)
            tokens = torch.cat([proposal_tokens[None], result.tokens])  # (1 + layers, B, G × Q, C)
        else:
            tokens = result.tokens[-1:]

        rows, columns = self._grid(pixels)
        features = result.memory.mT.unflatten(2, (rows, columns))
        input_size = rows * self.spec.patch_size, columns * self.spec.patch_size
        return result.logits, result.boxes, mask_factors(self.network, tokens, features, input_size, execution)

    def constants(self, pixels: Tensor) -> GridTables:
        return grid_tables(self._vit.embeddings, self._grid(pixels), pixels)

    def normalisers(self, samples: Sequence[Sample]) -> list[float]:
        """Return the number of boxes, and the number of masks. In mixed data, some objects have only a box."""
        num_boxes = num_masks = 0
        for sample in samples:
            num_boxes += len(sample.instances)
            num_masks += sum(crop is not None for crop in sample.instances.mask_crops)
        return [num_boxes, num_masks]

    def losses(
        self, samples: Sequence[Sample], normalisers: Sequence[float], execution: Execution
    ) -> dict[str, Tensor]:
        if not self.spec.masks:
            return super().losses(samples, normalisers, execution)

        pixels = self.pixels([sample.image for sample in samples])
        outputs = execution.static(self._static_outputs_with_masks, pixels, *self.constants(pixels))
        logits, boxes, embeddings, offsets, *maps = outputs

        num_boxes, num_masks = (count * self._groups for count in normalisers)
        masks = MaskCriterion(MaskFactors(embeddings, offsets, maps), samples, self._groups)
        targets = Targets.of(samples, boxes)
        losses, assignment = iou_aware_losses(logits, boxes, targets, num_boxes, masks.matching_costs())
        return losses | masks.losses(assignment, num_masks)

    def criterion(
        self, logits: Tensor, boxes: Tensor, targets: Targets, normalisers: Sequence[float]
    ) -> dict[str, Tensor]:
        num_boxes = normalisers[0] * self._groups  # every group is matched with every box
        losses, _ = iou_aware_losses(logits, boxes, targets, num_boxes)
        return losses

    def best_detections(self, pixels: Tensor, execution: Execution) -> BatchDetections:
        if not self.spec.masks:
            return super().best_detections(pixels, execution)
        logits, boxes, factors = self.outputs_with_masks(pixels, execution)
        ranking = self.rank(logits[-1])
        masks = chosen_masks(factors, ranking.queries)
        return BatchDetections(ranked_corners(boxes[-1], ranking), ranking.scores, ranking.classes, masks)

    def rank(self, logits: Tensor) -> Ranking:
        """Every class has its own sigmoid, so one query can give several detections."""
        logits = logits[..., : self.spec.num_classes]  # without any row for the background
        _, num_queries, num_classes = logits.shape
        best_logits, index = logits.flatten(1).topk(min(self.spec.max_detections, num_queries))
        return Ranking(scores=best_logits.sigmoid(), queries=index // num_classes, classes=index % num_classes)

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        side, _ = self.largest_input()
        if not self.spec.keep_aspect:
            return side, side
        long = max(height, width)
        return self._whole_windows(side * height / long), self._whole_windows(side * width / long)

    def largest_input(self) -> tuple[int, int]:
        side = self.spec.image_size // self.spec.multiple * self.spec.multiple
        return side, side

    def warnings_for(self, most_objects: int) -> list[str]:
        warnings = super().warnings_for(most_objects)
        side, _ = self.largest_input()
        patches = (side // self.spec.patch_size) ** 2
        if patches < most_objects:
            warnings.append(
                f"The densest image or tile has {most_objects} objects, but RF-DETR finds at most one object for each "
                f"of its input's {patches} patches. Raise train.image_size."
            )
        return warnings

    def recomputable(self) -> list[str]:
        layers = range(self.spec.decoder_layers)
        parts = []
        if self.spec.masks:  # these free the most memory for the least arithmetic
            parts += [f"mask_block{index}" for index in layers] + ["mask_queries"]
        parts += [f"decoder{index}" for index in layers]
        for index, block in enumerate(self._blocks):
            if block.norm1.weight.requires_grad:  # a frozen block keeps nothing for backward
                parts.append(f"block{index}")
        return [*parts, "projector", "proposals"]

    def depth_of(self, parameter_name: str) -> int | None:
        if block := re.search(r"\.encoder\.layer\.(\d+)\.", parameter_name):
            return int(block[1]) + 1
        if ".embeddings." in parameter_name:
            return 0
        return None

    def no_weight_decay(self) -> set[str]:
        undecayed = {name for name, _ in self.named_parameters() if re.search(UNDECAYED, name)}
        return super().no_weight_decay() | undecayed

    def half_modules(self) -> list[nn.Module]:
        in_fp32 = [self._detector.class_embed, self._detector.model.enc_out_class_embed]
        if self.spec.masks:  # on some cards
            in_fp32 += [block.depthwise_conv for block in self.network.blocks]
        return autocast_layers(self, but=in_fp32)

    def load_pretrained(self, source: str | Pretrained, classes: Sequence[str], may_reset: bool = True) -> list[str]:
        return load_rfdetr(self, self.spec, source, classes, may_reset)

    def _static_outputs_with_masks(self, execution: Execution, pixels: Tensor, *constants: Tensor) -> list[Tensor]:
        """`outputs_with_masks` in the form that `Execution.static` takes, which returns only tensors."""
        logits, boxes, factors = self.outputs_with_masks(pixels, execution, *constants)
        return [logits, boxes, factors.embeddings, factors.offsets, *factors.maps]

    def _run_detector(self, pixels: Tensor, execution: Execution, constants: Sequence[Tensor]) -> _DetectorOutputs:
        """Run all but the mask head."""
        detector = self._detector
        tables = GridTables(*constants) if constants else self.constants(pixels)
        memory = self._features(pixels, execution, tables)

        patches = best_patches(detector.model, memory, tables, self._groups)
        proposals = execution.run("proposals", propose, detector.model, memory, patches, tables.anchors[patches])
        proposal_logits, proposal_boxes, proposal_tokens = proposals

        references = self._reference_boxes(proposal_boxes)
        tokens = self._decode(references, memory, self._grid(pixels), execution)
        logits = in_full_precision(detector.class_embed, tokens)
        boxes = apply_deltas(references, detector.bbox_embed(tokens))
        return _DetectorOutputs(
            logits=torch.cat([proposal_logits, self._as_sets(logits)]),
            boxes=torch.cat([proposal_boxes, self._as_sets(boxes)]),
            memory=memory,
            proposal_tokens=proposal_tokens,
            tokens=tokens,
        )

    def _features(self, pixels: Tensor, execution: Execution, tables: GridTables) -> Tensor:
        """Run the ViT and the projector, and return the features that the decoder looks at, (B, patches, C)."""
        spec = self.spec
        rows, columns = self._grid(pixels)
        size = rows * spec.patch_size, columns * spec.patch_size
        if size != pixels.shape[2:]:  # labels are shares of the image, so they still hold
            pixels = F.interpolate(pixels, size, mode="bilinear")

        tokens = windowed_tokens(self._vit.embeddings, pixels, spec.windows, tables)
        taps = []
        for index, block in enumerate(self._blocks):
            forward = execution.target.kernel(type(block).forward)
            tokens = execution.run(f"block{index}", forward, block, tokens)
            if index + 1 in spec.taps:
                taps.append(tokens)
        return execution.run("projector", project, self._detector.model.backbone, (rows, columns), spec.windows, *taps)

    def _reference_boxes(self, proposal_boxes: Tensor) -> Tensor:
        """Turn (G, B, Q, 4) proposals into the boxes that every decoder layer starts from, (B, G × Q, 4)."""
        num_queries = proposal_boxes.shape[2]
        boxes = proposal_boxes.detach().transpose(0, 1).flatten(1, 2)
        deltas = self._learned_rows(self._detector.model.reference_point_embed, num_queries)
        return apply_deltas(boxes, deltas)

    def _decode(self, references: Tensor, memory: Tensor, grid: Grid, execution: Execution) -> Tensor:
        """Return the queries' tokens after each decoder layer, (layers, B, G × Q, C)."""
        model = self._detector.model
        x, y, width, height = references.unbind(dim=-1)
        encoded = sine_embedding(torch.stack([y, x, width, height], dim=-1), self.spec.decoder_width // 2)
        positions = model.decoder.ref_point_head(encoded.flatten(2))

        batch_size, all_queries, _ = references.shape
        tokens = self._learned_rows(model.query_feat, all_queries // self._groups).expand(batch_size, -1, -1)
        after_each_layer = []
        for index, layer in enumerate(model.decoder.layers):
            tokens = execution.run(
                f"decoder{index}", _decoder_layer, layer, tokens, positions, references, memory, grid
            )
            after_each_layer.append(tokens)
        return model.decoder.layernorm(torch.stack(after_each_layer))

    def _learned_rows(self, table: nn.Embedding, num_queries: int) -> Tensor:
        """Return the rows that are in use, (G × Q, C). A small image has fewer patches, and so queries, than rows."""
        by_group = table.weight.unflatten(0, (self.spec.groups, -1))
        return by_group[: self._groups, :num_queries].flatten(0, 1)

    def _as_sets(self, values: Tensor) -> Tensor:
        """Turn (layers, B, G × Q, X) into (layers × G, B, Q, X)."""
        return values.unflatten(2, (self._groups, -1)).transpose(1, 2).flatten(0, 1)

    def _grid(self, pixels: Tensor) -> Grid:
        _, _, height, width = pixels.shape
        return self._whole_windows(height) // self.spec.patch_size, self._whole_windows(width) // self.spec.patch_size

    def _whole_windows(self, side: float) -> int:
        """Round a side, in pixels, so that each window has a whole number of patches."""
        return max(round(side / self.spec.multiple), 1) * self.spec.multiple

    @property
    def _detector(self) -> Any:
        """transformers' `RfDetrForObjectDetection`: the network without any mask head."""
        return self.network.model if self.spec.masks else self.network

    @property
    def _vit(self) -> Any:
        return self._detector.model.backbone.backbone

    @property
    def _blocks(self) -> list[Any]:
        """The ViT's blocks up to the last one that the decoder sees."""
        return list(self._vit.encoder.layer)[: self.spec.taps[-1]]

    @property
    def _groups(self) -> int:
        return self.spec.groups if self.training else 1


def _decoder_layer(
    layer: Any, tokens: Tensor, positions: Tensor, references: Tensor, memory: Tensor, grid: Grid
) -> Tensor:
    """Call transformers' layer with arguments that are given by position, as `Execution.run` needs."""
    return layer(
        tokens,
        position_embeddings=positions,
        reference_points=references[:, :, None],  # for its one level of features
        spatial_shapes_list=[grid],
        encoder_hidden_states=memory,
    )
