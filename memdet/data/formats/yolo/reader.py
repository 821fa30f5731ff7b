"""Reading YOLO's labels, as Ultralytics, darknet, Roboflow, CVAT and labelImg lay them out."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

from memdet.data.formats.dota import rows as dota_rows
from memdet.data.formats.shared import shapes
from memdet.data.formats.shared.class_lists import is_list_name
from memdet.data.formats.shared.collector import Collector, ImageEntry
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.shapes import Shape
from memdet.data.formats.shared.split_names import SPLIT_WORDS, split_in
from memdet.data.formats.shared.text import peek, read_lines
from memdet.data.formats.shared.tree import LABEL_FOLDERS, Tree, folded, stem_of
from memdet.data.formats.yolo import config as yolo_config
from memdet.data.formats.yolo import places, rows
from memdet.data.formats.yolo.classes import Classes, class_lists
from memdet.data.formats.yolo.config import Config
from memdet.data.formats.yolo.neighbours import leave_out_neighbours
from memdet.data.formats.yolo.places import DeclaredSplits
from memdet.data.formats.yolo.row_kinds import RowKinds
from memdet.data.limits import MAX_OBJECTS_PER_IMAGE
from memdet.data.problems import LabelError

PLACE_FORMAT = "line {}"


def label_files(tree: Tree) -> list[str]:
    for path in tree.labels(".txt"):
        if rows.starts_with_row(path) and not dota_rows.is_label_file(path):
            return [path]
    return []


def read(tree: Tree, collector: Collector) -> None:
    collector.in_fractions = True
    configs = yolo_config.read_configs(tree, collector)
    if collector.has_errors:
        return
    main = yolo_config.main_config(configs) or _config_from_lists(tree)
    places.add_outside_places(main, tree)
    finder = ImageFinder(tree, collector)
    follows_config = collector.options.splits != "folders"
    declared = DeclaredSplits()
    if follows_config:
        declared = places.declared_splits(main, finder)
    if follows_config and not collector.options.literal_labels:
        configs = leave_out_neighbours(main, configs, declared.by_image, tree, collector)
        finder = ImageFinder(tree, collector)

    # The user may have named the whole dataset, one folder of its labels, or the labels of one image.
    is_one_file = bool(tree.chosen and tree.chosen.lower().endswith(".txt") and rows.starts_with_row(tree.chosen))
    is_whole = not is_one_file and (tree.chosen is not None or tree.start == tree.root)
    images = _images_by_label_file(tree.files(".txt") if is_whole else tree.labels(".txt"), finder)
    classes = Classes(class_lists(configs, tree, collector), tree.chosen, list(images), collector)
    kinds = _read_label_files(images, declared, classes, finder)
    task = next((config.task for config in (main, *configs) if config.task), "")
    if _are_oriented_boxes(kinds, task, collector):
        collector.take_polygons_as_corners()
    elif task != "segment":
        kinds.report_if_not_polygons(collector)

    if is_whole:
        _add_background([*finder.unclaimed(), *declared.by_image], declared, tree, collector)
    elif not is_one_file:  # the config's other images have labels, which are not read
        _add_background(finder.unclaimed(), declared, tree, collector)
    if is_whole and follows_config:
        places.report_missing_places(configs, main, collector)


def _config_from_lists(tree: Tree) -> Config:
    """Without a config, `train.txt` and its like still list the images of each split."""
    config = Config(tree.root)
    for path in tree.files(".txt"):
        split = SPLIT_WORDS.get(folded(stem_of(path)))
        if split and os.path.dirname(path) == tree.root and not rows.starts_with_row(path):
            config.places[split] = [path]
    return config


def _images_by_label_file(text_files: list[str], finder: ImageFinder) -> dict[str, str | None]:
    """Pick out the label files, and return the image of each, or None where it is missing."""
    tree = finder.tree
    images = {}
    dota_folders = _dota_folders(text_files)
    for folder in sorted(dota_folders):
        finder.collector.report("ignored-file", folder, "it holds DOTA's labels, and the labels are read as YOLO's.")
    for path in text_files:
        folder = os.path.dirname(path)
        if folder in dota_folders:
            continue
        image = finder.find(stem_of(path), path, tree.split_of(folder), any_suffix=True)
        if _is_label_file(path, image, tree, finder.collector):
            images[path] = image
    return images


def _dota_folders(text_files: list[str]) -> set[str]:
    """Return the folders of DOTA's labels that lie beside YOLO's, as the originals do after a conversion."""
    is_dota: dict[str, bool] = {}  # by folder, going by the first file that has rows
    for path in text_files:
        folder = os.path.dirname(path)
        if folder in is_dota:
            continue
        if dota_rows.is_label_file(path):
            is_dota[folder] = True
        elif rows.starts_with_row(path):
            is_dota[folder] = False
    if all(is_dota.values()):
        return set()  # there is nothing else, so the rows get an error that names the format
    return {folder for folder in is_dota if is_dota[folder]}


def _is_label_file(path: str, image: str | None, tree: Tree, collector: Collector) -> bool:
    is_list = is_list_name(path)
    if image and not is_list:
        return True
    if rows.starts_with_row(path):
        return True
    folders = folded(path.removeprefix(tree.root)).split(os.sep)
    if is_list or LABEL_FOLDERS.isdisjoint(folders):
        return False
    if not peek(path).strip():
        return True
    collector.report("ignored-file", path, "it has no image, and does not hold YOLO labels.")
    return False


def _read_label_files(
    images: dict[str, str | None], declared: DeclaredSplits, classes: Classes, finder: ImageFinder
) -> RowKinds:
    tree = finder.tree
    expected = _expected_images([path for path, image in images.items() if not image], declared, tree)
    kinds = RowKinds()
    for path, image in images.items():
        splits: Sequence[str]
        if image:
            splits = declared.splits_of(image, tree.folder_splits(path))
        else:
            image = expected[path]
            splits = declared.by_image.get(image) or tree.folder_splits(path)
        with finder.collector.reading(path):
            _read_file(path, image, splits, classes, kinds)
    return kinds


def _expected_images(label_files: list[str], declared: DeclaredSplits, tree: Tree) -> dict[str, str]:
    """Return where the missing image of each label file should be: where a list has it, or else beside the file."""
    if not label_files:
        return {}
    by_stem = defaultdict(list)
    by_folder_and_stem = defaultdict(list)
    for image in declared.by_image:
        if not os.path.exists(image):
            by_stem[folded(stem_of(image))].append(image)
            by_folder_and_stem[_folder_and_stem(image)].append(image)

    expected = {}
    for path in label_files:
        folder = os.path.dirname(path)
        fitting = by_folder_and_stem[_folder_and_stem(path)] or by_stem[folded(stem_of(path))]
        if len(fitting) > 1:
            fitting = [image for image in fitting if split_in(os.path.dirname(image)) == tree.split_of(folder)]
        if len(fitting) == 1:
            expected[path] = fitting[0]
        else:
            expected[path] = os.path.join(folder, f"{stem_of(path)}.jpg")
    return expected


def _folder_and_stem(path: str) -> tuple[str, str]:
    return os.path.basename(os.path.dirname(path)), folded(stem_of(path))


def _read_file(path: str, image_path: str, splits: Sequence[str], classes: Classes, kinds: RowKinds) -> None:
    collector = classes.collector
    index = collector.add_image(image_path, splits, path, size=None)
    image = collector.images[index]
    lines = [(number, line) for number, line in read_lines(path, collector) if not line.startswith("#")]
    if len(lines) > MAX_OBJECTS_PER_IMAGE:
        raise LabelError(f"it has {len(lines):,} rows, and the limit is {MAX_OBJECTS_PER_IMAGE:,}.", "over-limit")
    classes.ids_for(path)  # so that the classes are known even if the file is empty

    for number, line in lines:
        place = PLACE_FORMAT.format(number)
        with collector.reading(path, place):
            parsed = rows.parse_line(line)
            if len(parsed) > 1:
                collector.report("joined-rows", path, f"the line holds {len(parsed)} boxes.", place)
            for row in parsed:
                rows.check_row(row.values)
                kinds.see(row.values, line, len(lines) == 1, image, (path, place))
                collector.add_object(index, classes.class_id(row.class_number, path), number, _shape(row.values, image))


def _shape(fractions: list[float], image: ImageEntry) -> Shape:
    size = image.width or 1, image.height or 1
    pixels = [value * size[position % 2] for position, value in enumerate(fractions)]
    if len(pixels) == 4:
        return Shape(shapes.centred_box(*pixels))
    return shapes.polygon(pixels)


def _are_oriented_boxes(kinds: RowKinds, task: str, collector: Collector) -> bool:
    """Whether the rows of four points are oriented boxes, and not polygons."""
    choice = collector.options.corners
    if choice == "never" or not kinds.have_four_points:
        return False
    if choice == "always" or task == "obb":
        return True
    return task != "segment" and kinds.look_like_oriented_boxes


def _add_background(paths: Iterable[str], declared: DeclaredSplits, tree: Tree, collector: Collector) -> None:
    """By YOLO's convention, an image without a label file shows no object."""
    labelled = {image.path for image in collector.images}
    if not labelled:
        return
    for path in sorted(set(paths) - labelled):
        collector.add_image(path, declared.splits_of(path, tree.folder_splits(path)), path, size=None)
        collector.report("no-label-file", path, "there is no .txt file of its name.")
