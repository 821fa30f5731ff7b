import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import yaml
from PIL import Image

import memdet
from memdet.api.show_config import config_as_yaml
from memdet.config import PRESETS, load_preset
from memdet.config.selection import Selection
from memdet.data.prepare import prepare_data
from memdet.data.transforms import ScaleJitter
from memdet.errors import ConfigError
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve

KEYS = "dataloader.train.augmentation."
RELEASED = Path(__file__).parents[1] / "released"
LEFT, RIGHT, UP, DOWN = (0, 1), (0, -1), (1, 0), (-1, 0)  # from an arrow's red end to its blue end, as (y, x)


def arrows(folder, directions):
    """A dataset with two images of each class, whose object is red at the end that it points to, and blue behind."""
    y, x = np.mgrid[-15.5:16, -15.5:16]
    for index, (down, right) in enumerate(directions.values()):
        pixels = np.full((64, 64, 3), 128, np.uint8)
        pixels[16:48, 16:48] = np.where((y * down + x * right < 0)[..., None], (230, 20, 20), (20, 20, 230))
        for split, copy in (("train", 0), ("train", 1), ("val", 2)):
            for kind in ("images", "labels"):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
            pixels[:16] = np.random.default_rng([index, copy]).integers(256, size=(16, 64, 1))
            Image.fromarray(pixels).save(folder / "images" / split / f"{index}{'abc'[copy]}.png")
            (folder / "labels" / split / f"{index}{'abc'[copy]}.txt").write_text(f"{index} 0.5 0.5 0.5 0.5\n", "utf-8")
    names = json.dumps(list(directions))
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {names}\n", encoding="utf-8")
    return prepare_data(folder)


def job_of(data, overrides=None, **choice):
    keys = {KEYS + name: value for name, value in (overrides or {}).items() if "." not in name}
    keys |= {name: value for name, value in (overrides or {}).items() if "." in name}
    keys |= {"train.image_size": 64, "dataloader.train.total_batch_size": 8, "dataloader.train.num_workers": 0}
    return PresetJob(resolve(Selection(**choice or {"preset": "vitdet_s"}, overrides=keys), data=data))


def shown(job, steps=5):
    """Return each object that shows both ends: its class in the file, its class as taught, and its direction."""
    found = set()
    batches = job.batches(0, torch.device("cpu"))
    for sample in (sample for _ in range(steps) for sample in next(batches)):
        for box, taught in zip(
            sample.instances.boxes.round().int().tolist(), sample.instances.classes.tolist(), strict=True
        ):
            red, _, blue = sample.image[:, box[1] : box[3], box[0] : box[2]].int()
            ends = (red - blue > 150).nonzero().float(), (blue - red > 150).nonzero().float()
            if min(map(len, ends)) > 20:
                step = (ends[1].mean(0) - ends[0].mean(0)).numpy()
                direction = tuple((np.sign(step) * (abs(step) == abs(step).max())).astype(int).tolist())
                found.add((job.classes[int(Path(sample.file_name).name[0])], job.classes[taught], direction))
    return found


@pytest.fixture(scope="module")
def hands(tmp_path_factory):
    return arrows(tmp_path_factory.mktemp("hands"), {"left_hand": LEFT, "right_hand": RIGHT})


@pytest.mark.parametrize(
    "choice",
    [
        *({"preset": name} for name in PRESETS),
        *({"preset": name, "recipe": "coco"} for name in ("vitdet_b", "yolos_tiny", "detr_r50")),
        {"config_file": RELEASED / "user_config.py"},
    ],
    ids=lambda choice: " ".join(Path(value).stem for value in choice.values()),
)
def test_by_default_a_left_hand_stays_a_left_hand(hands, choice, notes):
    as_labelled = {("left_hand", "left_hand", LEFT), ("right_hand", "right_hand", RIGHT)}
    assert shown(job_of(hands, **choice), steps=2) == as_labelled
    assert any("'left_hand'" in note and f"{KEYS}horizontal_flip=True" in note for note in notes)


@pytest.mark.parametrize("preset", ["vitdet_b", "yolos_tiny", "rfdetr_nano", "detr_r50"])
def test_everyday_classes_are_flipped(tmp_path, preset):
    found = shown(job_of(arrows(tmp_path, {"cat": LEFT, "dog": LEFT}), preset=preset))
    assert found == {(name, name, side) for name in ("cat", "dog") for side in (LEFT, RIGHT)}


