"""A detector that overrides most of what a family can: each cell of a grid predicts one box."""

import torch
import torch.nn.functional as F
from torch import nn

import memdet

CELL = 16


class Toy(memdet.DetectionModel):
    free_on_resume = memdet.DetectionModel.free_on_resume | {"box_weight"}

    def __init__(self, num_classes, image_size=64, max_detections=2, width=8, box_weight=1.0, box_side="auto"):
        super().__init__()
        self.image_size, self.max_detections, self.box_weight = image_size, max_detections, box_weight
        self.box_side = 0.2 if box_side == "auto" else box_side
        self.patches = nn.Conv2d(3, width, CELL, CELL)
        self.offset = nn.Parameter(torch.zeros(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 + num_classes))

    @classmethod
    def adapt_to(cls, data, arguments, chosen):
        if arguments["box_side"] == "auto" and len(data.object_sides):
            arguments["box_side"] = float(max(data.object_sides))
        return super().adapt_to(data, arguments, chosen)

    def input_size(self, height, width):
        return self.image_size, self.image_size

    def recomputable(self):
        return ["cells"]

    def depth_of(self, parameter_name):
        return None if parameter_name.startswith("head") else 0

    def no_weight_decay(self):
        return super().no_weight_decay() | {"offset"}

    def batch_key(self, sample):
        return sample.size

    def losses(self, samples, normalisers, execution):
        all_boxes, all_logits = self._cells([sample.image for sample in samples], execution)
        total = 0
        for sample, boxes, logits in zip(samples, all_boxes, all_logits, strict=True):
            objects = sample.instances.to(self.device)
            distances, cells = torch.cdist(objects.boxes.to(boxes), boxes, p=1).min(1)
            wanted = torch.zeros_like(logits).index_put((cells, objects.classes), logits.new_ones(()))
            total += F.binary_cross_entropy_with_logits(logits, wanted)
            total += self.box_weight * distances.sum() / sample.image.shape[1]
        return {"loss_toy": total / normalisers[0]}

    def detect(self, images, execution):
        found = []
        for boxes, logits in zip(*self._cells(images, execution), strict=True):
            scores, classes = logits.sigmoid().max(1)
            scores, best = scores.topk(min(self.max_detections, len(scores)))
            found.append(memdet.Instances(boxes=boxes[best], classes=classes[best], scores=scores))
        return found

    def _cells(self, images, execution):
        """Return each cell's box, (B, cells, 4), and its logits, (B, cells, classes)."""
        pixels = self.pixels(images)
        tokens = self.patches(pixels).flatten(2).mT + self.offset
        outputs = execution.run("cells", self.head, tokens).to(self.offset.dtype)
        corners, sides = outputs[..., :4].sigmoid().split(2, -1)
        boxes = torch.cat([corners / 2, corners / 2 + sides * self.box_side], -1)
        return boxes * pixels.shape[3], outputs[..., 4:]


memdet.register_model("toy", Toy)
