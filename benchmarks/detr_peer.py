"""Fine-tuning `facebook/detr-resnet-50` with transformers, for a given time, on a memdet run's images."""

import math
import time
from contextlib import closing
from typing import Any

import torch
from transformers_peer import processed

from memdet.data.annotations.records import Records
from memdet.data.images.reading import read_record_image
from memdet.devices import choose_device, training_target
from memdet.evaluation.scoring import score
from memdet.inference.prediction import resize_for_model, to_original_pixels
from memdet.jobs.preset import PresetJob
from memdet.structures import Instances

CHECKPOINT = "facebook/detr-resnet-50"
# DETR's own recipe (Carion et al. 2020).
LR = 1e-4
BACKBONE_LR = 1e-5
WEIGHT_DECAY = 1e-4
CLIP_GRAD_NORM = 0.1


class Detr:
    """It gets the job's input size, total batch, precision and augmented images. Only its class layer is new."""

    def __init__(self, job: PresetJob) -> None:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        self.job = job
        self.processor = AutoImageProcessor.from_pretrained(CHECKPOINT)
        torch.manual_seed(job.settings.seed)
        self.model: Any = AutoModelForObjectDetection.from_pretrained(
            CHECKPOINT, id2label=dict(enumerate(job.classes)), ignore_mismatched_sizes=True
        )
        self.model.to(choose_device(job.settings.device))

    def train(self, seconds: float) -> int:
        """Train for so long, and return the number of steps. The rate falls along a cosine of the time."""
        model = self.model.train()
        settings = self.job.settings
        backbone = [parameter for name, parameter in model.named_parameters() if "backbone" in name]
        others = [parameter for name, parameter in model.named_parameters() if "backbone" not in name]
        groups = [{"params": backbone, "lr": BACKBONE_LR}, {"params": others, "lr": LR}]
        optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        target = training_target(model.device, settings.amp, settings.amp_dtype)
        scaler = torch.amp.GradScaler(target.device, enabled=target.precision == "fp16")

        steps = 0
        started = time.perf_counter()
        with closing(self.job.batches(0, model.device)) as batches:
            while True:
                progress = (time.perf_counter() - started) / seconds
                if progress >= 1:
                    return steps
                for group, lr in zip(optimizer.param_groups, (BACKBONE_LR, LR), strict=True):
                    group["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2

                optimizer.zero_grad()
                with target.autocast(model.device):
                    loss = model(**processed(self.processor, next(batches), model.device)).loss
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_GRAD_NORM)
                scaler.step(optimizer)
                scaler.update()
                steps += 1

    def scores(self, records: Records) -> dict[str, float | None]:
        self.model.eval()
        predictions = [self._predict(record) for record in records]
        return score(records, self.job.classes, predictions, masks=False).scores

    @torch.no_grad()
    def _predict(self, record: dict[str, Any]) -> Instances:
        size = record["height"], record["width"]
        scale = (self.job.settings.image_size or 0) / max(size)
        input_size = round(size[0] * scale), round(size[1] * scale)
        image = resize_for_model(read_record_image(record), input_size)

        inputs = self.processor(images=[image], do_resize=False, return_tensors="pt").to(self.model.device)
        (found,) = self.processor.post_process_object_detection(self.model(**inputs), 0.0, [input_size])
        detections = Instances(boxes=found["boxes"], classes=found["labels"], scores=found["scores"])
        best_first = found["scores"].argsort(descending=True)
        return to_original_pixels(detections[best_first], input_size, size)
