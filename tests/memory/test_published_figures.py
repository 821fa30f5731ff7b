"""`estimate_memory` against the training memory in the README of detectron2's ViTDet project."""

import detectron2_source
import pytest
from detectron2_source import PUBLISHED_GIB, PUBLISHED_RUN

pytestmark = [pytest.mark.detectron2_main, pytest.mark.slow]


def allocated_gib(runs):
    return [detectron2_source.estimate_vitdet(name, **options).peak_allocated_bytes / 2**30 for name, options in runs]


def test_the_six_vitdet_models_are_within_five_percent_and_b_does_not_fit_12_gb_at_batch_2():
    runs = [(name, PUBLISHED_RUN) for name in PUBLISHED_GIB]
    runs.append(("mask_rcnn_vitdet_b_100ep", {"precision": "fp16", "gpu": "RTX 3060", "images": 2}))
    *predicted, at_batch_2 = detectron2_source.in_subprocess(allocated_gib, runs)
    assert predicted == pytest.approx(list(PUBLISHED_GIB.values()), rel=0.05)
    assert at_batch_2 > 12
