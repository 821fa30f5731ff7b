"""A detectron2 config's own datasets, loaders and evaluator."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

from detectron2.config import instantiate
from detectron2.data import DatasetCatalog
from detectron2.data.detection_utils import SizeMismatchError
from detectron2.utils.env import seed_all_rng
from omegaconf import DictConfig, OmegaConf

from memdet.config.lazy import arguments_of
from memdet.data.sampling import sample_seed
from memdet.errors import ConfigError, DataError, MemdetError
from memdet.interop.model import Mapped

REGISTER_ADVICE = "Name the file that registers it with --register FILE, or give a dataset's folder with --data."


def build(config: DictConfig, key: str, edit: Callable[[dict[Any, Any]], object] | None = None) -> Any:
    """Make the call at `key` with detectron2's `instantiate`, after `edit` has changed a copy of its arguments."""
    try:
        node = OmegaConf.select(config, key)
        if edit:
            edit(node := dict(node))
        return instantiate(node)
    except (MemdetError, MemoryError):
        raise
    except OSError as error:
        raise DataError(f"{key} cannot be read: {error}. To use other data, give it with --data.") from error
    except ModuleNotFoundError as error:
        raise ConfigError(f"{key} needs {error.name}, which is not installed.") from error
    except (TypeError, ValueError, KeyError, AssertionError, AttributeError, NotImplementedError) as error:
        raise ConfigError(f"{key} cannot be built: {type(error).__name__}: {error}") from error


def dataset_names(config: DictConfig, split: str) -> list[str]:
    """Return the catalog's names that `dataloader.train` or `dataloader.test` reads."""
    names = OmegaConf.select(config, f"dataloader.{split}.dataset.names", throw_on_resolution_failure=False) or []
    return [names] if isinstance(names, str) else list(names)


def check_registered(config: DictConfig, split: str) -> None:
    for name in dataset_names(config, split):
        if name not in DatasetCatalog.list():
            raise DataError(f"dataloader.{split}.dataset.names: detectron2 has no dataset '{name}'. {REGISTER_ADVICE}")


def train_batches(
    config: DictConfig, dataset: Any, seed: int, start_step: int, rank: int, workers: int
) -> Generator[list[Mapped], None, None]:
    """Their loader takes its share of each step from torch.distributed, and its order from the global generators."""
    seed_all_rng(sample_seed(seed, start_step, rank) % 2**31)

    def edit(arguments: dict[Any, Any]) -> None:
        del arguments["num_workers"]  # memdet's settings have it even where their loader does not
        arguments.update({"num_workers": workers} if "num_workers" in arguments_of(arguments) else {})
        arguments.update({} if dataset is None else {"dataset": dataset})

    loader, steps = build(config, "dataloader.train", edit), count(start_step)
    while True:  # a loader of their own may end with each epoch
        step = None
        with reading("dataloader.train"):
            for batch, step in zip(loader, steps, strict=False):
                first = rank * len(batch)
                yield [Mapped(each, sample_seed(seed, step, first + at), step, at) for at, each in enumerate(batch)]
        if step is None:
            raise DataError("dataloader.train yields no batch.")


@contextmanager
def reading(key: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SizeMismatchError) as error:
        cause = str(error).strip().rpartition("\n")[2]  # a worker's error comes with its traceback
        raise DataError(f"{key} cannot read an image: {cause}") from error


def flat_scores(results: Mapping[str, Any], prefix: str = "") -> dict[str, float | None]:
    """Name nested results as detectron2's metrics.json does, such as `bbox/AP`."""
    scores: dict[str, float | None] = {}
    for name, value in results.items():
        if isinstance(value, Mapping):
            scores |= flat_scores(value, f"{prefix}{name}/")
        elif hasattr(value, "__float__"):
            scores[f"{prefix}{name}"] = float(value) if math.isfinite(value) else None
    return scores
