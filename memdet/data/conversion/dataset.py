"""From a dataset as it was read to the files of the converted one."""

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from memdet.data.annotations.records import Dataset, Records
from memdet.data.checks.scan import survey_images
from memdet.data.conversion.images import SourceImage, labels_of, with_image_suffix
from memdet.data.conversion.names import distinct_names
from memdet.data.conversion.output import Content, other_data_in, write_dataset
from memdet.data.formats.shared.losses import Loss
from memdet.data.formats.shared.writing import Contents, FilePerImageWriter, LabelledImage, Writer
from memdet.data.prepare import MASKED_SHARE_FOR_A_MASK_HEAD, problem_notes
from memdet.data.problems import IMAGE_ERRORS, in_archives, refuse, stopping_errors
from memdet.errors import DataError, InputError

# A conversion copies the pixels as they are, so how training would read them does not matter to it.
PIXEL_PROBLEMS = ("bands", "unread-bands", "levels")


@dataclass(frozen=True)
class Conversion:
    """What `memdet.convert` has written."""

    output: Path
    format: str
    images: dict[str, int]  # how many, by split
    objects: int  # in the dataset that was read
    losses: list[Loss]  # what the format could not hold as it was
    notes: list[str]  # the warnings and repairs of reading, and what to know about the output


def convert_dataset(
    dataset: Dataset, format: str, writer_class: type[Writer], output: Path, overwrite: bool, progress: bool
) -> Conversion:
    _require_apart(dataset, output)
    survey = survey_images(dataset, progress=progress)  # it also turns the labels of rotated photos upright
    problems = [problem for problem in (*dataset.problems, *survey.problems) if problem.kind not in PIXEL_PROBLEMS]
    refuse(dataset.source, stopping_errors(problems, dataset.options.skip_bad_images))
    skipped = [problem.file for problem in problems if problem.kind in IMAGE_ERRORS]
    splits = {name: records.without_files(set(skipped)) for name, records in survey.dataset.splits.items()}
    splits = {name: records for name, records in splits.items() if records}
    if not splits:
        raise DataError(f"{dataset.source} has no image that can be read, so there is nothing to convert.")

    writer = writer_class(_contents(dataset.classes, splits))
    for path in dict.fromkeys(skipped):
        writer.losses.add("image-skipped", in_archives(path))
    _note_empty_classes(splits, writer)
    files = _files(splits, writer)
    write_dataset(files, output, overwrite, progress)

    notes = list(problem_notes([problem for problem in problems if problem.severity != "error"]))
    notes += _notes_on_output(dataset, output, files)
    if "val" not in splits:
        notes.append("The dataset has no validation split. memdet holds one out, but other trainers need one.")
    return Conversion(
        output=output,
        format=format,
        images={name: len(records) for name, records in splits.items()},
        objects=sum(len(records.class_ids) for records in splits.values()),
        losses=writer.losses.listed(),
        notes=notes,
    )


def _require_apart(dataset: Dataset, output: Path) -> None:
    """Even --overwrite must not replace the files that are being converted."""
    inputs = {*dataset.joined, dataset.source}
    for records in dataset.splits.values():
        inputs.update(map(os.path.dirname, records.file_names))
    folder = output.resolve()
    for path in sorted(inputs):
        if os.path.isabs(path) and Path(path).resolve().is_relative_to(folder):
            raise InputError(f"{output} holds {path}, which is being converted. Give --output a folder of its own.")


def _contents(classes: list[str], splits: Mapping[str, Records]) -> Contents:
    has_mask = np.concatenate([records.has_mask for records in splits.values()])
    are_mostly_masks = has_mask.sum() >= MASKED_SHARE_FOR_A_MASK_HEAD * len(has_mask)
    return Contents(
        classes,
        are_oriented=any(records.is_oriented for records in splits.values()) and not are_mostly_masks,
        have_masks=bool(has_mask.any()),
        have_ignored_regions=any(records.ignored.any() for records in splits.values()),
    )


def _note_empty_classes(splits: Mapping[str, Records], writer: Writer) -> None:
    if writer.keeps_empty_classes:
        return
    used = set()
    for records in splits.values():
        used.update(records.class_ids[~records.ignored].tolist())
    for class_id, name in enumerate(writer.classes):
        if class_id not in used:
            writer.losses.add("empty-class", repr(name))


def _files(splits: Mapping[str, Records], writer: Writer) -> dict[str, Content]:
    """Return the content of every file, by its path below the output folder."""
    names = _image_names(splits, writer)
    labelled: dict[str, list[LabelledImage]] = {}
    images: dict[str, Content] = {}
    for split, records in splits.items():
        labelled[split] = []
        for index, name in enumerate(names[split]):
            source = SourceImage.at(records.file_name(index))
            images[f"{writer.image_folder(split)}/{name}"] = source
            labelled[split].append(_labelled_image(records, index, source, name, split, writer))

    # The labels come first. If writing is cut short, images are then reported as missing, and none is learned as
    # background for want of its labels.
    labels: dict[str, Content] = {}
    for path, content in writer.dataset_files(labelled):
        labels[path] = content.encode() if isinstance(content, str) else content
    return labels | images


def _image_names(splits: Mapping[str, Records], writer: Writer) -> dict[str, list[str]]:
    paths = {split: list(map(with_image_suffix, records.file_names)) for split, records in splits.items()}
    if writer.has_folder_for_each_split:
        return {split: distinct_names(paths[split], writer.allows_spaces_in_names) for split in splits}
    all_paths = [path for split in splits for path in paths[split]]
    names = iter(distinct_names(all_paths, writer.allows_spaces_in_names))
    return {split: [next(names) for _ in range(len(records))] for split, records in splits.items()}


def _labelled_image(
    records: Records, index: int, source: SourceImage, name: str, split: str, writer: Writer
) -> LabelledImage:
    record = records[index]
    shown_path = in_archives(source.path)
    if name != os.path.basename(source.path):
        writer.losses.add("image-name", f"{shown_path}, now {name}")
    if source.needs_turning:
        writer.losses.add("image-turned", shown_path)
    if source.size != (record["height"], record["width"]):
        writer.losses.add("image-resized", shown_path)

    link = f"{writer.image_folder(split)}/{name}"
    if isinstance(writer, FilePerImageWriter):
        link = posixpath.relpath(f"/{link}", f"/{writer.label_folder(split)}")
    _, objects = records.rows(index)
    labels = labels_of(record, records.columns.ignored[objects].tolist(), source.size)
    height, width = source.size
    return LabelledImage(name, link, width, height, labels, shown_path)


def _notes_on_output(dataset: Dataset, output: Path, files: Mapping[str, Content]) -> list[str]:
    notes = []
    if others := other_data_in(output, files):
        notes.append(
            f"{output} also holds other images or labels ({len(others):,}, such as {others[0]}), "
            "which a tool may read as part of the dataset."
        )
    for source in dataset.joined or [dataset.source]:
        if os.path.isabs(source) and output.resolve().is_relative_to(Path(source).resolve()):
            notes.append(f"{output} lies inside {source}, which now holds its labels twice. Move it out of there.")
    return notes
