"""Running the user's own transforms on a sample: seeded, and with their failures explained."""

import random
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from memdet.data.augmentation.adapters import Adapted, UnsuitableError, adapt, pipelines_in
from memdet.data.augmentation.target import apply_transform
from memdet.errors import ConfigError
from memdet.structures import Sample

EXTRA_KEY = "dataloader.train.augmentation.extra"
# A traceback's lines in these folders are not the user's: memdet's, Python's and installed libraries'.
LIBRARY_FOLDERS = (str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


class Extra:
    """The transform, or the list of them, that a user has set as `extra`."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._steps: list[tuple[str, Adapted]] = []  # each with its name for messages
        self._pipelines: list[Any] = []  # Albumentations' objects, which have to be seeded one by one
        for name, transform in _named_transforms(given, EXTRA_KEY):
            with _explaining(name):
                step = adapt(transform)
            self._steps.append((name, step))
            self._pipelines += pipelines_in(step)

    def __reduce__(self) -> tuple[Any, ...]:
        return Extra, (self._given,)  # a worker imports a module's pipelines anew, and has to find those

    def __call__(self, sample: Sample, rng: Generator, class_count: int | None = None) -> Sample:
        with _seeded(rng, self._pipelines):
            for name, step in self._steps:
                height, width = sample.size
                place = f"This was on {sample.file_name}, at {width}x{height} with {len(sample.instances)} objects."
                with _explaining(name, place):
                    sample = apply_transform(step, sample, rng, class_count)
        return sample


def _named_transforms(given: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield each transform of a nested list, with its key and its name."""
    is_module_list = type(given).__module__ == "torch.nn.modules.container"
    if isinstance(given, list | tuple) or is_module_list:
        for index, member in enumerate(given):
            yield from _named_transforms(member, f"{key}[{index}]")
    elif isinstance(given, str):
        yield f"{key} ({given!r})", given
    elif given is not None:
        name = getattr(given, "__name__", type(given).__name__)
        yield f"{key} ({name})", given


@contextmanager
def _explaining(name: str, place: str = "") -> Iterator[None]:
    """Turn a transform's failure into one message, which names the last line of the user's own code."""
    try:
        yield
    except UnsuitableError as error:
        raise ConfigError(f"{name} {error}. {place}".strip()) from None
    except MemoryError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        users_frames = [frame for frame in frames if not frame.filename.startswith(LIBRARY_FOLDERS)]
        line = ""
        if users_frames:
            line = f" in {users_frames[-1].filename}, line {users_frames[-1].lineno}"
        cause = f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
        raise ConfigError(f"{name} failed{line} with {cause}. {place}".strip()) from error


@contextmanager
def _seeded(rng: Generator, pipelines: Sequence[Any]) -> Iterator[None]:
    """Seed every generator that a transform may draw from, and afterwards put each back as it was."""
    import torch

    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    pipeline_generators = [(pipeline.random_generator, pipeline.py_random) for pipeline in pipelines]

    python_seed, numpy_seed, torch_seed, *pipeline_seeds = rng.integers(2**32, size=5).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)
    # They share one pair. Albumentations' own `seed` gives every transform the same draws, so they would fire together.
    shared = np.random.default_rng(pipeline_seeds[0]), random.Random(pipeline_seeds[1])
    for pipeline in pipelines:
        pipeline.random_generator, pipeline.py_random = shared
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        for pipeline, generators in zip(pipelines, pipeline_generators, strict=True):
            pipeline.random_generator, pipeline.py_random = generators
