import json
import shutil
from pathlib import Path

import pytest
from label_files import SCENES, WRITERS, Scene, coco_content, scenes_of, voc_text, write, write_image

from memdet import load_dataset
from memdet.data.formats.shared import folder_search
from memdet.data.formats.shared.tree import Tree
from memdet.errors import DataError
from memdet.manifest import Manifest

RUN = Path(__file__).parents[3] / "released" / "vitdet"
IMAGE_LIST = (
    '{"info": {}, "categories": [{"id": 0, "name": "cat"}], "annotations": [], '
    '"images": [\n{"id": 1, "file_name": "z.png", "height": 30, "width": 40}\n]}\n'
)


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("folder", ["found", "train/found", "."])
def test_memdets_own_outputs_are_no_part_of_a_dataset(tmp_path, format, folder):
    output = WRITERS[format](tmp_path) / folder
    write(output / "coco_images.json", IMAGE_LIST)
    write(output / "coco_results.json", [{"image_id": 1, "category_id": 0, "bbox": [1, 2, 3, 4], "score": 0.9}])
    write(output / "predictions.json", [])
    write(output / "detections.csv", "filename,class,xmin,ymin,xmax,ymax,score\na.png,cat,1,2,3,4,0.9\n")
    write_image(output / "drawn" / "a.png")
    shutil.copytree(RUN, tmp_path / "output" / "run", ignore=shutil.ignore_patterns("*.pt", "*.safetensors"))
    write_image(tmp_path / "output" / "run" / "samples" / "a.png")
    write(tmp_path / "moved" / "coco_images.json", IMAGE_LIST)
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), dataset.problems) == (SCENES, [])


def test_files_that_a_manifest_lists_are_no_part_of_a_dataset_unless_they_are_labels(tmp_path):
    WRITERS["coco"](tmp_path)
    Manifest(tmp_path, "audit").write_text(tmp_path / "annotations" / "instances_suspect.json", "[]")
    test_labels = json.dumps(coco_content([]))
    Manifest(tmp_path, "convert").write_text(tmp_path / "annotations" / "instances_test.json", test_labels)
    names = [Path(path).stem for path in Tree(str(tmp_path)).files(".json")]
    assert names == ["instances_test", "instances_train", "instances_val"]


def test_a_users_file_with_the_name_of_an_output_is_read(tmp_path):
    write(tmp_path / "predictions.json", coco_content(SCENES[:1]))
    write_image(tmp_path / "drawn" / "a.png")
    assert load_dataset(tmp_path).splits["train"].file_name(0) == str(tmp_path / "drawn" / "a.png")


def test_images_are_found_among_many_folders(tmp_path):
    scenes = [Scene(f"photo{number}") for number in range(12)]
    images = [write_image(tmp_path / "days" / str(at) / f"{scene.name}.png") for at, scene in enumerate(scenes)]
    for scene in scenes:
        write(tmp_path / "annotations" / f"{scene.name}.json", coco_content([scene]))
    assert load_dataset(tmp_path).splits["train"].file_names == sorted(map(str, images))


@pytest.mark.parametrize(
    ("images", "labels"), [("frames/v{}", "truth/v{}"), ("v{}/frames", "v{}/truth"), ("all/v{}/img1", None)]
)
def test_frames_of_one_name_in_many_folders_are_found_in_linear_time(tmp_path, monkeypatch, images, labels):
    videos, compared, shared = range(60), [], folder_search.shared_length
    paths = [tmp_path / images.format(video) / "0001.png" for video in videos]
    for video, path in enumerate(paths):
        write_image(path)
        if labels:
            write(tmp_path / labels.format(video) / "0001.xml", voc_text(Scene("0001")))
    if not labels:
        entries = [{"id": video, "file_name": f"v{video}/img1/0001.png"} for video in videos]
        write(tmp_path / "coco.json", {"images": entries, "annotations": [], "categories": []})
    monkeypatch.setattr(folder_search, "shared_length", lambda *parts: compared.append(1) or shared(*parts))
    assert sorted(load_dataset(tmp_path).splits["train"].file_names) == sorted(map(str, paths))
    assert len(compared) < 10 * len(videos)


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("gt/gt_a.txt", "20,10,60,10,60,30,20,30,HELLO", "ICDAR"),
        ("Label/a.txt", "Traffic light 20.5 10 60 30", "OIDv4"),
        ("a.csv", "TRAIN,gs://bucket/a.png,cat,0.2,0.2,,,0.6,0.6,,", "Vertex AI"),
        ("annotations/default.json", '{"items": [{"id": "a", "annotations": []}]}', "Datumaro"),
        ("a.geojson", '{"type": "FeatureCollection"}', "GeoJSON"),
        ("a.xml", "<dataset><images><image file='a.png'/></images></dataset>", "dlib"),
        ("train.odgt", '{"ID": "a"}', "CrowdHuman"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, content, format):
    write_image(tmp_path / "images/a.png")
    write(tmp_path / name, content)
    with pytest.raises(DataError, match=f"is in (the )?{format}"):
        load_dataset(tmp_path)
