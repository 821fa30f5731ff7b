"""Reading DOTA's label files, as DOTA itself, MMRotate, Roboflow and X-AnyLabeling lay them out."""

import os

from memdet.data.formats.dota import rows
from memdet.data.formats.shared.class_lists import declared_order, is_list_name
from memdet.data.formats.shared.collector import Collector, crowd_value
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.image_sets import ImageSets
from memdet.data.formats.shared.shapes import oriented_box
from memdet.data.formats.shared.text import peek, read_lines
from memdet.data.formats.shared.tree import Tree, stem_of

PLACE_FORMAT = "line {}"
FILES_SAMPLED = 20  # in each folder, so that recognising a large YOLO dataset does not open all its files twice


def label_files(tree: Tree) -> list[str]:
    """Return one DOTA file from each folder that has any."""
    found: dict[str, str] = {}
    others: dict[str, int] = {}  # how many files with other content each folder has shown
    for path in tree.labels(".txt"):
        folder = os.path.dirname(path)
        if folder in found or others.get(folder, 0) >= FILES_SAMPLED:
            continue
        if rows.is_label_file(path):
            found[folder] = path
        elif peek(path).strip():
            others[folder] = others.get(folder, 0) + 1
    return list(found.values())


def read(tree: Tree, collector: Collector) -> None:
    collector.class_order = declared_order(tree, collector)
    finder = ImageFinder(tree, collector)
    image_sets = ImageSets(tree, collector)
    for path in _files_to_read(tree, finder):
        with collector.reading(path):
            splits = image_sets.claim(path) or tree.folder_splits(path)
            image = collector.add_image(finder.for_label_file(path), splits, path, size=None)
            _read_rows(path, image, collector)
    if not tree.chosen:
        finder.report_unclaimed("give it an empty .txt file")


def _files_to_read(tree: Tree, finder: ImageFinder) -> list[str]:
    """Return DOTA's files, and the empty or damaged ones among them. Folders of other labels are passed over."""
    if tree.chosen:
        return [tree.chosen]
    dota_folders = set(map(os.path.dirname, label_files(tree)))
    files = []
    for path in tree.labels(".txt"):
        folder = os.path.dirname(path)
        is_among_labels = folder in dota_folders or "labeltxt" in os.path.basename(folder).lower()
        if rows.is_label_file(path):
            files.append(path)
        elif is_among_labels and not is_list_name(path):
            has_image = finder.find(stem_of(path), path, tree.split_of(folder), any_suffix=True) is not None
            if has_image or not peek(path).strip():
                files.append(path)
            else:
                finder.collector.report("ignored-file", path, "it has no image, and does not hold DOTA's labels.")
    return files


def _read_rows(path: str, image: int, collector: Collector) -> None:
    for number, line in read_lines(path, collector):
        if line.startswith("#") or rows.HEADER.match(line):
            continue
        with collector.reading(path, PLACE_FORMAT.format(number)):
            row = rows.parse_row(line)
            # DOTA's score counts a difficult object neither as found nor as missed, which is what a crowd region is.
            crowd = crowd_value(is_ignored=False, is_crowd=row.is_difficult)
            collector.add_object(image, collector.class_id(row.name), number, oriented_box(row.corners), crowd)
