"""A tiled run's plan counts the regions that its tiles ignore."""

import tiny

import memdet
from memdet.config.selection import Selection
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve
from memdet.runs.migrate import upgrade_config


def selection(overrides):
    return tiny.selection("yolos", None, "unused", {"train.micro_batch_size": 1, **overrides}, gpu=12)


def test_the_worst_sample_has_ignored_regions_only_with_tiles_even_where_there_is_no_data():
    whole, tiled = (PresetJob(resolve(Selection(**selection({"train.tile_size": size}))), 7) for size in (None, 64))
    assert whole.worst_samples(1)[0].ignored is None
    assert tiled.worst_samples(1)[0].ignored.shape == (7, 4)


def test_a_stored_trace_of_whole_images_is_not_taken_for_tiles(tmp_path, monkeypatch):
    def planned_bytes(cache, tile_size):
        monkeypatch.setenv("MEMDET_CACHE", str(tmp_path / cache))
        return memdet.plan(**selection({"train.tile_size": tile_size}), objects=20_000).peak_allocated_bytes

    whole = planned_bytes("shared", None)
    assert planned_bytes("shared", 64) == planned_bytes("empty", 64) > whole


def test_a_run_of_format_1_keeps_the_epoch_that_it_had():
    config = {"dataloader": {"train": {}}}
    upgrade_config(config, 1, is_detectron2=False)
    assert config["dataloader"]["train"]["limit_empty_tiles"] is False
