"""Finding pretrained weights: a file, a folder, a URL or a Hub id. Runs are read by memdet.runs.weights."""

import json
import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from memdet.errors import WeightsError
from memdet.models.pretrained.checkpoint_files import read_checkpoint, tensors_in
from memdet.models.pretrained.coco import COCO_CLASSES
from memdet.models.pretrained.downloads import UnreachableError, download, in_cache, reason_of, status_of
from memdet.models.pretrained.exported_config import read_exported_config
from memdet.models.pretrained.preprocessor import PREPROCESSOR_FILES, Preprocessing, read_preprocessing
from memdet.models.pretrained.rfdetr_package import BACKGROUND, package_config
from memdet.models.spec import Spec

DETECTRON2_FILES = "https://dl.fbaipublicfiles.com/detectron2/"
HUB_FILES = ("model.safetensors", "pytorch_model.bin")
FOLDER_FILES = (*HUB_FILES, "model_final.pth", "model.pth", "checkpoint_best_total.pth")
HUB_SCHEME = "hf://"
# The owners of the presets' weights and of the usual backbones. A local folder of such a name hides none of them.
PUBLISHERS = ("facebook", "google", "hustvl", "microsoft", "roboflow", "timm")
ANSWER_SECONDS = 10
KEYWORDS = ("coco", "backbone", "none")  # what --weights takes besides a location

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pretrained:
    """A file's tensors, and what is known about the model that they come from."""

    name: str  # for messages
    tensors: dict[str, Tensor]
    classes: list[str] | None = None
    config: dict[str, Any] = field(default_factory=dict)  # transformers' config.json, or a run's model arguments
    preprocessing: Preprocessing = field(default_factory=Preprocessing)


def find_pretrained(source: str | Pretrained, spec: Spec) -> Pretrained:
    """Read the weights that `--weights` names. `coco` and `backbone` stand for the addresses in `spec`."""
    if isinstance(source, Pretrained):
        _warn_of_other_statistics(source, spec)
        return source
    published = {"coco": spec.coco_weights, "backbone": spec.backbone_weights}
    others = [f"--weights {name}" for name, address in published.items() if address and name != source]
    ways_out = ", ".join(["--weights PATH for a copy on this machine", *others]) + " or --weights none (random)"
    location = published.get(source, source)
    if not location:
        raise WeightsError(f"This model has no published '{source}' weights. Use {ways_out}.")
    if source in published and _looks_like_hub_id(location) and not _holds_weights(location):
        location = HUB_SCHEME + location  # a local folder with the owner's name must not hide it

    try:
        found = read_pretrained(location)
    except UnreachableError as error:
        raise UnreachableError(f"{error} Use {ways_out}.") from error
    if source not in published:
        _warn_of_other_statistics(found, spec)
    if source == "coco" and found.classes is None:
        return replace(found, classes=list(COCO_CLASSES))
    return found


def _warn_of_other_statistics(pretrained: Pretrained, spec: Spec) -> None:
    """A run takes its pixel statistics from its weights, so they differ only where the user has set them."""
    for name, theirs in pretrained.preprocessing.statistics().items():
        own = list(getattr(spec, name))
        if not np.allclose(theirs, own, rtol=1e-3):
            logger.warning("%s learned with model.%s=%s, and this model has %s.", pretrained.name, name, theirs, own)


def read_pretrained(location: str) -> Pretrained:
    """Read the weights, and what they and the files beside them say about the model."""
    path = locate(location)
    content = read_checkpoint(path)
    tensors = tensors_in(content, path)
    config = package_config(content, tensors, path) or _config_beside(path)
    preprocessing = read_preprocessing(path, config, tensors)
    return Pretrained(location.removeprefix(HUB_SCHEME), tensors, _classes_in(config, path), config, preprocessing)


def read_description(location: str) -> Pretrained:
    """Return as much as tells which model the weights are for. Only a local file with no config.json is read whole."""
    repository = _hub_id(location)
    if repository:
        path = _from_hub(repository, ["config.json"])
    elif is_url(location):
        return Pretrained(location, {})
    else:
        path = locate(location)
    config = _config_beside(path)
    if not config and not repository:
        return read_pretrained(location)
    return Pretrained(location, {}, None, config, read_preprocessing(path, config, {}))


def locate(location: str) -> Path:
    """Return the weights file, downloading it if need be."""
    if is_url(location):
        return download(location.replace("detectron2://", DETECTRON2_FILES))
    repository = _hub_id(location)
    if repository:
        return _from_hub(repository)
    path = Path(os.path.expanduser(location))
    if os.path.isfile(path):
        return path
    if os.path.isdir(path):
        for name in FOLDER_FILES:
            if (path / name).is_file():
                return path / name
        raise WeightsError(f"{path} is no run, and holds no weights: none of {', '.join(FOLDER_FILES)}.")
    hint = "--weights takes coco, backbone, none, a Hub id, a file or a folder."
    if _looks_like_hub_id(location):
        hint = f"{path.parent} is a folder here, so for the Hub's model of this name write {HUB_SCHEME}{location}."
    raise WeightsError(f"The weights '{location}' do not exist. {hint}")


