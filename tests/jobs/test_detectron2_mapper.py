"""What --data does to a detectron2 config's mapper, as far as that needs no detectron2."""

import pytest

from memdet.config.detectron2 import AUGMENTATIONS
from memdet.config.draft import Draft
from memdet.config.lazy import as_config
from memdet.errors import ConfigError
from memdet.jobs.detectron2.mapper import class_changing_flips, refuse_clipped_pixels
from memdet.jobs.resolve.from_run import StoredRun, close_keys
from memdet.runs.description import DETECTRON2_FAMILY, RunDescription

ACROSS = {"_target_": "detectron2.data.transforms.RandomFlip", "horizontal": True}
UPSIDE_DOWN = {"_target_": "detectron2.data.transforms.RandomFlip", "horizontal": False, "vertical": True}
RESIZE = {"_target_": "detectron2.data.transforms.ResizeShortestEdge"}


def config_with(mapper):
    augmentations = [ACROSS, RESIZE, UPSIDE_DOWN]
    return as_config({"dataloader": {"train": {"mapper": {"_target_": mapper, "augmentations": augmentations}}}})


@pytest.mark.parametrize(
    ("classes", "kept"),
    [
        (["cat", "dog"], [ACROSS, RESIZE, UPSIDE_DOWN]),
        (["left_hand", "right_hand"], [RESIZE]),
        (["thumbs_up", "thumbs_down"], [ACROSS, RESIZE]),
    ],
)
def test_a_flip_that_would_change_a_class_is_left_out(classes, kept, notes):
    config = config_with("detectron2.data.DatasetMapper")
    Draft("mine", config, is_detectron2=True).apply(class_changing_flips(config, classes))
    assert config.dataloader.train.mapper.augmentations == kept and len(notes) == 3 - len(kept)


@pytest.mark.parametrize(
    ("stored", "is_left_alone"), [([ACROSS, RESIZE, UPSIDE_DOWN], True), ([ACROSS, RESIZE], False), ([RESIZE], False)]
)
def test_resuming_keeps_the_flips_that_a_run_made_and_brings_no_other_back(stored, is_left_alone):
    config = {"dataloader": {"train": {"mapper": {"augmentations": stored}}}}
    record = RunDescription(family=DETECTRON2_FAMILY, arguments={}, classes=["up", "down"], config=config)
    again = Draft("mine", config_with("detectron2.data.DatasetMapper"), True, defaults={AUGMENTATIONS: None})
    close_keys(again, StoredRun(record, "config.yaml"), "train")
    assert (AUGMENTATIONS not in again.defaults) == is_left_alone


def test_only_pixels_that_the_stock_mapper_would_clip_are_refused():
    stock = config_with("detectron2.data.DatasetMapper")
    refuse_clipped_pixels(stock, [0, 255])
    refuse_clipped_pixels(stock, "auto")
    refuse_clipped_pixels(config_with("mine.ThermalMapper"), [29000, 29400])
    with pytest.raises(ConfigError, match="up to 29400"):
        refuse_clipped_pixels(stock, [29000, 29400])
