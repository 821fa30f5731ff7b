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
    files = (Path(os.path.expanduser(location), name) for name in WEIGHTS_FILES.values())
    return location if location in KEYWORDS else str(next(filter(os.path.isfile, files), location))


def run_of(location: str) -> RunDescription | None:
    """Describe the run that these weights belong to, if there is one, without reading them."""
    path = Path(os.path.expanduser(weights_file(location)))
    if location in KEYWORDS or not (os.path.isfile(path) and path.with_name(CONFIG_FILE).is_file()):
        return None
    return None if has_detectron2_config(path.parent) else RunDescription.read(path.parent, allow_detectron2=True)


def with_run(location: str, kind: type | None = None, fine_tuning: bool = False) -> str | Pretrained:
    """Return what a model's `load_pretrained` takes: a run's weights with its classes and arguments, or a location.

    `kind` is that model's class. Only for `fine_tuning` may it be another than the user's own that the run trained.
    """
    file = weights_file(location)
    if (run := run_of(location)) is None:
        return file
    trained = own_class_name(run)
    if kind is not None and trained is not None and is_built_in(kind):
        difference = f"{location} was trained as {trained}, a class of your own, and this model is a {kind.__name__}."
        if not fine_tuning:
            raise WeightsError(f"{difference} Repeat the --config-file that defines it.")
        logger.warning("%s It takes the weights alone. To keep the class, repeat its --config-file.", difference)
    return Pretrained(location, read_tensors(Path(file).expanduser()), run.classes, run.arguments)
