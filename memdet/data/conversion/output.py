"""Putting a converted dataset on the disk, without replacing anything unasked."""

import os
from collections.abc import Mapping
from pathlib import Path

from memdet.data.conversion.images import SourceImage
from memdet.data.formats.shared.own_outputs import CONVERT_COMMAND
from memdet.data.formats.shared.tree import Tree
from memdet.data.progress import tracked
from memdet.errors import InputError
from memdet.manifest import Manifest, listed_files

Content = bytes | SourceImage


def write_dataset(files: Mapping[str, Content], folder: Path, overwrite: bool, progress: bool) -> None:
    """Write the files in their order. `files` has the content of each, by its path below the folder.

    A file that is there already with the same content stays, so a conversion that was cut short can be run again.
    """
    manifest = Manifest(folder, CONVERT_COMMAND, overwrite)
    to_write = {name: content for name, content in files.items() if not _is_there(folder / name, content)}
    left_over = _left_over_files(files, folder)
    _refuse_folders_in_the_way(to_write, folder)
    _refuse_replacing_sources(files, [folder / name for name in to_write] + left_over)
    if not overwrite:
        _refuse_replacing(to_write, left_over, folder)

    for name, content in tracked(to_write.items(), len(to_write), "Writing", progress):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with manifest.replacing(path) as partial:
            if isinstance(content, bytes):
                partial.write_bytes(content)
            else:
                content.copy_to(partial)
    for path in left_over:
        if manifest.owns(path):  # a file that has been edited since is the user's
            path.unlink()


def other_data_in(folder: Path, files: Mapping[str, Content]) -> list[str]:
    """Return the folder's other images and label files, which would be read together with the dataset."""
    tree = Tree(str(folder.absolute()))
    found = tree.files(".txt", ".xml", ".json", ".yaml")
    for parent, names in tree.images.items():
        found += [os.path.join(parent, name) for name in names]
    own = {os.path.normpath(folder.absolute() / name) for name in files}
    return sorted(path for path in found if os.path.normpath(path) not in own)


def _is_there(path: Path, content: Content) -> bool:
    if not path.is_file():
        return False
    if isinstance(content, bytes):
        return path.read_bytes() == content
    return content.is_copied_to(path)


def _left_over_files(files: Mapping[str, Content], folder: Path) -> list[Path]:
    """Return what an earlier conversion wrote that this one does not. An image may have changed its split since."""
    planned = {name.casefold() for name in files}  # on Windows, another case is the same file
    left_over = []
    for name, command in listed_files(folder).items():
        path = folder / name
        is_inside = path.resolve().is_relative_to(folder.resolve())
        if command == CONVERT_COMMAND and name.casefold() not in planned and is_inside and path.is_file():
            left_over.append(path)
    return left_over


def _refuse_folders_in_the_way(files: Mapping[str, Content], folder: Path) -> None:
    paths = [folder / name for name in files]
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder, and the dataset needs a file there. Choose another --output.")
    for parent in {parent for path in paths for parent in path.parents}:
        if parent.is_file():
            raise InputError(f"{parent} is a file, and the dataset needs a folder there. Choose another --output.")


def _refuse_replacing_sources(files: Mapping[str, Content], changed_paths: list[Path]) -> None:
    """A link, such as one from the output's `images` to the dataset's own, must not cost an original."""
    existing = [path for path in changed_paths if path.exists()]
    if not existing:
        return
    sources = {os.path.realpath(content.path) for content in files.values() if isinstance(content, SourceImage)}
    for path in existing:
        if os.path.realpath(path) in sources:
            raise InputError(
                f"{path} is one of the images that are being converted. Give --output a folder of its own."
            )


def _refuse_replacing(files: Mapping[str, Content], left_over: list[Path], folder: Path) -> None:
    advice = "Choose another --output, or add --overwrite to replace"
    for name in files:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} is there already, with other content. {advice} it.")
    if left_over:
        raise InputError(f"{folder} holds an earlier conversion, with files such as {left_over[0]}. {advice} that.")