@pytest.mark.parametrize("preset", ["vitdet_s", "yolos_tiny", "rfdetr_nano"])
@pytest.mark.parametrize("more", [{}, {"mosaic": 1.0}, {"train.tile_size": 48}], ids=["whole", "mosaic", "tiles"])
def test_a_flip_that_was_asked_for_swaps_the_pair(hands, preset, more):
    found = shown(job_of(hands, {"horizontal_flip": True} | more, preset=preset))
    assert {(taught, side) for _, taught, side in found} == {("left_hand", LEFT), ("right_hand", RIGHT)}
    assert any(labelled != taught for labelled, taught, _ in found)


def test_so_does_an_augmentation_that_is_given_as_an_object(hands):
    config = load_preset("vitdet_s")
    config.dataloader.train.augmentation = ScaleJitter(64, 1, 1, horizontal_flip=True)
    found = shown(job_of(hands, preset=config))
    assert {(taught, side) for _, taught, side in found} == {("left_hand", LEFT), ("right_hand", RIGHT)}
    assert any(labelled != taught for labelled, taught, _ in found)


def test_with_both_flips_every_arrow_is_taught_as_it_points(tmp_path):
    directions = {"arrow-left": LEFT, "arrow-right": RIGHT, "arrow-up": UP, "arrow-down": DOWN}
    found = shown(job_of(arrows(tmp_path, directions), {"horizontal_flip": True, "vertical_flip": True}), steps=8)
    assert {(taught, side) for _, taught, side in found} == set(directions.items())
    assert {labelled for labelled, taught, _ in found if labelled != taught} == set(directions)


def test_an_object_whose_mirror_image_has_no_class_is_never_flipped(tmp_path):
    found = shown(job_of(arrows(tmp_path, {"left_hand": LEFT, "cup": LEFT}), {"horizontal_flip": True}))
    assert found == {("left_hand", "left_hand", LEFT), ("cup", "cup", LEFT), ("cup", "cup", RIGHT)}


def test_pairs_that_the_user_names_turn_flips_on(tmp_path):
    data = arrows(tmp_path, {"2": LEFT, "5": RIGHT})
    selection = Selection("vitdet_s", image_size=64, batch_size=8, overrides=[KEYS + "horizontal_pairs={2:5}"])
    found = shown(PresetJob(resolve(selection, data=data)))
    assert found == {(labelled, *taught) for labelled in "25" for taught in (("2", LEFT), ("5", RIGHT))}


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"left_hand": "foot"}, "names 'foot', and the data has no such class"),
        (["left_hand", "right_hand"], "a map such as"),
        ({"left_hand": "right_hand", "right_hand": None}, "two different mirror images"),
    ],
)
def test_pairs_that_do_not_suit_the_data_are_refused(hands, pairs, message):
    with pytest.raises(ConfigError, match=message):
        job_of(hands, {"horizontal_pairs": pairs})


@pytest.mark.parametrize("preset", [None, "yolos_tiny"])
@pytest.mark.parametrize(("stored", "expected"), [(True, True), (False, False), ("no", True), (None, True)])
def test_a_run_of_format_1_resumes_with_the_flips_that_it_had(hands, tmp_path, preset, stored, expected):
    run = shutil.copytree(RELEASED / "yolos", tmp_path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))
    augmentation = config["dataloader"]["train"]["augmentation"]
    del augmentation["horizontal_flip"]
    augmentation |= {} if stored is None else {"horizontal_flip": stored}
    (run / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")

    resumed = yaml.safe_load(config_as_yaml(Selection(preset, data=hands.source, output=run), resume=True))

    augmentation = resumed["dataloader"]["train"]["augmentation"]
    assert (augmentation["horizontal_flip"], augmentation["horizontal_pairs"]) == (expected, {} if expected else "auto")


def test_a_run_stores_its_pairs_and_resumes_with_them(hands, tmp_path, no_report):
    selection = tiny.selection("yolos", hands.source, tmp_path, {"train.max_iter": 1}, batch_size=1)
    memdet.train(**selection | {"overrides": selection["overrides"] | {KEYS + "horizontal_flip": True}})
    for again in (Selection(output=tmp_path), Selection(**selection)):
        augmentation = yaml.safe_load(config_as_yaml(again, resume=True))["dataloader"]["train"]["augmentation"]
        assert augmentation["horizontal_flip"] and augmentation["horizontal_pairs"] == {"left_hand": "right_hand"}
