import numpy as np
import pytest
import tiny
import torch
from label_files import Scene, voc_text, write
from PIL import Image

from memdet.config.selection import Selection
from memdet.data.augmentation.step_shape import typical_sizes
from memdet.distributed.comm import Communicator
from memdet.engine.step import micro_batches
from memdet.jobs.build import open_job
from memdet.jobs.resolve import resolve

PHOTOS = [(120, 160), (160, 120), (100, 150), (140, 140)]
CPU = torch.device("cpu")


def photos(folder, sizes):
    """Black images, each with a white object over its middle."""
    for split in ("train", "val"):
        for number, (height, width) in enumerate(sizes):
            box = [width // 4, height // 4, 3 * width // 4, 3 * height // 4]
            image = Image.new("RGB", (width, height), (0, 0, 40 * (split == "val")))
            image.paste((255, 255, 255), box)
            scene = Scene(f"{split}{number}", width=width, height=height, objects=[("cat", box, None)])
            write(folder / split / f"{scene.name}.xml", voc_text(scene))
            image.save(folder / split / f"{scene.name}.png")
    return folder


def job_of(kind, data, overrides=None):
    overrides = {"train.image_size": 320, "dataloader.train.total_batch_size": 4} | (overrides or {})
    if kind == "rfdetr":
        overrides["model.keep_aspect"] = True
    return open_job(resolve(Selection(**tiny.selection(kind, data, "unused", overrides))))


def passes_of(job, steps=12):
    model, batches = job.build_model(), job.batches(0, CPU)
    return [list(micro_batches(model, next(batches), 4)) for _ in range(steps)]


@pytest.mark.parametrize("kind", ["vitdet", "yolos", "detr", "rfdetr"])
def test_a_step_of_mixed_photos_takes_one_pass_within_the_planned_size(kind, tmp_path):
    data, overrides = photos(tmp_path, PHOTOS[:1] + PHOTOS[2:]), {"model.square_pad": False} if kind == "vitdet" else {}
    job = job_of(kind, data, overrides)
    steps = passes_of(job)
    assert {len(passes) for passes in steps} == {1}
    for (samples,) in steps:
        assert np.prod(samples[0].canvas) <= np.prod(job.augmentation.largest_output())
    as_before = passes_of(job_of(kind, data, overrides | {"dataloader.train.one_shape": False}))
    assert max(len(passes) for passes in as_before) > 1


@pytest.mark.parametrize("kind", ["yolos", "rfdetr"])
def test_a_box_stays_on_its_object_in_an_image_that_is_shrunk_onto_the_canvas(kind, tmp_path):
    job = job_of(kind, photos(tmp_path, PHOTOS), {"dataloader.train.augmentation.crop_probability": 0})
    samples = [sample for passes in passes_of(job) for samples in passes for sample in samples]
    assert any(sample.image[:, -1, -1].tolist() == [124, 116, 104] for sample in samples)
    for sample in samples:
        rows, columns = np.nonzero(sample.image[0].numpy() > 190)
        white = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert sample.instances.boxes[0].tolist() == pytest.approx(white, abs=1.5)


def test_a_portrait_among_panoramas_keeps_its_shape(tmp_path):
    sizes = [(50, 200)] * 3 + [(200, 100)]
    job = job_of("yolos", photos(tmp_path, sizes), {"dataloader.train.augmentation.crop_probability": 0})
    for passes in passes_of(job):
        assert sorted(map(len, passes)) == [1, 3]


def test_the_canvas_holds_the_images_of_the_other_ranks_too(tmp_path, monkeypatch):
    job = job_of("vitdet", photos(tmp_path, PHOTOS[:1]), {"dataloader.train.augmentation.min_scale": 1})
    monkeypatch.setattr(Communicator, "all_gather", lambda _, own: [own, (352, 16)])
    assert {sample.canvas for sample in next(job.batches(0, CPU))} == {(352, 320)}


def test_typical_sizes_have_each_proportion_as_often_as_the_data():
    picks = typical_sizes(np.array([(30, 40), (40, 30), (30, 40), (30, 40)] * 100))
    assert picks.count((30, 40)) == 3 * picks.count((40, 30))
