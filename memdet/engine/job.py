"""What the loop and the planner need from a config, whoever's model and data it describes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from memdet.config.draft import Resolved
from memdet.distributed.comm import ALONE, Communicator
from memdet.execution import Execution
from memdet.models.protocol import Trainable
from memdet.report import Reporter
from memdet.runs.checkpoints import Checkpoint
from memdet.runs.run import save_weights


@dataclass(frozen=True)
class Validation:
    scores: dict[str, float | None]
    details: Any = None  # what the job's `show_validation` needs
    is_all_nan: bool = False  # whether the model's outputs held NaN for every image

    def __post_init__(self) -> None:
        # An evaluator may give NumPy's numbers, which the safe loader would refuse in a checkpoint.
        self.scores.update({name: float(score) for name, score in self.scores.items() if score is not None})

    @property
    def merit(self) -> float | None:
        """The figure that picks the best weights: the mean of box and mask AP. Oriented boxes count as such."""
        box_key = "obb/AP" if "obb/AP" in self.scores else "bbox/AP"
        scores = [self.scores.get(box_key), self.scores.get("segm/AP")]
        known = [score for score in scores if score is not None and math.isfinite(score)]
        if not known:
            return None
        return sum(known) / len(known)


class Job(ABC):
    classes: list[str]
    comm: Communicator = ALONE  # set by training, before anything is built
    # What training has found out about a model with code that is not memdet's. See api/outside_code.py.
    frozen_norms: Sequence[str] = ()
    depends_on_split: bool | None = None

    def __init__(self, resolved: Resolved) -> None:
        self.resolved = resolved
        self.name = resolved.name
        self.config = resolved.config  # complete, and read-only
        self.settings = resolved.settings

    @property
    def keeps_micro_batch(self) -> bool:
        """Whether the micro-batch is part of the recipe, so that neither a plan nor recovery may lower it."""
        return bool(self.depends_on_split and self.settings.micro_batch_size)

    def plan_without_missing_data(self) -> None:  # noqa: B027
        """If the job reads data of its own and that is not at hand, prepare for a plan that goes without it."""

    @abstractmethod
    def build_model(self) -> Trainable:
        """Return the model with random weights, in training mode, its frozen blocks frozen."""

    @abstractmethod
    def load_weights(self, model: Trainable, fine_tuning: bool) -> list[str]:
        """Load `train.init_checkpoint`, and return notes for the user."""

    def try_augmentation(self) -> None:  # noqa: B027
        """Refuse now what would fail on some later step."""

    @abstractmethod
    def batches(
        self, start_step: int, device: torch.device, rank: int = 0, world_size: int = 1
    ) -> Generator[list[Any], None, None]:
        """Yield this rank's samples of each step, without end."""

    @abstractmethod
    def validate(self, model: Trainable, execution: Execution, on_image: Callable[[int], object]) -> Validation:
        """Score the model. After each image, call `on_image` with the number of images that this rank has in all.

        Every rank calls it and takes a share of the images. Only the main rank's scores are read.
        """

    @abstractmethod
    def worst_samples(self, count: int, shares: tuple[float, float] = (1, 1)) -> list[Any]:
        """Return samples of the largest shape that the augmentation makes, as crowded as the densest image.

        `shares` of its height and width give a smaller shape instead.
        """

    @abstractmethod
    def worst_evaluation(self, model: Trainable, execution: Execution) -> None:
        """Run the model as `validate` does, on the costliest image."""

    def validate_a_sample(self, model: Trainable, execution: Execution) -> int:
        """Do a small part of a validation, without the other ranks, to time it. Return its images, or its tiles."""
        self.worst_evaluation(model, execution)
        return 1

    @abstractmethod
    def summary(self) -> dict[str, str]:
        """Describe the model and the data for the start of the log, by label."""

    @abstractmethod
    def describe(self, samples: list[Any]) -> str:
        """Name the image that costs most among these."""

    @abstractmethod
    def is_free_on_resume(self, key: str) -> bool:
        """Say whether this is a key of the model with whose change the weights keep their meaning."""

    @property
    def has_test_split(self) -> bool:
        """Whether there are labelled test images, which `test` can score."""
        return False

    def test(self, model: Trainable, execution: Execution, on_image: Callable[[int], object]) -> Validation:
        """Do on the test images what `validate` does."""
        raise NotImplementedError

    @property
    def on_training_images(self) -> frozenset[str]:
        """Those of `val` and `test` in which only training images can be scored."""
        return frozenset()

    @property
    def steps_per_epoch(self) -> float | None:
        """None where the training data has no length."""
        return None

    def loading_bytes(self) -> tuple[int, int]:
        """Return the RAM beyond the usual that loading one image takes, and that samples take while they wait."""
        return 0, 0

    def data_sizes(self) -> dict[str, int]:
        """Return the `image_side` and `longest_object` of the run's description, where they are known."""
        return {}

    def inherited_checkpoint(self, folder: Path) -> Checkpoint | None:
        """Return what another program left to resume from, for a run's folder that has no checkpoint."""
        return None

    def caveats(self, model: Trainable) -> list[str]:
        """Say where splitting a step or resuming changes the result, as it does not for memdet's own models."""
        return []

    def data_fingerprints(self) -> dict[str, str]:
        """Identify the `train` and the `val` labels, wherever they lie, so that a change of them is noticed."""
        return {}

    def save_weights(self, model: Trainable, path: Path) -> None:
        save_weights(path, model.state_dict())

    def remove_weights(self, path: Path) -> None:
        """Remove all that `save_weights` wrote for this path."""
        with suppress(OSError):  # it may be absent, or on Windows held open
            path.unlink()

    def show_samples(self, reporter: Reporter, samples: list[Any]) -> None:
        """Put training samples into the report, if they can be drawn."""
        return None

    def show_validation(
        self, reporter: Reporter, iteration: int, validation: Validation, is_best: bool, is_final: bool
    ) -> None:
        """Put a validation's details into the report, if it has any."""
        return None
