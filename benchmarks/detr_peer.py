"""Fine-tuning `facebook/detr-resnet-50` with transformers, for a given time, on a memdet run's images."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
from transformers_peer import processed

from memdet.data.annotations.records import Records
from memdet.data.images.reading import read_record_image
from memdet.devices import choose_device, training_target
from memdet.evaluation.scoring import score
from memdet.inference.prediction import Prediction, resize_for_model, to_original_pixels
from memdet.jobs.preset import PresetJob
from memdet.structures import Detections

CHECKPOINT = "facebook/detr-resnet-50"
# DETR's own recipe (Carion et al. 2020).
RATE, BACKBONE_RATE, WEIGHT_DECAY, CLIP = 1e-4, 1e-5, 1e-4, 0.1


class Detr:
    """It gets the job's input size, total batch, precision and augmented images. Only its class layer is new."""

    def __init__(self, job: PresetJob) -> None:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        self.job, self.processor = job, AutoImageProcessor.from_pretrained(CHECKPOINT)
        torch.manual_seed(job.settings.seed)
        self.model: Any = AutoModelForObjectDetection.from_pretrained(
            CHECKPOINT, id2label=dict(enumerate(job.classes)), ignore_mismatched_sizes=True
        ).to(choose_device(job.settings.device))

    def train(self, seconds: float) -> int:
        """Return the number of steps. The rate falls along a cosine of the time."""
        model, job = self.model.train(), self.job
        groups = [
            {"params": [p for name, p in model.named_parameters() if ("backbone" in name) == inside], "lr": rate}
            for inside, rate in ((True, BACKBONE_RATE), (False, RATE))
        ]
        optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        stream, target = (
            job.batches(0, model.device),
            training_target(model.device, job.settings.amp, job.settings.amp_dtype),
        )
        scaler = torch.amp.GradScaler(target.device, enabled=target.precision == "fp16")
        started, steps = time.perf_counter(), 0
        with closing(stream):
            while (done := (time.perf_counter() - started) / seconds) < 1:
                for group, rate in zip(optimizer.param_groups, (BACKBONE_RATE, RATE), strict=True):
                    group["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
                optimizer.zero_grad()
                with target.autocast(model.device):
                    loss = model(**processed(self.processor, next(stream), model.device)).loss
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
                scaler.step(optimizer)
                scaler.update()
                steps += 1
        return steps

    def scores(self, records: Records) -> dict[str, float | None]:
        self.model.eval()
        return score(records, self.job.classes, [self._predict(record) for record in records], masks=False).scores

    @torch.no_grad()
    def _predict(self, record: dict[str, Any]) -> Prediction:
        size: Sequence[int] = record["height"], record["width"]
        height, width = (round(side * (self.job.settings.image_size or 0) / max(size)) for side in size)
        image = resize_for_model(read_record_image(record), (height, width))
        outputs = self.model(
            **self.processor(images=[image], do_resize=False, return_tensors="pt").to(self.model.device)
        )
        (found,) = self.processor.post_process_object_detection(outputs, 0.0, [(height, width)])
        order = found["scores"].argsort(descending=True)
        detections = Detections(found["boxes"][order], found["scores"][order], found["labels"][order])
        return to_original_pixels(detections, (height, width), (size[0], size[1]))