def is_downloaded(location: str) -> bool:
    """Say whether the weights at a URL or a Hub id are in their cache, without asking any server."""
    if is_url(location):
        return in_cache(location.replace("detectron2://", DETECTRON2_FILES))
    repository = _hub_id(location)
    return repository is not None and _in_cache(repository, HUB_FILES) is not None


def is_url(location: str) -> bool:
    return bool(re.match(r"(https?|detectron2)://", location))


def _hub_id(location: str) -> str | None:
    """Return the repository that a location names. A mistyped `output/run` is not asked of the Hub."""
    if location.startswith(HUB_SCHEME):
        return location.removeprefix(HUB_SCHEME)
    if not _looks_like_hub_id(location) or _holds_weights(location):
        return None
    owner = location.partition("/")[0]
    if os.path.isdir(owner) and owner.lower() not in PUBLISHERS:
        return None
    return location


def _looks_like_hub_id(location: str) -> bool:
    is_file_name = Path(location).suffix.lower() in (".safetensors", ".pkl", ".pth", ".pt", ".bin", ".ckpt", ".onnx")
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", location)) and not is_file_name


def _holds_weights(location: str) -> bool:
    return os.path.isfile(location) or any(os.path.isfile(Path(location, name)) for name in FOLDER_FILES)


def _config_beside(weights: Path) -> dict[str, Any]:
    """Return the config.json beside the weights, or the like from an export's config.py; nothing if there is none."""
    path = weights.with_name("config.json")
    if not path.is_file():
        return read_exported_config(weights)
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise WeightsError(f"{path} is damaged: {error}") from error
    if not isinstance(config, dict):
        return {}
    labels = config.get("id2label")
    if config.get("model_type") == "rf_detr" and isinstance(labels, dict):
        config["background_row"] = labels.get(str(len(labels) - 1)) == BACKGROUND
    return config


def _classes_in(config: dict[str, Any], weights: Path) -> list[str] | None:
    labels = config.get("id2label")
    if not labels:
        return None
    try:
        classes = [labels[key] for key in sorted(labels, key=int)]
        if not isinstance(labels, dict) or not all(type(name) in (str, int, float) for name in classes):
            raise TypeError("a name is not text")
    except (TypeError, ValueError, IndexError) as error:
        raise WeightsError(f"{weights.with_name('config.json')}: id2label must map numbers to names.") from error
    names = [str(name) for name in classes]
    if config.get("background_row") and names[-1] == BACKGROUND:
        return names[:-1]
    return names


def _from_hub(repository: str, names: Sequence[str] = HUB_FILES) -> Path:
    """Return the first of `names` that the repository has, with the files that describe the model beside it."""
    import huggingface_hub as hub

    cached = None
    try:
        cached = _in_cache(repository, names)
        if cached and _knows_preprocessor(repository):
            return cached
        _require_answer(lambda: hub.get_hf_file_metadata(hub.hf_hub_url(repository, "config.json")))
        hub.hf_hub_download(repository, "config.json")
        for name in PREPROCESSOR_FILES:
            if _hub_file(repository, name):
                break
        for name in names:
            path = _hub_file(repository, name)
            if path:
                return path
    except Exception as error:  # the client's exceptions share no base class
        cause = reason_of(error)
        if cached is None:
            message = f"'{repository}' is no local path, and the Hugging Face Hub failed: {cause}."
            raise UnreachableError(message) from error
        logger.warning(
            "%s is taken from the cache, without asking for its preprocessor's config: %s.", repository, cause
        )
        return cached
    raise WeightsError(f"{repository} on the Hugging Face Hub has no {' or '.join(names)}.")


def _in_cache(repository: str, names: Sequence[str]) -> Path | None:
    """Return the first of `names` that the Hub's cache holds, if it also holds config.json."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(repository, "config.json"), str):
        return None
    for name in names:
        path = try_to_load_from_cache(repository, name)
        if isinstance(path, str):
            return Path(path)
    return None


def _knows_preprocessor(repository: str) -> bool:
    """Say whether the cache holds a preprocessor's config, or has recorded that the repository has none."""
    from huggingface_hub import try_to_load_from_cache

    # Each answer is a path, a mark for a file that is known not to exist, or None if the Hub was never asked.
    answers = [try_to_load_from_cache(repository, name) for name in PREPROCESSOR_FILES]
    return None not in answers or any(isinstance(answer, str) for answer in answers)


def _hub_file(repository: str, name: str) -> Path | None:
    """Download a file. Return None if the repository does not have it."""
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # told by its status, since a mirror's answer does not get the Hub's own exception
        if status_of(error) != HTTPStatus.NOT_FOUND:
            raise
        return None


def _require_answer(request: Callable[[], object]) -> None:
    """Raise what `request` raises, or TimeoutError: left alone, the Hub's client retries for minutes."""
    outcome: list[Exception | None] = []

    def ask() -> None:
        try:
            request()
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(ANSWER_SECONDS)
    if not outcome:
        raise TimeoutError(f"no answer in {ANSWER_SECONDS} seconds")
    if outcome[0] is not None:
        raise outcome[0]
