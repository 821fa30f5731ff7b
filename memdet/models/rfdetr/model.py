"""RF-DETR: a DINOv2 with windows, a first stage that proposes boxes, and a decoder that refines them.

Training runs G groups of Q queries, each matched with the objects on its own, so that every object teaches G queries
(Chen et al. 2023). Prediction runs the first group alone.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.pretrained.sources import Pretrained
from memdet.models.protocol import autocast_layers
from memdet.models.rfdetr.backbone import project, windowed_tokens
from memdet.models.rfdetr.grid import Grid, GridTables, grid_tables
from memdet.models.rfdetr.network import HUB_NAMES, build_network
from memdet.models.rfdetr.proposals import apply_deltas, best_patches, propose
from memdet.models.rfdetr.spec import RfDetrSpec
from memdet.models.rfdetr.weights import load_rfdetr
from memdet.models.set_prediction.detector import Ranking, SetDetector
from memdet.models.set_prediction.layers import in_full_precision, sine_embedding
from memdet.models.set_prediction.losses import iou_aware_losses
from memdet.models.set_prediction.targets import Targets

UNDECAYED = r"\.embeddings\.|\.encoder\.layer\..*\.bias$"  # besides the norms: the ViT's embeddings and biases


class RfDetr(SetDetector):
    """Takes the fields of `RfDetrSpec` as keyword arguments."""

    family = "rfdetr"
    title = "RF-DETR"
    spec: RfDetrSpec

    def __init__(self, **arguments: Any) -> None:
        spec = RfDetrSpec.of(arguments)
        super().__init__(spec, build_network(spec), HUB_NAMES)

    def outputs(self, pixels: Tensor, execution: Execution, *constants: Tensor) -> tuple[Tensor, Tensor]:
        """The sets are each group's proposals, and then each group's result after each decoder layer."""
        model = self.network.model
        tables = GridTables(*constants) if constants else self.constants(pixels)
        memory = self._features(pixels, execution, tables)

        patches = best_patches(model, memory, tables, self._groups)
        anchors = tables.anchors[patches]
        proposal_logits, proposal_boxes = execution.run("proposals", propose, model, memory, patches, anchors)

        references = self._reference_boxes(proposal_boxes)
        tokens = self._decode(references, memory, self._grid(pixels), execution)  # (layers, B, G × Q, C)
        logits = in_full_precision(self.network.class_embed, tokens)
        boxes = apply_deltas(references, self.network.bbox_embed(tokens))
        return torch.cat([proposal_logits, self._as_sets(logits)]), torch.cat([proposal_boxes, self._as_sets(boxes)])

    def constants(self, pixels: Tensor) -> GridTables:
        return grid_tables(self._vit.embeddings, self._grid(pixels), pixels)

    def criterion(
        self, logits: Tensor, boxes: Tensor, targets: Targets, normalisers: Sequence[float]
    ) -> dict[str, Tensor]:
        num_boxes = normalisers[0] * self._groups  # every group is matched with every box
        return iou_aware_losses(logits, boxes, targets, num_boxes)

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
        parts = [f"decoder{index}" for index in range(self.spec.decoder_layers)]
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
        return autocast_layers(self, but=[self.network.class_embed, self.network.model.enc_out_class_embed])

    def load_pretrained(self, source: str | Pretrained, classes: Sequence[str], may_reset: bool = True) -> list[str]:
        return load_rfdetr(self, self.spec, source, classes, may_reset)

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
        return execution.run("projector", project, self.network.model.backbone, (rows, columns), spec.windows, *taps)

    def _reference_boxes(self, proposal_boxes: Tensor) -> Tensor:
        """Turn (G, B, Q, 4) proposals into the boxes that every decoder layer starts from, (B, G × Q, 4)."""
        num_queries = proposal_boxes.shape[2]
        boxes = proposal_boxes.detach().transpose(0, 1).flatten(1, 2)
        deltas = self._learned_rows(self.network.model.reference_point_embed, num_queries)
        return apply_deltas(boxes, deltas)

    def _decode(self, references: Tensor, memory: Tensor, grid: Grid, execution: Execution) -> Tensor:
        """Return the queries' tokens after each decoder layer, (layers, B, G × Q, C)."""
        model = self.network.model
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
    def _vit(self) -> Any:
        return self.network.model.backbone.backbone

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
