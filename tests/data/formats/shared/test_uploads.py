from dataclasses import replace

import pytest
from label_files import SCENES, WRITERS, kinds, scenes_of, write, write_image
from tool_exports import EXPORTS

from memdet import load_dataset
from memdet.data.checks.labels import check_dataset
from memdet.data.datasets.catalog import read_dataset

FORMATS = WRITERS | {name: EXPORTS[name] for name in ("cvat", "createml", "csv")}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("in_labels", "on_disk"),
    [("3fa85c1e-{}_1", "{} (1)"), ("3fa85c1e__{}", "{}"), ("{}", "90b27d46-{}"), ("{}\xa0x", "{} x")],
)
def test_an_image_is_found_with_or_without_its_upload_prefix(tmp_path, format, in_labels, on_disk):
    FORMATS[format](tmp_path, [replace(scene, name=in_labels.format(scene.name)) for scene in SCENES])
    for scene in SCENES:
        [image] = tmp_path.rglob(f"{in_labels.format(scene.name)}.png")
        image.rename(image.with_stem(on_disk.format(scene.name)))
    dataset = load_dataset(tmp_path)
    assert scenes_of(dataset) == [replace(scene, name=on_disk.format(scene.name)) for scene in SCENES]
    assert check_dataset(dataset) == []


@pytest.mark.parametrize(
    ("labels", "image", "problem"),
    [
        (["3fa85c1e-a", "90b27d46-a"], "a", "ambiguous-image"),
        (["3fa85c1e-a"], "90b27d46-a", "missing-image"),
        (["20240115-a"], "a", "missing-image"),
    ],
)
def test_another_upload_or_a_date_is_no_stand_in(tmp_path, labels, image, problem):
    write_image(tmp_path / "images" / f"{image}.png")
    for name in labels:
        write(tmp_path / "labels" / f"{name}.txt", "0 0.5 0.5 0.2 0.2")
    assert problem in kinds(check_dataset(read_dataset(tmp_path)))
