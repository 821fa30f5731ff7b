"""YOLO: a text file for each image, as Ultralytics, darknet, Roboflow, CVAT and labelImg lay them out."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from memdet.data.formats.shared.class_lists import NAME_LISTS
from memdet.data.formats.shared.collector import Collector, bounds
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.split_names import SPLIT_WORDS, split_in
from memdet.data.formats.shared.text import peek, read_lines
from memdet.data.formats.shared.tree import LABEL_FOLDERS, Tree, folded, stem_of
from memdet.data.formats.yolo import config as yolo_config
from memdet.data.formats.yolo import rows
from memdet.data.formats.yolo.classes import Classes
from memdet.data.formats.yolo.config import Config
from memdet.data.formats.yolo.neighbours import leave_out_neighbours
from memdet.data.limits import MAX_OBJECTS_PER_IMAGE
from memdet.data.problems import LabelError

PLACE_FORMAT = "line {}"
ENOUGH_TO_JUDGE = 3  # rows, before their all lying in their own first four values is more than chance


def label_files(tree: Tree) -> list[str]:
    return next(([path] for path in tree.labels(".txt") if rows.ROW_START.match(peek(path))), [])


def read(tree: Tree, collector: Collector) -> None:
    configs = yolo_config.read_configs(tree, collector)
    if collector.has_errors:
        return
    main = next((config for config in configs if any(config.places.values())), None) or _lists_in_root(tree)
    yolo_config.add_outside_places(main, tree)
    finder = ImageFinder(tree, collector)
    by_folders = collector.options.splits == "folders"
    declared = {} if by_folders else yolo_config.declared_splits(main, tree, finder, collector)
    if not by_folders and not collector.options.literal_labels:
        configs = leave_out_neighbours(main, configs, declared, tree, collector)
        finder = ImageFinder(tree, collector)
    placed = {split for splits in declared.values() for split in splits}
    one_file = tree.chosen and tree.chosen.lower().endswith(".txt") and rows.ROW_START.match(peek(tree.chosen))
    # Where the user named one folder of labels, the config's other images have labels that are not read.
    whole = not one_file and bool(tree.chosen or tree.start == tree.root)
    images = {}  # by label file
    for path in tree.files(".txt") if whole else tree.labels(".txt"):
        image = finder.find(stem_of(path), path, tree.split_of(os.path.dirname(path)), any_suffix=True)
        if _is_label_file(path, image, tree, collector):
            images[path] = image
    absent = _absent_images([path for path, image in images.items() if not image], declared, tree)
    lists = yolo_config.class_lists(configs, tree, collector)
    reader = _Reader(collector, Classes(lists, tree.chosen, list(images), collector))
    for path, found in images.items():
        image = found or absent[path]
        splits = declared.get(image) or [at for at in tree.folder_splits(path) if at not in placed or not found]
        with collector.reading(path):
            reader.read_file(path, image, splits)
    reader.refuse_lookalikes()
    if not one_file:
        _add_background(tree, finder, declared, declared if whole else (), collector)
    if whole and not by_folders:
        yolo_config.report_missing_places(configs, main, collector)


def _absent_images(label_files: list[str], declared: Iterable[str], tree: Tree) -> dict[str, str]:
    """Return where each label file's missing image should be: as a list has it, or else beside the file."""
    listed = defaultdict(list)
    for image in declared if label_files else ():
        if not os.path.exists(image):
            listed[folded(stem_of(image))].append(image)
            listed[os.path.join(os.path.basename(os.path.dirname(image)), folded(stem_of(image)))].append(image)
    images = {}
    for path in label_files:
        folder, stem = os.path.dirname(path), folded(stem_of(path))
        fitting = listed.get(os.path.join(os.path.basename(folder), stem)) or listed[stem]
        if len(fitting) > 1:
            fitting = [image for image in fitting if split_in(os.path.dirname(image)) == tree.split_of(folder)]
        images[path] = fitting[0] if len(fitting) == 1 else os.path.join(folder, f"{stem_of(path)}.jpg")
    return images


def _lists_in_root(tree: Tree) -> Config:
    """Without a config, `train.txt` and its like still list the images of each split."""
    lists = [path for path in tree.files(".txt") if os.path.dirname(path) == tree.root]
    lists = [path for path in lists if folded(stem_of(path)) in SPLIT_WORDS and not rows.ROW_START.match(peek(path))]
    return Config(tree.root, places={SPLIT_WORDS[folded(stem_of(path))]: [path] for path in lists})


