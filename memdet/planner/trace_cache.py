"""Keeping the results of traces on disk, so that planning the same job again takes no time."""

import gzip
import hashlib
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
import torchvision
from pydantic import TypeAdapter
from torch import nn

from memdet.config.lazy import to_plain
from memdet.engine.job import Job
from memdet.files import cache_folder, replacing
from memdet.models.protocol import DetectionModel

Result = TypeVar("Result")

PACKAGE_FOLDER = Path(__file__).parents[1]


class TraceCache:
    """The stored traces of one job and model. `setting` is whatever else they depend on, such as the target."""

    def __init__(self, job: Job, model: nn.Module, setting: object) -> None:
        self._fingerprint = _fingerprint(job, model, setting)
        # Nothing tells which files a user's own model runs, and a stale plan would hide an edit of one.
        self._is_used = not (isinstance(model, DetectionModel) and model.has_outside_code)

    def get(self, kind: type[Result], key: object, trace: Callable[[], Result]) -> Result:
        """Return the stored result, or else trace and store it. A damaged or read-only cache only costs time."""
        if not self._is_used:
            return trace()
        name = hashlib.sha256(repr((self._fingerprint, kind.__name__, key)).encode()).hexdigest()[:32]
        path = cache_folder() / "plans" / f"{name}.json.gz"
        adapter = _adapter(kind)  # type: ignore[arg-type]
        with suppress(OSError, EOFError, ValueError, zlib.error):
            return adapter.validate_json(gzip.decompress(path.read_bytes()))
        result = trace()
        content = gzip.compress(adapter.dump_json(result), compresslevel=3)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                temporary.write_bytes(content)
        return result


@cache
def _adapter(kind: type) -> TypeAdapter:
    return TypeAdapter(kind)


def _fingerprint(job: Job, model: nn.Module, setting: object) -> str:
    """Sum up all that a trace depends on: the code that it runs, the model, the job and the setting."""
    (worst,) = job.worst_samples(1)
    ignored_regions = getattr(worst, "ignored", None)  # which only tiles have
    facts: list[object] = [
        (torch.__version__, torchvision.__version__, setting),
        [(name, each.shape, each.dtype, each.requires_grad) for name, each in model.named_parameters()],
        (to_plain(job.config.model), to_plain(job.config.optimizer), job.settings.clip_grad_norm),
        job.describe([worst]),
    ]
    if ignored_regions is not None:
        facts.append(len(ignored_regions))
    if not isinstance(model, DetectionModel):
        facts.append(to_plain(job.config.dataloader))  # another library's mappers decide the masks' form and test size
    digest = hashlib.sha256(repr(facts).encode())
    for path in _source_files(model):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _source_files(model: nn.Module) -> list[Path]:
    """List memdet's own files, and those that define the model's modules."""
    paths = set(PACKAGE_FOLDER.rglob("*.py"))
    for module in model.modules():
        home = sys.modules.get(type(module).__module__)
        paths.add(Path(getattr(home, "__file__", None) or ""))
    return sorted(path for path in paths if path.is_file())
