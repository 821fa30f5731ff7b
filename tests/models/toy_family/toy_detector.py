"""The least that a family needs: a detector in which each cell of a grid predicts one box."""

import torch
import torch.nn.functional as F
from torch import nn

from memdet.models.inputs import PATCH, normalised_batch
from memdet.models.protocol import DetectionModel
from memdet.structures import Instances


class Toy(DetectionModel):
    family = "toy"
    predicts_masks = False
    free_on_resume = DetectionModel.free_on_resume | {"box_weight"}

    def __init__(self, num_classes, image_size, max_detections=10, width=8, box_weight=1.0, box_side=0.2):
        super().__init__()
        self._arguments = dict(num_classes=num_classes, image_size=image_size, max_detections=max_detections)
        self._arguments |= dict(width=width, box_weight=box_weight, box_side=0.2 if box_side == "auto" else box_side)
        self.patches, self.offset = nn.Conv2d(3, width, PATCH, PATCH), nn.Parameter(torch.zeros(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 + num_classes))

    @classmethod
    def adapt_to(cls, data, arguments, chosen):
        if arguments["box_side"] == "auto" and len(data.object_sides):
            arguments["box_side"] = float(max(data.object_sides))
        return super().adapt_to(data, arguments, chosen)

    @property
    def arguments(self):
        return dict(self._arguments)

    def input_size(self, height, width):
        return self.largest_input()

    def largest_input(self):
        return (self._arguments["image_size"],) * 2

    def recomputable(self):
        return ["head"]

    def depth_of(self, parameter_name):
        return None if parameter_name.startswith("head") else 0

    def no_weight_decay(self):
        return super().no_weight_decay() | {"offset"}

    def batch_key(self, sample):
        return sample.image.shape

    def normalisers(self, samples):
        return [len(samples)]

    def losses(self, samples, normalisers, execution):
        total = 0
        for sample, boxes, logits in zip(samples, *self._cells([s.image for s in samples], execution), strict=True):
            distances, cells = torch.cdist(sample.instances.boxes.to(boxes), boxes, p=1).min(1)
            wanted = torch.zeros_like(logits).index_put(
                (cells, sample.instances.classes.to(cells)), logits.new_ones(())
            )
            total += F.binary_cross_entropy_with_logits(logits, wanted)
            total += self._arguments["box_weight"] * distances.sum() / sample.image.shape[1]
        return {"loss_toy": total / normalisers[0]}

    @torch.no_grad()
    def detect(self, images, execution):
        found = []
        for boxes, logits in zip(*self._cells(images, execution), strict=True):
            scores, classes = logits.sigmoid().max(1)
            scores, best = scores.topk(min(self._arguments["max_detections"], len(scores)))
            found.append(Instances(boxes=boxes[best], classes=classes[best], scores=scores))
        return found

    def load_pretrained(self, source, classes, may_reset=True):
        raise NotImplementedError

    def _cells(self, images, execution):
        pixels = normalised_batch(images, images[0].shape[1:], self.offset)
        outputs = execution.run("head", self.head, self.patches(pixels).flatten(2).mT + self.offset).float()
        corners, sides = outputs[..., :4].sigmoid().split(2, -1)
        boxes = torch.cat([corners / 2, corners / 2 + sides * self._arguments["box_side"]], -1)
        return boxes * pixels.shape[3], outputs[..., 4:]