def _is_label_file(path: str, image: str | None, tree: Tree, collector: Collector) -> bool:
    is_list = folded(os.path.basename(path)) in NAME_LISTS or folded(stem_of(path)) in SPLIT_WORDS
    if image and not is_list:
        return True
    text = peek(path)
    in_label_folder = not LABEL_FOLDERS.isdisjoint(folded(path.removeprefix(tree.root)).split(os.sep))
    if rows.ROW_START.match(text) or (in_label_folder and not is_list and not text.strip()):
        return True
    if in_label_folder and not is_list:
        collector.report("ignored-file", path, "it has no image, and does not hold YOLO labels.")
    return False


def _add_background(
    tree: Tree, finder: ImageFinder, declared: dict[str, list[str]], listed: Iterable[str], collector: Collector
) -> None:
    """By YOLO's convention, an image without a label file shows no object."""
    labelled = {image.path for image in collector.images}
    if not labelled:
        return
    placed = {split for splits in declared.values() for split in splits}
    for path in sorted({*finder.unclaimed(), *listed} - labelled):
        splits = declared.get(path) or [split for split in tree.folder_splits(path) if split not in placed]
        collector.add_image(path, splits, path, None)
        collector.report("no-label-file", path, "there is no .txt file of its name.")


@dataclass
class _Reader:
    collector: Collector
    classes: Classes
    # What all rows have in common tells oriented boxes, keypoints and joined boxes from polygons. No single row does.
    row_lengths: set[int] = field(default_factory=set)
    all_parallelograms: bool = True
    all_keypoints: bool = True
    all_joined: bool = True
    glued_rows: int = 0
    joined_row: tuple[str, str] | None = None
    rotated_row: tuple[str, str] | None = None
    last_row: tuple[str, str] = ("", "")

    def read_file(self, path: str, image_path: str, splits: Sequence[str]) -> None:
        collector = self.collector
        image = collector.add_image(image_path, splits, path, None)
        size = collector.images[image].width or 1, collector.images[image].height or 1
        lines = [(number, line) for number, line in read_lines(path, collector) if not line.startswith("#")]
        if len(lines) > MAX_OBJECTS_PER_IMAGE:
            raise LabelError(f"it has {len(lines):,} rows, and the limit is {MAX_OBJECTS_PER_IMAGE:,}.", "over-limit")
        self.classes.ids_for(path)  # so that the classes of an empty file's list are known too
        for number, line in lines:
            with collector.reading(path, place := f"line {number}"):
                if len(parsed := rows.parse_line(line)) > 1:
                    collector.report("joined-rows", path, f"the line holds {len(parsed)} boxes.", place)
                for class_number, values in parsed:
                    rows.check_row(values)
                    self._observe(values, (path, place))
                    if len(values) > 4 and self.all_joined:
                        self._observe_joined(values, line, len(lines) == 1, (path, place))
                    pixels = [value * size[position % 2] for position, value in enumerate(values)]
                    collector.add_object(image, self.classes.class_id(class_number, path), number, *_shape(pixels))

    def _observe_joined(self, values: list[float], line: str, is_alone: bool, place: tuple[str, str]) -> None:
        is_spaced, is_glued = rows.could_be_spaced_boxes(values), is_alone and rows.could_be_glued_boxes(values)
        self.all_joined = is_spaced or is_glued
        self.glued_rows += is_glued
        varied = self.glued_rows >= ENOUGH_TO_JUDGE and len(self.row_lengths) > 1
        if is_spaced or varied or rows.has_glued_digits(line):
            self.joined_row = self.joined_row or place

    def _observe(self, values: list[float], place: tuple[str, str]) -> None:
        self.row_lengths.add(len(values))
        self.last_row = place
        self.all_keypoints = self.all_keypoints and rows.could_be_keypoints(values)
        self.all_parallelograms = self.all_parallelograms and rows.is_parallelogram(values)
        if self.all_parallelograms and not self.rotated_row and not rows.is_upright(values):
            self.rotated_row = place

    def refuse_lookalikes(self) -> None:
        if self.all_joined and self.joined_row:
            (path, place), finding = self.joined_row, "every polygon, like this, looks like boxes with no line breaks"
        elif self.all_parallelograms and self.rotated_row:
            (path, place), finding = (
                self.rotated_row,
                "every row is a rectangle and this one is rotated: oriented boxes",
            )
        elif self.all_keypoints and len(self.row_lengths) == 1 and self.collector.object_count >= ENOUGH_TO_JUDGE:
            (path, place), finding = self.last_row, "every row is a box followed by points inside it: keypoints"
        else:
            return
        self.collector.report_unless_named(path, finding, "yolo", "read the rows as polygons", place)


def _shape(pixels: list[float]) -> tuple[Sequence[float], list[list[float]] | None]:
    if len(pixels) == 4:
        x, y, width, height = pixels
        return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), None
    return bounds(pixels), [pixels]
