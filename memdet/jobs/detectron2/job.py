"""A job whose model, mapper, optimizer, schedule and evaluator come from a detectron2 config."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import detectron2
import torch
from detectron2.evaluation import inference_on_dataset
from detectron2.structures import Instances
from omegaconf import DictConfig, OmegaConf

from memdet import structures
from memdet.config.detectron2 import NAMES, OWN_FOLDER
from memdet.config.draft import Resolved
from memdet.data.loading.loader import choose_workers
from memdet.engine.job import Job, Validation
from memdet.errors import ConfigError, InputError
from memdet.execution import Execution
from memdet.jobs.detectron2 import loaders, weights, worst_case
from memdet.jobs.detectron2.caveats import describe_caveats
from memdet.jobs.detectron2.data import TEST_NAME, config_for_test, register_splits, write_ground_truth
from memdet.jobs.detectron2.model import Adapter, Mapped
from memdet.jobs.detectron2.resume import POINTER_FILE, last_detectron2_checkpoint
from memdet.jobs.preset import MOST_CLASSES_SHOWN, TYPICAL_OBJECTS
from memdet.models.protocol import Trainable
from memdet.models.recomputing import batch_norms
from memdet.report import Reporter
from memdet.runs.checkpoints import Checkpoint
from memdet.structures import Sample

SHOWN_SAMPLES = 8  # in the report
# A resumed run may change a key of the model that has one of these in its name.
FREE_ON_RESUME = ("nms_topk", "score_thresh", "nms_thresh", "topk_per_image", "drop_path", "act_checkpoint")

logger = logging.getLogger(__name__)


class Detectron2Job(Job):
    """--data replaces the config's own datasets. Those are read when first needed: --eval-only needs only one."""

    def __init__(self, resolved: Resolved) -> None:
        super().__init__(resolved)
        self._data = resolved.data
        self._shown = 0  # samples that the report has
        self._savings: list[str] = []
        if self._data:
            register_splits(self._data, masks=bool(OmegaConf.select(self.config, "model.roi_heads.mask_head")))

    @cached_property
    def objects(self) -> int:
        """The number of objects in the densest training image."""
        counts = [len(record.get("annotations", ())) for record in self._records]
        return max(counts, default=0) or TYPICAL_OBJECTS

    @cached_property
    def classes(self) -> list[str]:  # type: ignore[override]
        for split in ("test", "train"):
            for name in loaders.dataset_names(self.config, split):
                classes = loaders.class_names(name)
                if classes:
                    return classes
        return []

    @property
    def steps_per_epoch(self) -> float | None:
        if not self._records:
            return None
        return len(self._records) / self.settings.total_batch_size

    def plan_without_missing_data(self) -> None:
        try:
            _ = self._dataset
        except InputError as error:
            self._dataset = None
            logger.info(f"The config's training data is not at hand, so this plan goes without it: {error}")

    def build_model(self) -> Adapter:
        theirs = loaders.build(self.config, "model")
        if not isinstance(theirs, torch.nn.Module):
            raise ConfigError(f"`model` gives a {type(theirs).__name__}, not a torch.nn.Module.")
        has_sync_norm = any("Sync" in type(norm).__name__ for norm in batch_norms(theirs))
        if has_sync_norm and self.comm.world_size > 1:
            raise ConfigError(
                "SyncBN needs every GPU to take the same passes, and each recovers from a lack of memory by itself. "
                'Use one GPU, or the norm "BN", "FrozenBN" or "GN".'
            )
        model = Adapter(theirs).train()
        self._savings = model.savings.names
        return model

    def load_weights(self, model: Trainable, fine_tuning: bool) -> list[str]:
        assert isinstance(model, Adapter)
        if fine_tuning:
            _ = self._dataset  # reading it names the classes, and shows a fault before the weights are downloaded
        if self._has_evaluator:
            self._evaluator()  # a fault in it would otherwise show only after hours
        elif not fine_tuning:
            raise ConfigError("--eval-only needs dataloader.evaluator, which this config does not have.")
        source = self.settings.init_checkpoint
        if source == "none":
            return []
        return weights.load_weights(model.theirs, source, fine_tuning, self.classes)

    def is_free_on_resume(self, key: str) -> bool:
        return any(part in key for part in FREE_ON_RESUME)

    def inherited_checkpoint(self, folder: Path) -> Checkpoint | None:
        places = [folder]
        if folder.name == OWN_FOLDER:  # memdet writes inside a folder that detectron2 has trained in
            places.append(folder.parent)
        for place in places:
            if (place / POINTER_FILE).is_file():
                from memdet.memory.trace.skipping import build_weightless

                return last_detectron2_checkpoint(place, self.config.optimizer, build_weightless(self.build_model))
        return None

    def caveats(self, model: Trainable) -> list[str]:
        assert isinstance(model, Adapter)
        notes = [describe_caveats(model)]
        if self._costliest_mapped:
            notes.append(f"Its mapper is its own, so plans go by the costliest of {worst_case.TRIED_IMAGES} images.")
        elif not self._largest_size:
            short, long = worst_case.USUAL_SIZE
            notes.append(f"Its mapper's largest image is not known, so plans take {short}x{long}.")
        return notes

    def batches(
        self, start_step: int, device: torch.device, rank: int = 0, world_size: int = 1
    ) -> Generator[list[Any], None, None]:
        settings = self.settings
        if settings.total_batch_size % world_size:
            raise ConfigError(
                f"detectron2's loader gives every GPU the same share, so dataloader.train.total_batch_size "
                f"({settings.total_batch_size}) must be a multiple of --num-gpus ({world_size})."
            )
        workers = settings.num_workers
        if workers is None:
            workers = choose_workers(device.type, world_size)
        return loaders.train_batches(self.config, self._dataset, settings.seed, start_step, self.comm, workers)

    def validate(self, model: Trainable, execution: Execution, on_image: Callable[[int], object]) -> Validation:
        if not self._has_evaluator:
            return Validation({}, is_all_nan=True)  # nothing here shows that the weights are sound
        loaders.gather_over_gloo(self.comm)
        return self._score(self.config, self._evaluator(), model, execution, on_image)

    def test(self, model: Trainable, execution: Execution, on_image: Callable[[int], object]) -> Validation:
        config = config_for_test(self.resolved)
        loaders.gather_over_gloo(self.comm)
        write_ground_truth(TEST_NAME)
        return self._score(config, loaders.build(config, "dataloader.evaluator"), model, execution, on_image)

    @property
    def has_test_split(self) -> bool:
        """Only that of --data is known, and only a loader that takes its dataset by name can be pointed at it."""
        takes_names = loaders.dataset_names(self.config, "test") == [NAMES["val"]]
        return bool(self._data and self._data.has_test_split and self._has_evaluator and takes_names)

    @property
    def on_training_images(self) -> frozenset[str]:
        if self._data:
            return self._data.on_training_images
        trained = set(loaders.dataset_names(self.config, "train"))
        scored = set(loaders.dataset_names(self.config, "test"))
        if scored and scored <= trained:
            return frozenset({"val"})
        return frozenset()

    def _score(
        self,
        config: DictConfig,
        evaluator: Any,
        model: Trainable,
        execution: Execution,
        on_image: Callable[[int], object],
    ) -> Validation:
        assert isinstance(model, Adapter)
        images = loaders.TestImages(loaders.build(config, "dataloader.test"), on_image, self.comm)
        any_finite = False

        def predict(inputs: list[dict[str, Any]]) -> Any:
            nonlocal any_finite
            outputs = model.predict(inputs, execution)
            any_finite = any_finite or _holds_finite_result(outputs)
            return outputs

        model.eval()
        try:
            results = inference_on_dataset(predict, images, evaluator)
        finally:
            model.train()
        return Validation(loaders.flat_scores(results), is_all_nan=not any(self.comm.all_gather(any_finite)))

    def worst_samples(self, count: int, shares: tuple[float, float] = (1, 1)) -> list[Mapped]:
        if self._costliest_mapped:
            return [Mapped(self._costliest_mapped)] * count
        short, long = self._largest_size or worst_case.USUAL_SIZE
        # Without grouping, an upright image and a wide one can share a pass, which pads both to a square.
        if count > 1 and not self.config.dataloader.train.get("aspect_ratio_grouping", True):
            short = long
        size = round(short * shares[0]), round(long * shares[1])
        inputs = worst_case.worst_inputs(self._mapper, self.config.model, size, max(self.objects, 1))
        return [Mapped(inputs)] * count

    def worst_evaluation(self, model: Trainable, execution: Execution) -> None:
        assert isinstance(model, Adapter)
        if not self._has_evaluator:
            return
        mapper = loaders.build(self.config, "dataloader.test.mapper")
        size = worst_case.largest_size(mapper, []) or worst_case.USUAL_SIZE
        inputs = worst_case.worst_inputs(None, self.config.model, size, 0)
        unlabelled = {name: inputs[name] for name in ("image", "height", "width")}
        # Decoding keypoints checks values, which a trace does not compute. What came before it is counted.
        with suppress(AssertionError):
            model.eval().predict([unlabelled], execution)
        model.train()

    def summary(self) -> dict[str, str]:
        model = f"{self.name} on detectron2 {detectron2.__version__}"
        if self._savings:
            model += f", with {', '.join(self._savings)}"
        classes = ", ".join(self.classes[:MOST_CLASSES_SHOWN])
        if len(self.classes) > MOST_CLASSES_SHOWN:
            classes += ", ..."
        return {
            "model": model,
            "data": self._describe_data(),
            "classes": f"{len(self.classes)}: {classes}",
            "length": f"{self.settings.max_iter} steps",
        }

    def _describe_data(self) -> str:
        if self._data:
            return self._data.describe()
        train = " + ".join(loaders.dataset_names(self.config, "train")) or "its own"
        test = " + ".join(loaders.dataset_names(self.config, "test")) or "its own"
        if not self._has_evaluator:
            test = "none"
        return f"{train} to train on, {test} to validate"

    def describe(self, samples: list[Mapped]) -> str:
        inputs = max((sample.inputs for sample in samples), key=worst_case.cost)
        name = inputs.get("file_name", "the worst possible image")
        _, objects = worst_case.cost(inputs)
        if "image" not in inputs:
            return f"{name} ({objects} objects)"
        height, width = inputs["image"].shape[1:3]
        return f"{name} ({width}x{height}, {objects} objects)"

    def save_weights(self, model: Trainable, path: Path) -> None:
        super().save_weights(model, path)
        weights.save_checkpoint(model, path.with_suffix(".pth"))

    def remove_weights(self, path: Path) -> None:
        super().remove_weights(path)
        super().remove_weights(path.with_suffix(".pth"))

    def show_samples(self, reporter: Reporter, samples: list[Mapped]) -> None:
        image_format = getattr(self._mapper, "image_format", None)
        if self._shown < SHOWN_SAMPLES and image_format in ("RGB", "BGR") and self.classes:
            self._shown += len(samples)
            drawable = (sample.inputs for sample in samples[:SHOWN_SAMPLES] if "instances" in sample.inputs)
            reporter.show_samples([_as_sample(inputs, image_format) for inputs in drawable])

    @cached_property
    def _dataset(self) -> Any:
        loaders.check_registered(self.config, "train")
        return loaders.build(self.config, "dataloader.train.dataset")

    @property
    def _records(self) -> Sequence[dict[str, Any]]:
        """The training records, or none if the dataset is an object of the user's own."""
        if isinstance(self._dataset, list):
            return self._dataset
        return []

    @cached_property
    def _mapper(self) -> Any:
        return loaders.build(self.config, "dataloader.train.mapper")

    @cached_property
    def _largest_size(self) -> tuple[int, int] | None:
        return worst_case.largest_size(self._mapper, self._records)

    @cached_property
    def _costliest_mapped(self) -> dict[str, Any] | None:
        """A real image stands in where the mapper's worst cannot be worked out."""
        if worst_case.is_predictable(self._mapper) and self._largest_size:
            return None
        with loaders.reading("dataloader.train"):
            return worst_case.costliest_mapped(self._mapper, self._records)

    @property
    def _has_evaluator(self) -> bool:
        return self.config.dataloader.get("evaluator") is not None

    def _evaluator(self) -> Any:
        loaders.check_registered(self.config, "test")
        if self._data:
            write_ground_truth(NAMES["val"])
        return loaders.build(self.config, "dataloader.evaluator")


def _holds_finite_result(output: Any) -> bool:
    """detectron2's heads drop what is not finite, so broken weights look like sound ones that find nothing."""
    if isinstance(output, Instances):
        return _holds_finite_result(output.get_fields())
    if isinstance(output, dict):
        return _holds_finite_result(list(output.values()))
    if isinstance(output, list | tuple):
        return any(map(_holds_finite_result, output))
    is_real = isinstance(output, torch.Tensor) and output.is_floating_point()
    return is_real and output.numel() > 0 and bool(output.isfinite().all())


def _as_sample(inputs: dict[str, Any], image_format: str) -> Sample:
    """Turn a mapped image into what the report draws."""
    image = inputs["image"].to(torch.uint8)
    if image_format == "BGR":
        image = image.flip(0)
    targets = inputs["instances"]
    instances = structures.Instances(targets.gt_boxes.tensor[:, :4], targets.gt_classes)
    return Sample(image, instances, file_name=str(inputs.get("file_name", "")))
