"""A run as the start of another: `--weights RUN`, or a weights file or a checkpoint inside one."""

import logging
import os
from pathlib import Path

from memdet.errors import WeightsError
from memdet.models.pretrained.checkpoint_files import read_tensors
from memdet.models.pretrained.sources import KEYWORDS, Pretrained
from memdet.runs.description import RunDescription
from memdet.runs.layout import CONFIG_FILE, WEIGHTS_FILES, has_detectron2_config
from memdet.runs.own_class import is_built_in, own_class_name

logger = logging.getLogger(__name__)


def weights_file(location: str) -> str:
    """Return a run folder's best weights, else its final ones; any other location as it is."""
    if location in KEYWORDS:
        return location
    for name in WEIGHTS_FILES.values():
        file = Path(os.path.expanduser(location), name)
        if os.path.isfile(file):
            return str(file)
    return location


def run_of(location: str) -> RunDescription | None:
    """Describe the run that these weights belong to, if there is one, without reading them."""
    path = Path(os.path.expanduser(weights_file(location)))
    if location in KEYWORDS or not os.path.isfile(path) or not path.with_name(CONFIG_FILE).is_file():
        return None
    if has_detectron2_config(path.parent):  # which detectron2's own script wrote
        return None
    return RunDescription.read(path.parent, allow_detectron2=True)


def with_run(location: str, cls: type | None = None, fine_tuning: bool = False) -> str | Pretrained:
    """Return what a model's `load_pretrained` takes: a run's weights with its classes and arguments, or a location.

    `cls` is that model's class. Only for `fine_tuning` may it be one of memdet's where the run trained a user's own.
    """
    file = weights_file(location)
    run = run_of(location)
    if run is None:
        return file
    trained = own_class_name(run)
    if cls is not None and trained is not None and is_built_in(cls):
        difference = f"{location} was trained as {trained}, a class of your own, and this model is a {cls.__name__}."
        way_out = "give --register FILE with the file that registers it, and its name as the --preset."
        if not fine_tuning:
            raise WeightsError(f"{difference} To score it, {way_out}")
        logger.warning("%s It takes the weights alone. To keep the class, %s", difference, way_out)
    return Pretrained(location, read_tensors(Path(file).expanduser()), run.classes, run.arguments)
