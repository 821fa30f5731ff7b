"""`memdet.convert`: write a dataset in another format."""

import os
from pathlib import Path
from typing import Any

from memdet.data.conversion.dataset import Conversion, convert_dataset
from memdet.data.datasets.catalog import Sources, load_dataset
from memdet.data.formats.registry import writer_for
from memdet.data.progress import waiting
from memdet.errors import InputError


def convert(
    data: Sources, to: str, output: str | os.PathLike[str], *, overwrite: bool = False, **options: Any
) -> Conversion:
    """Write a dataset's labels, images and splits to the folder `output`, in the format `to`.

    `data` is a path, a registered name, or a list of them to join. `options` are keys of `dataloader.dataset`, such as
    `classes`. A file that is there already with other content is replaced only with `overwrite`. The result's `losses`
    count what the format could not hold.
    """
    writer_class = writer_for(to)
    folder = Path(output).expanduser()
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} is a file, and --output needs a folder.")
    with waiting("Reading labels"):
        dataset = load_dataset(data, **options)
    return convert_dataset(dataset, to, writer_class, folder, overwrite, progress=True)
