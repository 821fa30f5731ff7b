"""The whole detector."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memdet.errors import ConfigError, InputError
from memdet.execution import Execution
from memdet.models.pretrained.rfdetr_package import BACKGROUND
from memdet.models.pretrained.sources import Pretrained
from memdet.models.protocol import autocast_layers
from memdet.models.rfdetr import network as layers
from memdet.models.rfdetr.spec import RfDetrSpec
from memdet.models.rfdetr.weights import load_rfdetr
from memdet.models.set_detector import SetDetector, exactly, sine_embedding
from memdet.models.set_export import SetExporter
from memdet.models.set_prediction import Targets, iou_aware_losses

NEVER = -1e4  # a logit whose sigmoid is exactly 0


class RfDetrExporter(SetExporter):
    # RF-DETR's own processor shrinks without antialiasing, unlike training. RT-DETR's ranks detections the same way.
    processor = "RTDetrImageProcessor"
    model: "RfDetr"

    @property
    def side_rounding(self) -> int:
        return self.model.spec.multiple // 2

    def library_size(self) -> dict[str, int]:
        spec, (height, width) = self.model.spec, self.model.largest_input()
        if spec.keep_aspect:
            raise InputError(
                "transformers runs RF-DETR rightly only on squares (model.keep_aspect). Use --format onnx."
            )
        if (patches := height * width // spec.patch_size**2) < spec.queries:
            raise InputError(
                f"transformers needs a patch for each of the {spec.queries} queries, and this model's input has "
                f"{patches}. Use --format onnx."
            )
        return {"height": height, "width": width}

    def write_library_config(self, folder: Path, classes: Sequence[str]) -> None:
        super().write_library_config(folder, [*classes, BACKGROUND] if self.model.spec.background_row else classes)

    def library_tensors(self) -> dict[str, Tensor]:
        tensors = super().library_tensors()
        if self.model.spec.background_row:  # transformers would report it as a class
            tensors["class_embed.bias"] = torch.cat([tensors["class_embed.bias"][:-1], torch.tensor([NEVER])])
        return tensors


class RfDetr(SetDetector):
    """Takes the fields of `RfDetrSpec` as keyword arguments."""

    family, title = "rfdetr", "RF-DETR"
    spec: RfDetrSpec

    def __init__(self, **arguments: Any) -> None:
        spec = RfDetrSpec.of(arguments)
        if reason := self.unavailable():
            raise ConfigError(reason)
        super().__init__(spec, layers.build_network(spec), layers.HUB_NAMES)

    @classmethod
    def unavailable(cls) -> str | None:
        return layers.missing_library()

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        long = self.largest_input()[0]
        if not self.spec.keep_aspect:
            return long, long
        return self._whole_windows(long * height / max(height, width), long * width / max(height, width))

    def largest_input(self) -> tuple[int, int]:
        side = self.spec.image_size // self.spec.multiple * self.spec.multiple
        return side, side

    def recomputable(self) -> list[str]:
        blocks = [f"block{index}" for index, block in enumerate(self._blocks) if block.norm1.weight.requires_grad]
        return [*(f"decoder{index}" for index in range(self.spec.decoder_layers)), *blocks, "projector", "proposals"]

    def depth_of(self, parameter_name: str) -> int | None:
        if block := re.search(r"\.encoder\.layer\.(\d+)\.", parameter_name):
            return int(block[1]) + 1
        return 0 if ".embeddings." in parameter_name else None

    def no_weight_decay(self) -> set[str]:
        pattern = r"\.embeddings\.|\.encoder\.layer\..*\.bias$"
        return super().no_weight_decay() | {name for name, _ in self.named_parameters() if re.search(pattern, name)}

    def warnings_for(self, most_objects: int) -> list[str]:
        patches = (self.largest_input()[0] // self.spec.patch_size) ** 2
        note = f"RF-DETR finds at most one object for each of its input's {patches} patches. Raise train.image_size."
        return super().warnings_for(most_objects) + [note] * (patches < most_objects)

    def half_modules(self) -> list[nn.Module]:
        return autocast_layers(self, but=[self.network.class_embed, self.network.model.enc_out_class_embed])

    def load_pretrained(self, source: str | Pretrained, classes: Sequence[str], may_reset: bool = True) -> list[str]:
        return load_rfdetr(self, self.spec, source, classes, may_reset)

    def exporter(self) -> SetExporter:
        return RfDetrExporter(self)

    def criterion(
        self, logits: Tensor, boxes: Tensor, objects: Targets, normalisers: Sequence[float]
    ) -> dict[str, Tensor]:
        return iou_aware_losses(logits, boxes, objects, normalisers[0] * self._groups)

    def ranked(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every class has its own sigmoid, so one query can give several detections."""
        logits = logits[..., : self.spec.num_classes]  # without any row for the background
        scores, best = logits.flatten(1).topk(min(self.spec.max_detections, logits.shape[1]))
        return scores.sigmoid(), best // logits.shape[2], best % logits.shape[2]

    def constants(self, pixels: Tensor) -> layers.GridTables:
        height, width = self._whole_windows(*pixels.shape[2:])
        grid = height // self.spec.patch_size, width // self.spec.patch_size
        return layers.grid_tables(self.network.model.backbone.backbone.embeddings, grid, pixels)

    def outputs(self, pixels: Tensor, execution: Execution, *constants: Tensor) -> tuple[Tensor, Tensor]:
        """The sets are each group's proposals, then each group's result after each decoder layer."""
        model, groups = self.network.model, self._groups
        tables = layers.GridTables(*constants) if constants else self.constants(pixels)
        memory, grid = self._features(pixels, execution, tables)
        patches, anchors = layers.best_patches(model, memory, tables, groups)
        first_logits, first_boxes = execution.run("proposals", layers.proposals, model, memory, patches, anchors)

        def learned(table: Tensor) -> Tensor:  # a small image has fewer patches than queries
            return table.unflatten(0, (self.spec.groups, -1))[:groups, : patches.shape[2]].flatten(0, 1)

        # From here on the groups stand side by side: (B, G × Q, ...).
        starts = first_boxes.detach().transpose(0, 1).flatten(1, 2)
        starts = layers.refined(starts, learned(model.reference_point_embed.weight))
        x, y, width, height = starts.unbind(-1)
        codes = sine_embedding(torch.stack([y, x, width, height], -1), self.spec.decoder_width // 2)
        positions = model.decoder.ref_point_head(codes.flatten(2))
        states = [learned(model.query_feat.weight).expand(pixels.shape[0], -1, -1)]
        for index, layer in enumerate(model.decoder.layers):
            inputs = layer, states[-1], positions, starts, memory, grid
            states.append(execution.run(f"decoder{index}", layers.decoder_layer, *inputs))
        tokens = model.decoder.layernorm(torch.stack(states[1:]))
        results = exactly(self.network.class_embed, tokens), layers.refined(starts, self.network.bbox_embed(tokens))
        logits, boxes = (each.unflatten(2, (groups, -1)).transpose(1, 2).flatten(0, 1) for each in results)
        return torch.cat([first_logits, logits]), torch.cat([first_boxes, boxes])

    def _features(
        self, pixels: Tensor, execution: Execution, tables: layers.GridTables
    ) -> tuple[Tensor, tuple[int, int]]:
        """Return the projector's result, (B, patches, C), and the patches' grid."""
        encoder, spec = self.network.model.backbone, self.spec
        size = self._whole_windows(*pixels.shape[2:])
        if size != pixels.shape[2:]:  # boxes are shares of the image, so they hold
            pixels = F.interpolate(pixels, size, mode="bilinear")
        tokens, taps = layers.windowed_tokens(encoder.backbone.embeddings, pixels, spec.windows, tables), []
        for index, block in enumerate(self._blocks):
            tokens = execution.run(f"block{index}", execution.target.kernel(type(block).forward), block, tokens)
            taps += [tokens] * (index + 1 in spec.taps)
        grid = size[0] // spec.patch_size, size[1] // spec.patch_size
        return execution.run("projector", layers.feature_map, encoder, grid, spec.windows, *taps), grid

    def _whole_windows(self, height: float, width: float) -> tuple[int, int]:
        multiple = self.spec.multiple
        return max(round(height / multiple), 1) * multiple, max(round(width / multiple), 1) * multiple

    @property
    def _blocks(self) -> list[Any]:
        return list(self.network.model.backbone.backbone.encoder.layer)[: self.spec.taps[-1]]

    @property
    def _groups(self) -> int:
        return self.spec.groups if self.training else 1
