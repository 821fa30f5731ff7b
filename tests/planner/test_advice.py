from types import SimpleNamespace

import numpy as np
import pytest
import tiny

from memdet.config.selection import Selection
from memdet.data.loading.tiles import Tiling
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve
from memdet.planner.advice import _smaller_presets, _smaller_sizes, enlargement_notes


@pytest.mark.parametrize(
    ("size", "tiling", "expected"),
    [
        ((360, 640), None, None),  # stretched to 576 x 576, its width shrinks
        ((180, 320), None, "image (320x180) is enlarged 1.8 times. train.image_size=320 "),
        ((3000, 4000), Tiling(288), "tile (288x288) is enlarged 2.0 times. train.image_size=288 "),
    ],
)
def test_the_size_that_is_advised_loses_no_pixel_of_what_the_model_is_shown(size, tiling, expected):
    job = PresetJob(resolve(Selection(**tiny.selection("rfdetr", None, "unused", {"train.image_size": 576}))))
    job.classes, job.tiling = ["a"], tiling
    job._data = SimpleNamespace(splits={"train": SimpleNamespace(sizes=np.array([size]))})
    notes = enlargement_notes(job, job.build_model())
    assert [expected in note for note in notes] == [True] * bool(expected)


def test_trying_other_presets_and_sizes_repeats_no_note(notes):
    job = PresetJob(resolve(Selection("vitdet_b", overrides={"dataloader.train.augmentation.mosaic": 0.5})))
    assert len([*_smaller_presets(job), *_smaller_sizes(job)]) > 3
    assert sum("mosaic" in note for note in notes) == 1
