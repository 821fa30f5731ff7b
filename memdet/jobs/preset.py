"""A job of one of memdet's own models or of a registered one, on data that memdet reads."""

import hashlib
import logging
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from memdet.config.draft import Resolved
from memdet.config.lazy import instantiate, target_of
from memdet.data.annotations.records import Records
from memdet.data.augmentation.base import BaseAugmentation, images_in_a_sample
from memdet.data.augmentation.step_shape import enclosing_size, on_canvas, typical_sizes
from memdet.data.checks.dry_run import try_extra
from memdet.data.images.reading import ImageError
from memdet.data.loading.bad_images import BadImages
from memdet.data.loading.loader import choose_workers, train_batches
from memdet.data.loading.tile_loader import decoding_bytes, loading_bytes
from memdet.data.loading.tiles import longest_object, most_ignored
from memdet.data.loading.workers import WORKER_BYTES
from memdet.data.prepare import PreparedData, small_object_warning
from memdet.engine.job import Job, Validation
from memdet.errors import ConfigError, DataError
from memdet.evaluation.scoring import Evaluation, score
from memdet.execution import Execution
from memdet.inference.predictor import ImageResult, predict_records
from memdet.jobs.duration import format_length, window_count
from memdet.jobs.flips import mirrors_of
from memdet.models.inputs import PATCH
from memdet.models.pretrained.loading import without_additions
from memdet.models.pretrained.sources import Pretrained
from memdet.models.protocol import DetectionModel, Trainable
from memdet.report import Reporter
from memdet.runs.own_class import name_of, own_class_name, trained_class
from memdet.runs.weights import run_of, with_run
from memdet.structures import CropMasks, Instances, MaskCrop, Sample
from memdet.structures.affine import box_corners
from memdet.units import round_up

TYPICAL_OBJECTS = 100  # in the densest image, when there is no data to ask
MOST_CLASSES_SHOWN = 8
SAMPLED_IMAGES = 8  # that are validated to time a validation

logger = logging.getLogger(__name__)


