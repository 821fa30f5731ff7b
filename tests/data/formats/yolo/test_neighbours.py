import pytest
from label_files import SCENES, Scene, kinds, scenes_of, write, write_image, write_yolo

from memdet import load_dataset
from memdet.errors import DataError

CARS = [Scene("a", objects=[("van", [1, 2, 9, 9], None)], split=split) for split in ("train", "val", "test")]
SPLITS = "train: images/train\nval: images/val\nnames: [cat, dog]\n"


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    write_yolo(root / "datasets/cars", CARS, ["bus", "car", "van"])
    (write_yolo(root / "datasets/pets") / "data.yaml").unlink()
    return root


@pytest.mark.windows
@pytest.mark.parametrize(
    ("config", "text"),
    [
        ("pets.yaml", "path: ../datasets/pets\n" + SPLITS),
        ("pets.yaml", "path: pets\n" + SPLITS),
        ("mine.yaml", "path: datasets/pets\n" + SPLITS),
        ("mine.yaml", "path: C:\\Users\\me\\pets\n" + SPLITS),
        ("pets.yaml", SPLITS),
        ("mine.yaml", SPLITS.replace("images/", "datasets/pets/images/")),
        ("yolov5/data/mine.yaml", "path: ../datasets/pets\n" + SPLITS),
        ("configs/mine.yaml", "path: pets\n" + SPLITS),
    ],
)
def test_only_the_dataset_that_the_config_means_is_read(project, config, text):
    dataset = load_dataset(write(project / config, text))
    assert (scenes_of(dataset), dataset.classes, dataset.problems) == (SCENES, ["cat", "dog"], [])


def test_a_named_folder_follows_its_config_and_names_what_it_leaves_out(project):
    write(project / "pets.yaml", "path: ../datasets/pets\n" + SPLITS)
    dataset = load_dataset(project)
    assert (scenes_of(dataset), kinds(dataset.problems)) == (SCENES, ["ignored-file"])


def test_a_config_whose_dataset_is_not_there_takes_no_other(project):
    with pytest.raises(DataError, match=r"birds\.yaml: `train` is images/train, which is not there under `path`"):
        load_dataset(write(project / "birds.yaml", "path: ../datasets/birds\n" + SPLITS))


def test_a_folder_of_two_datasets_is_refused(project):
    write(project / "datasets/pets/data.yaml", SPLITS)
    with pytest.raises(DataError, match="describe two datasets"):
        load_dataset(project / "datasets")


@pytest.mark.parametrize("stray", ["labels/plot.jpg", "labels/train/plot.jpg"])
def test_a_picture_among_the_labels_does_not_make_them_another_datasets(tmp_path, stray):
    write_image(write_yolo(tmp_path) / stray)
    assert scenes_of(load_dataset(tmp_path)) == SCENES
