"""YOLO: a text file for each image, as Ultralytics, darknet, Roboflow, CVAT and labelImg lay them out."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from memdet.data.collector import Collector, bounds
from memdet.data.formats import yolo_config
from memdet.data.formats import yolo_rows as rows
from memdet.data.formats.finder import ImageFinder
from memdet.data.formats.names import NAME_LISTS
from memdet.data.formats.text import peek, read_lines
from memdet.data.formats.tree import LABEL_FOLDERS, SPLIT_WORDS, Tree, folded, stem_of
from memdet.data.formats.yolo_config import Config
from memdet.data.limits import MAX_CLASSES, MAX_OBJECTS_PER_IMAGE
from memdet.data.problems import LabelError

PLACE_FORMAT = "line {}"
ENOUGH_TO_JUDGE = 3  # rows, before their all lying in their own first four values is more than chance


def label_files(tree: Tree) -> list[str]:
    return next(([path] for path in tree.labels(".txt") if rows.ROW_START.match(peek(path))), [])


def read(tree: Tree, collector: Collector) -> None:
    configs = _read_configs(tree, collector)
    if collector.has_errors:
        return
    main = next((config for config in configs if any(config.places.values())), None) or _lists_in_root(tree)
    yolo_config.add_outside_places(main, tree)
    finder = ImageFinder(tree, collector)
    declared = yolo_config.declared_splits(main, tree, finder, collector)
    placed = {split for splits in declared.values() for split in splits}
    reader = _Reader(collector, configs)
    one_file = tree.chosen and tree.chosen.lower().endswith(".txt") and rows.ROW_START.match(peek(tree.chosen))
    # Where the user named one folder of labels, the config's other images have labels that are not read.
    whole = not one_file and bool(tree.chosen or tree.start == tree.root)
    for path in tree.files(".txt") if whole else tree.labels(".txt"):
        image = finder.find(stem_of(path), path, tree.split_of(os.path.dirname(path)), any_suffix=True)
        if _is_label_file(path, image, tree, collector):
            by_folder = [split for split in tree.folder_splits(path) if split not in placed or not image]
            image = image or os.path.join(os.path.dirname(path), f"{stem_of(path)}.jpg")
            with collector.reading(path):
                reader.read_file(path, image, declared.get(image, by_folder))
    reader.refuse_lookalikes()
    if not one_file:
        _add_background(tree, finder, declared, declared if whole else (), collector)


def _read_configs(tree: Tree, collector: Collector) -> list[Config]:
    configs = []
    for path in yolo_config.config_files(tree):
        with collector.reading(path):
            configs.append(yolo_config.read_config(path, tree, collector))
    return configs or yolo_config.names_from_above(tree, collector)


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
        by_folder = [split for split in tree.folder_splits(path) if split not in placed]
        collector.add_image(path, declared.get(path, by_folder), path, None)
        collector.report("no-label-file", path, "there is no .txt file of its name.")


@dataclass
class _Reader:
    collector: Collector
    configs: list[Config]
    class_ids: dict[str, dict[int, int] | None] = field(default_factory=dict)  # by folder of labels
    # What all rows have in common tells oriented boxes and keypoints from polygons. No single row does.
    row_lengths: set[int] = field(default_factory=set)
    all_parallelograms: bool = True
    all_keypoints: bool = True
    rotated_row: tuple[str, str] | None = None
    last_row: tuple[str, str] = ("", "")

    def read_file(self, path: str, image_path: str, splits: Sequence[str]) -> None:
        collector = self.collector
        image = collector.add_image(image_path, splits, path, None)
        size = collector.images[image].width or 1, collector.images[image].height or 1
        lines = [(number, line) for number, line in read_lines(path, collector) if not line.startswith("#")]
        if len(lines) > MAX_OBJECTS_PER_IMAGE:
            raise LabelError(f"it has {len(lines):,} rows, and the limit is {MAX_OBJECTS_PER_IMAGE:,}.", "over-limit")
        class_ids = self._classes_for(os.path.dirname(path))
        for number, line in lines:
            with collector.reading(path, f"line {number}"):
                class_number, values = rows.parse_row(line.partition("#")[0])
                rows.check_row(values)
                self._observe(values, (path, f"line {number}"))
                pixels = [value * size[position % 2] for position, value in enumerate(values)]
                collector.add_object(image, self._class_id(class_number, class_ids), number, *_shape(pixels))

    def _classes_for(self, folder: str) -> dict[int, int] | None:
        """Use the nearest list of names: labelImg keeps one in each folder, and their orders can differ."""
        named = [config for config in self.configs if config.names]
        if folder not in self.class_ids and named:
            above = [config for config in named if (folder + os.sep).startswith(os.path.dirname(config.path) + os.sep)]
            config = max(above or named[:1], key=lambda config: config.path.count(os.sep))
            self.class_ids[folder] = {}
            with self.collector.reading(config.path):
                self.class_ids[folder] = {key: self.collector.class_id(name) for key, name in config.names.items()}
        return self.class_ids.get(folder)

    def _class_id(self, number: int, class_ids: dict[int, int] | None) -> int:
        if class_ids is None and 0 <= number < MAX_CLASSES:
            if not self.collector.classes:
                message = "there is no data.yaml, classes.txt or .names file that names them."
                self.collector.report("unnamed-classes", os.path.dirname(self.last_row[0]), message)
            return self.collector.numbered_class(number)
        if not class_ids or number not in class_ids:
            known = f"the list of names has {len(class_ids)} classes, counted from 0" if class_ids else "it has no name"
            raise LabelError(f"the class is {number}, but {known}.")
        return class_ids[number]

    def _observe(self, values: list[float], place: tuple[str, str]) -> None:
        self.row_lengths.add(len(values))
        self.last_row = place
        self.all_keypoints = self.all_keypoints and rows.could_be_keypoints(values)
        self.all_parallelograms = self.all_parallelograms and rows.is_parallelogram(values)
        if self.all_parallelograms and not self.rotated_row and not rows.is_upright(values):
            self.rotated_row = place

    def refuse_lookalikes(self) -> None:
        if self.all_parallelograms and self.rotated_row:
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