class PresetJob(Job):
    """Without data it can be planned, but not trained. `objects` stands in for the densest image's count."""

    def __init__(self, resolved: Resolved, objects: int | None = None) -> None:
        super().__init__(resolved)
        data = self._data = resolved.data
        self.classes = list(data.classes) if data else []
        self.tiling = resolved.tiling
        if objects is not None:
            self.objects = objects
        elif resolved.most_objects is not None:
            self.objects = resolved.most_objects
        else:
            self.objects = TYPICAL_OBJECTS
        self._masks = bool(self.config.model.get("masks"))  # a user's model has the last word, once it is built
        self._bad_images = BadImages(skip=bool(data and data.options.skip_bad_images))

        self.augmentation = instantiate(self.config.dataloader.train.augmentation)
        if isinstance(self.augmentation, BaseAugmentation):
            self.augmentation = replace(self.augmentation, **self._facts_for_augmentation())
        if images_in_a_sample(self.augmentation) > 1:
            logger.info("A mosaic joins four images, so memory is planned for four times the most objects.")

    def _facts_for_augmentation(self) -> dict[str, Any]:
        """Return the fields of one of memdet's augmentations that are no settings, but come from the job."""
        facts: dict[str, Any] = {"oriented": self._oriented}
        if self.augmentation.extra is not None:
            facts["most_objects"] = self._sample_objects
            facts["class_count"] = len(self.classes)
        if self._data is None:
            return facts
        facts["mirrors"] = mirrors_of(self.config.dataloader.train.augmentation, self.classes)
        if self.settings.one_shape:
            sizes = self._data.splits["train"].sizes  # (images, 2), height and width
            if self.tiling:
                sizes = np.minimum(sizes, self.tiling.size)
            facts["step_sizes"] = typical_sizes(sizes)
        return facts

    @property
    def data(self) -> PreparedData:
        assert self._data is not None, "this job was opened for planning alone"
        return self._data

    @cached_property
    def steps_per_epoch(self) -> float | None:
        if self.resolved.epoch_length is None:
            return None
        return self.resolved.epoch_length / self.settings.total_batch_size

    def loading_bytes(self) -> tuple[int, int]:
        if not self.tiling:
            return super().loading_bytes()
        image_bytes = max(map(decoding_bytes, self.data.splits.values()))
        return loading_bytes(image_bytes, self.augmentation, self.settings.total_batch_size)

    def data_sizes(self) -> dict[str, int]:
        records = self.data.splits["train"]
        long_sides = records.sizes.max(axis=1)
        return {"image_side": int(np.percentile(long_sides, 90)), "longest_object": longest_object(records)}

    def build_model(self) -> DetectionModel:
        model: DetectionModel = instantiate(self.config.model)
        frozen_blocks = self.settings.freeze_blocks
        depths = {parameter: model.depth_of(name) for name, parameter in model.named_parameters()}
        block_count = max(depth or 0 for depth in depths.values())
        if frozen_blocks > block_count:
            raise ConfigError(f"train.freeze_blocks is {frozen_blocks}, but the model has {block_count} blocks.")
        for parameter, depth in depths.items():
            # The embeddings have depth 0, and freeze with the first block. What follows the backbone has no depth.
            is_frozen = frozen_blocks > 0 and depth is not None and depth <= frozen_blocks
            if is_frozen:
                parameter.requires_grad_(False)
        if model.has_outside_code:
            self._require_agreement(model)
            self._masks = model.predicts_masks
            model.freeze_norms(self.frozen_norms)
        return model.train()

    def _require_agreement(self, model: DetectionModel) -> None:
        """Refuse a user's model that is not the one that the config and the data ask for."""
        name = type(model).__name__
        for argument in ("num_classes", "image_size"):
            given, built = self.config.model.get(argument), model.arguments[argument]
            if given is not None and built != given:
                raise ConfigError(
                    f"{name} was given {argument}={given}, and has {built}. Pass on the value that it gets."
                )
        if model.predicts_masks and self._data and not self._data.has_masks:
            raise ConfigError(f"{name} predicts masks, but {self._data.source} has boxes alone.")

    def load_weights(self, model: Trainable, fine_tuning: bool) -> list[str]:
        assert isinstance(model, DetectionModel)
        source, frozen_blocks = self.settings.init_checkpoint, self.settings.freeze_blocks
        notes = []
        if source != "none":
            weights = with_run(source, type(model), fine_tuning)
            run = run_of(source)
            if fine_tuning and run and own_class_name(run) and isinstance(weights, Pretrained):
                weights = without_additions(weights, model)
            notes += model.load_pretrained(weights, self.classes, fine_tuning)
        elif frozen_blocks:
            notes.append(f"Warning: {frozen_blocks} blocks are frozen at random values. Set train.freeze_blocks=0.")

        tested_size = model.arguments["image_size"]
        if model.has_outside_code and tested_size != self.settings.image_size:
            notes.append(
                f"Warning: {type(model).__name__} is trained at {self.settings.image_size} pixels, but predicts at "
                f"{tested_size}. Let its constructor take image_size and pass it on, or set --image-size {tested_size}."
            )
        notes += model.warnings_for(self.objects)
        small_objects = small_object_warning(self.data.splits["train"], partial(self._size_as_seen, model))
        if small_objects:
            notes.append(small_objects)
        return notes

    def _size_as_seen(self, model: DetectionModel, height: int, width: int) -> tuple[float, float]:
        """Return the size that a whole image has at the scale at which the model sees it, or its tiles."""
        window_height, window_width = height, width
        if self.tiling:
            window_height, window_width = min(height, self.tiling.size), min(width, self.tiling.size)
        input_height, input_width = model.input_size(window_height, window_width)
        return input_height / window_height * height, input_width / window_width * width

    def try_augmentation(self) -> None:
        if isinstance(self.augmentation, BaseAugmentation) and self.augmentation.extra is not None:
            for note in try_extra(self.data.splits["train"], self.augmentation, self.tiling, self._masks):
                logger.info(note)

    def batches(
        self, start_step: int, device: torch.device, rank: int = 0, world_size: int = 1
    ) -> Generator[list[Any], None, None]:
        workers = self.settings.num_workers
        if workers is None:
            image_bytes, _ = self.loading_bytes()
            workers = choose_workers(device.type, self.comm.local_size, WORKER_BYTES + image_bytes)
        steps = train_batches(
            self.data.splits["train"],
            self.augmentation,
            total_batch_size=self.settings.total_batch_size,
            seed=self.settings.seed,
            masks=self._masks,
            start_step=start_step,
            num_workers=workers,
            rank=rank,
            world_size=world_size,
            pin_memory=device.type == "cuda",
            bad_images=self._bad_images,
            tiling=self.tiling,
        )
        with closing(steps):
            for samples in steps:
                if self.settings.one_shape:
                    samples = self._on_one_canvas(samples)
                yield samples

    def first_samples(self) -> list[Sample]:
        """Return the whole first step, loaded in this process."""
        steps = train_batches(
            self.data.splits["train"],
            self.augmentation,
            total_batch_size=self.settings.total_batch_size,
            seed=self.settings.seed,
            masks=self._masks,
            bad_images=self._bad_images,
            tiling=self.tiling,
        )
        with closing(steps):
            samples = next(steps)
        canvas = enclosing_size(sample.size for sample in samples)
        return [on_canvas(sample, canvas) for sample in samples]

    def validate(self, model: Trainable, execution: Execution, on_image: Callable[[int], object]) -> Validation:
        return self._score("val", model, execution, on_image)

    def test(self, model: Trainable, execution: Execution, on_image: Callable[[int], object]) -> Validation:
        return self._score("test", model, execution, on_image)

    def validate_a_sample(self, model: Trainable, execution: Execution) -> int:
        assert isinstance(model, DetectionModel)
        records = self.data.splits["val"]
        count = 1 if self.tiling else min(SAMPLED_IMAGES, len(records))  # one image is many tiles
        sample = records.select(np.linspace(0, len(records) - 1, count).astype(int))
        predictions = list(predict_records(model, sample, execution, on_image=lambda _: None, tiling=self.tiling))
        if all(prediction is not None for prediction in predictions):  # the run itself will name a bad image
            self._scored(sample, predictions, model)
        return window_count(sample, self.tiling)

    @property
    def has_test_split(self) -> bool:
        return self.data.has_test_split

    @property
    def on_training_images(self) -> frozenset[str]:
        return self.data.on_training_images

    def _score(
        self, split: str, model: Trainable, execution: Execution, on_image: Callable[[int], object]
    ) -> Validation:
        """Each rank predicts a share of the images, and the main rank scores them all."""
        assert isinstance(model, DetectionModel)
        records = self.data.splits[split]
        found, any_finite = self._predict_own_share(records, model, execution, on_image)
        for their_found, their_errors, their_any_finite in self.comm.gather(
            (found, self._bad_images.errors, any_finite)
        ):
            found = found | their_found
            self._bad_images.errors |= their_errors
            any_finite = any_finite or their_any_finite
        if not self.comm.is_main:
            return Validation({})
        if not found:
            raise self._bad_images.none_left("validation" if split == "val" else split)
        self._bad_images.report()

        readable = sorted(found)
        records = records.select(np.array(readable))
        predictions = [found[index] for index in readable]
        evaluation = self._scored(records, predictions, model)
        return Validation(evaluation.scores, (evaluation, records, predictions), is_all_nan=not any_finite)

    def _scored(self, records: Records, predictions: list[Any], model: DetectionModel) -> Evaluation:
        most = model.arguments["max_detections"]
        if self.tiling:  # the model's cap is for each tile
            most = max(most, *(len(prediction) for prediction in predictions))
        return score(records, self.classes, predictions, max_detections=most, masks=model.predicts_masks)

    def _predict_own_share(
        self, records: Records, model: DetectionModel, execution: Execution, on_image: Callable[[int], object]
    ) -> tuple[dict[int, Any], bool]:
        """Return this rank's predictions by the image's index, and whether any image's outputs were free of NaN."""
        rank, world_size = self.comm.rank, self.comm.world_size
        own_records = records[rank::world_size]
        any_finite = False

        def after_image(result: ImageResult) -> None:
            nonlocal any_finite
            if result.error is None:
                any_finite = True
            elif isinstance(result.error, ImageError):
                self._bad_images.meet(result.error)
            elif isinstance(result.error, DataError):
                raise result.error
            on_image(len(own_records))

        predictions = predict_records(model, own_records, execution, on_image=after_image, tiling=self.tiling)
        found = {}
        for position, prediction in enumerate(predictions):
            if prediction is not None:  # None stands for an image that could not be read
                found[rank + position * world_size] = prediction
        return found, any_finite

    def worst_samples(self, count: int, shares: tuple[float, float] = (1, 1)) -> list[Sample]:
        sides = zip(self.augmentation.largest_output(), shares, strict=True)
        height, width = (min(side, round_up(math.ceil(side * share), PATCH)) for side, share in sides)
        image = torch.zeros(3, height, width, dtype=torch.uint8)

        objects = self._sample_objects
        masks = None
        if self._masks:
            masks = CropMasks([MaskCrop(0, 0, np.ones((height, width), bool))] * objects)
        classes = torch.zeros(objects, dtype=torch.int64)
        boxes = _large_boxes(objects, height, width)
        corners = box_corners(boxes) if self._oriented else None  # the angle changes no tensor's size
        instances = Instances(boxes, classes, masks=masks, corners=corners)

        ignored = None
        if self._sample_ignored:
            ignored = _large_boxes(self._sample_ignored, height, width)
        return [Sample(image, instances, seed, ignored=ignored) for seed in range(count)]

    def worst_evaluation(self, model: Trainable, execution: Execution) -> None:
        """One image is what must fit: validation halves its batch until it does."""
        assert isinstance(model, DetectionModel)
        image = torch.from_numpy(np.zeros((3, *model.largest_input()), np.uint8))  # so a trace knows it for the host's
        with execution.target.autocast(model.device):
            model.eval().detect([image], execution)
        model.train()

    def summary(self) -> dict[str, str]:
        shown = ", ".join(self.classes[:MOST_CLASSES_SHOWN])
        if len(self.classes) > MOST_CLASSES_SHOWN:
            shown += ", ..."
        steps = self.settings.max_iter or 0
        epochs = steps / (self.steps_per_epoch or 1)
        shapes = "oriented boxes" if self._oriented else "boxes"
        if self._masks:
            shapes += " and masks"
        return {
            "model": f"{self.name}, {shapes}",
            "data": self.data.describe(),
            "classes": f"{len(self.classes)}: {shown}",
            "input size": f"{self.settings.image_size} pixels on the long side",
            "tiles": self._describe_tiles(),
            "length": format_length(steps, epochs),
        }

    def describe(self, samples: list[Sample]) -> str:
        worst = max(samples, key=lambda sample: (sample.image.numel(), len(sample.instances)))
        _, height, width = worst.image.shape
        return f"{worst.file_name or 'the worst possible image'} ({width}x{height}, {len(worst.instances)} objects)"

    def is_free_on_resume(self, key: str) -> bool:
        cls, record = target_of(self.config.model), self.resolved.resumed
        if key == "model._target_" and record:  # one class goes by two names if its file was run, and is now imported
            return name_of(trained_class(record, self.resolved.folder)) == name_of(cls)
        return key.removeprefix("model.") in cls.free_on_resume

    def data_fingerprints(self) -> dict[str, str]:
        return {name: _fingerprint(self.data.splits[name], self._oriented) for name in ("train", "val")}

    def show_samples(self, reporter: Reporter, samples: list[Sample]) -> None:
        reporter.show_samples(samples)

    def show_validation(
        self, reporter: Reporter, iteration: int, validation: Validation, is_best: bool, is_final: bool
    ) -> None:
        reporter.show_evaluation(iteration, *validation.details, is_best=is_best, is_final=is_final)

    def _on_one_canvas(self, samples: list[Sample]) -> list[Sample]:
        """Give a step's images one shape, on every rank, so that they can share a pass."""
        own = enclosing_size(sample.image.shape[1:] for sample in samples)
        canvas = enclosing_size(self.comm.all_gather(own))
        return [on_canvas(sample, canvas) for sample in samples]

    def _describe_tiles(self) -> str:
        if not self.tiling:
            return "none: whole images"
        return f"{self.tiling.size} pixels of the image, {self.resolved.epoch_length:,} in an epoch"

    @property
    def _sample_objects(self) -> int:
        return self.objects * images_in_a_sample(self.augmentation)

    @cached_property
    def _ignored_in_a_tile(self) -> int:
        return most_ignored(self.data.splits["train"], self.tiling) if self.tiling else 0

    @property
    def _sample_ignored(self) -> int:
        """The most regions that a sample ignores: a tile's, or in an oriented run a whole image's crowds.

        A sample that has any such region also makes one of each object that a rotation drops.
        """
        if isinstance(self.settings.tile_size, int):
            in_one_image = max(self._ignored_in_a_tile, self.objects)
        elif self._oriented and self._crowds_in_an_image:
            in_one_image = self._crowds_in_an_image + self.objects
        else:
            return 0
        return in_one_image * images_in_a_sample(self.augmentation)

    @cached_property
    def _crowds_in_an_image(self) -> int:
        if self._data is None:
            return 0
        records = self._data.splits["train"]
        return int(np.bincount(records.owners[records.crowd]).max(initial=0))

    @property
    def _oriented(self) -> bool:
        return self.config.model.get("oriented") is True


def _large_boxes(count: int, height: int, width: int) -> torch.Tensor:
    """Return (count, 4) corners of boxes that each cover a quarter of the image."""
    generator = torch.Generator().manual_seed(0)
    top_left = torch.rand(count, 2, generator=generator, dtype=torch.float32) / 2  # (count, 2), as shares of the sides
    return torch.cat([top_left, top_left + 0.5], dim=1) * torch.tensor([width, height, width, height])


def _fingerprint(records: Records, oriented: bool) -> str:
    """Hash the images' sizes and labels, and not their paths, so that moving the data does not count as a change."""
    arrays = [records.sizes, records.object_counts, records.class_ids, records.boxes]
    if oriented:
        arrays.append(records.corners)
    return hashlib.sha256(b"".join(array.astype("<f4").tobytes() for array in arrays)).hexdigest()[:16]
