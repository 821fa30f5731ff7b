"""A detectron2 config's own datasets, loaders and evaluator."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch.distributed as dist
from detectron2.config import instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.detection_utils import SizeMismatchError
from detectron2.utils import comm as detectron2_comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.file_io import PathManager
from omegaconf import DictConfig, OmegaConf

from memdet.config.draft import writable_copy
from memdet.config.lazy import arguments_of
from memdet.data.loading.sampling import sample_seed
from memdet.distributed.comm import Communicator
from memdet.errors import ConfigError, DataError, MemdetError
from memdet.jobs.detectron2.model import Mapped

REGISTER_ADVICE = "Name the file that registers it with --register FILE, or give a dataset's folder with --data."

PathManager.set_logging(False)  # iopath's telemetry sends nothing, and prints a traceback on newer Pythons


def build(config: DictConfig, key: str, edit: Callable[[dict[Any, Any]], object] | None = None) -> Any:
    """Make the call at `key` with detectron2's `instantiate`, after `edit` has changed a copy of its arguments."""
    try:
        # detectron2 hands plain groups on as they are, and a constructor may change the one that it is given.
        node = OmegaConf.select(writable_copy(config), key)
        if edit:
            node = dict(node)
            edit(node)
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
    if isinstance(names, str):
        return [names]
    return list(names)


def class_names(name: str) -> list[str]:
    """Return a registered dataset's classes, or nothing if they are not known."""
    metadata = MetadataCatalog.get(name)
    if metadata.get("thing_classes") is None:
        with suppress(Exception):  # a fault is reported where the dataset is needed
            DatasetCatalog.get(name)  # a COCO file's names are set as it is read
    return list(metadata.get("thing_classes") or [])


def check_registered(config: DictConfig, split: str) -> None:
    for name in dataset_names(config, split):
        if name not in DatasetCatalog.list():
            raise DataError(f"dataloader.{split}.dataset.names: detectron2 has no dataset '{name}'. {REGISTER_ADVICE}")


def train_batches(
    config: DictConfig, dataset: Any, seed: int, start_step: int, comm: Communicator, workers: int
) -> Generator[list[Mapped], None, None]:
    """Yield this rank's images of each step from the config's own loader, without end.

    That loader takes its share of a step from torch.distributed, and its order from the global generators.
    """
    gather_over_gloo(comm)
    seed_all_rng(sample_seed(seed, start_step, comm.rank) % 2**31)

    def edit(arguments: dict[Any, Any]) -> None:
        del arguments["num_workers"]  # memdet's settings have it even where their loader does not
        if "num_workers" in arguments_of(arguments):
            arguments["num_workers"] = workers
        if dataset is not None:  # which has been read already
            arguments["dataset"] = dataset

    loader = build(config, "dataloader.train", edit)
    steps = count(start_step)
    while True:  # a user's own loader may end with each epoch
        step = None
        with reading("dataloader.train"):
            for batch, step in zip(loader, steps, strict=False):
                first = comm.rank * len(batch)  # this rank's first image among those of the whole step
                yield [
                    Mapped(inputs, sample_seed(seed, step, first + position), step, position)
                    for position, inputs in enumerate(batch)
                ]
        if step is None:
            raise DataError("dataloader.train yields no batch.")


@dataclass(frozen=True)
class TestImages:
    """The config's test loader, which calls `on_image` after each image."""

    loader: Any
    on_image: Callable[[int], object]
    comm: Communicator

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        with reading("dataloader.test"):
            for inputs in self.loader:
                yield inputs
                self.on_image(len(self))
        self.comm.all_gather(None)  # a rank that has failed waits here, and not in the evaluator's own gathering


_gloo_groups: dict[object, Any] = {}


def gather_over_gloo(comm: Communicator) -> None:
    """Give detectron2 a process group of gloo alone to gather in. Every rank must call this.

    Its release 0.6 refuses to gather in a group that has both gloo and NCCL, as memdet's does.
    """
    if comm.world_size == 1:
        return
    world = dist.group.WORLD
    if world not in _gloo_groups:  # only once: a rank that redoes its evaluation comes here again, alone
        comm.all_gather(None)
        _gloo_groups[world] = dist.new_group(backend="gloo")
    detectron2_comm._get_global_gloo_group = lambda: _gloo_groups[world]


@contextmanager
def reading(key: str) -> Iterator[None]:
    """Turn the errors of a loader that meets a bad image or mask into messages."""
    try:
        yield
    except (OSError, SizeMismatchError) as error:
        cause = str(error).strip().rpartition("\n")[2]  # a worker's error comes with its traceback
        raise DataError(f"{key} cannot read an image: {cause}") from error
    except ValueError as error:
        if "mask_format=='polygon'" not in str(error):
            raise
        raise DataError(f"Some masks are not polygons. Set {key}.mapper.instance_mask_format=bitmask.") from error


def flat_scores(results: Mapping[str, Any], prefix: str = "") -> dict[str, float | None]:
    """Name nested results as detectron2's metrics.json does, such as `bbox/AP`."""
    scores: dict[str, float | None] = {}
    for name, value in results.items():
        if isinstance(value, Mapping):
            scores |= flat_scores(value, f"{prefix}{name}/")
        elif hasattr(value, "__float__"):
            scores[f"{prefix}{name}"] = float(value) if math.isfinite(value) else None
    return scores
