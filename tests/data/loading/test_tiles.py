import json
import tracemalloc
from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import tifffile
from label_files import Scene, coco_content, write
from PIL import Image
from pycocotools import mask as coco_mask

import memdet
from memdet.data.images.levels import PixelRule
from memdet.data.images.reading import open_record_image
from memdet.data.loading import tiled_image
from memdet.data.loading.bad_images import BadImages
from memdet.data.loading.loader import train_batches
from memdet.data.loading.sampling import LANES, VISIT_TILES, tile_order
from memdet.data.loading.tile_loader import decoding_bytes
from memdet.data.loading.tiles import Tiling, choose_tile_size, densest_tile, longest_object, most_ignored, tile_counts
from memdet.data.transforms import ScaleJitter, ShortSideJitter
from memdet.errors import DataError

AS_IT_IS = ScaleJitter(64, 1, 1, horizontal_flip=False)


def scattered(count, width, height, side=12, seed=0):
    corners = np.random.default_rng(seed).integers(0, (width - side, height - side), (count, 2))
    return np.hstack([corners, corners + side]).tolist()


def dataset(folder, boxes, width=512, height=384, images=1, rle=False, painted=True):
    """Objects are full blue. Red and green give a pixel's place, in steps of two."""
    objects = [("cat", [x0, y0, x1, y1], [x0, y0, x1, y0, x1, y1, x0, y1]) for x0, y0, x1, y1 in boxes]
    content = coco_content([Scene(str(number), width, height, objects) for number in range(images)], ["cat"])
    for entry in content["annotations"] if rle else ():
        counts = coco_mask.frPyObjects(entry["segmentation"], height, width)[0]["counts"].decode()
        entry["segmentation"] = {"size": [height, width], "counts": counts}
    write(folder / "labels.json", json.dumps(content))
    pixels = np.zeros((height, width, 3) if painted else (1, 1, 3), np.uint8)
    if painted:
        pixels[..., 1], pixels[..., 0] = np.mgrid[:height, :width] // 2
        for x0, y0, x1, y1 in boxes:
            pixels[y0:y1, x0:x1, 2] = 255
    for number in range(images):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return memdet.load_dataset(folder / "labels.json").splits["train"]


def steps(records, count, augmentation=AS_IT_IS, size=64, **options):
    options = {"total_batch_size": 4, "seed": 3, "masks": True} | options
    with closing(train_batches(records, augmentation, tiling=Tiling(size, longest_object(records)), **options)) as all:
        return list(islice(all, count))


def samples(*arguments, **options):
    return [sample for step in steps(*arguments, **options) for sample in step]


def marks(batches):
    return [
        [(s.seed, s.file_name, s.image.numpy().tobytes(), str((s.instances.boxes, s.ignored))) for s in b]
        for b in batches
    ]


def covered(boxes, shape):
    pixels = np.zeros(shape, bool)
    for x0, y0, x1, y1 in boxes.numpy().clip(0):
        pixels[int(y0) : int(np.ceil(y1)), int(x0) : int(np.ceil(x1))] = True
    return pixels


def test_an_epoch_covers_the_area_about_once_and_epochs_differ(tmp_path):
    records = dataset(tmp_path, scattered(300, 512, 384))
    assert tile_counts(records, Tiling(64, 12)).tolist() == [[48]]
    seen = np.zeros((8, 192, 256), bool)
    for number, sample in enumerate(samples(records, 96)):
        seen[number // 48, sample.image[1].numpy(), sample.image[0].numpy()] = True
    assert seen.mean((1, 2)).min() > 0.85 and seen.any(0).mean() > 0.999


@pytest.mark.parametrize("augmentation", [ScaleJitter(64, 0.7, 1.5, min_visible=0.5), ShortSideJitter(96)])
def test_no_pixel_of_an_object_is_taught_as_background(tmp_path, augmentation):
    drawn = samples(dataset(tmp_path, scattered(200, 512, 384)), 12, augmentation)
    assert sum(len(sample.ignored) for sample in drawn) > 10
    for sample in drawn:
        blue = sample.image[2].numpy() > 140
        assert not (blue & ~covered(sample.instances.boxes, blue.shape) & ~covered(sample.ignored, blue.shape)).any()


@pytest.mark.parametrize("rle", [False, True])
def test_boxes_and_masks_lie_on_their_objects(tmp_path, rle):
    drawn = samples(dataset(tmp_path, scattered(200, 512, 384), rle=rle), 6, ScaleJitter(64, 1, 1, vertical_flip=True))
    assert sum(len(sample.instances.boxes) for sample in drawn) > 50
    for sample in drawn:
        for (x0, y0, x1, y1), mask in zip(sample.instances.boxes.int().tolist(), sample.instances.masks, strict=True):
            assert (sample.image[2, y0:y1, x0:x1] == 255).all()
            assert (mask.left, mask.top, mask.pixels.sum()) == (x0, y0, (x1 - x0) * (y1 - y0))


def test_about_half_the_tiles_of_a_sparse_image_hold_an_object(tmp_path):
    drawn = samples(dataset(tmp_path, [[200, 100, 212, 112]]), 60)
    assert 0.4 < np.mean([len(sample.instances.boxes) for sample in drawn]) < 0.6


def test_an_object_larger_than_a_tile_is_shown_whole_at_a_coarser_scale(tmp_path):
    records = dataset(tmp_path, [[100, 100, 220, 200], [230, 150, 236, 156]])
    assert tile_counts(records, Tiling(64, 120)).tolist() == [[48, 4]]
    sides = Counter(
        tuple((box[2:] - box[:2]).tolist()) for sample in samples(records, 13) for box in sample.instances.boxes
    )
    assert sides[30, 25] == 4 and not sides[1.5, 1.5]


def test_tiles_do_not_depend_on_workers_ranks_or_the_first_step(tmp_path):
    records = dataset(tmp_path, [*scattered(40, 512, 384), [0, 0, 90, 90]], images=2)
    options = {"augmentation": ScaleJitter(32, 0.5), "total_batch_size": 7}
    expected = marks(steps(records, 18, **options))
    assert marks(steps(records, 5, start_step=13, num_workers=2, **options)) == expected[13:]
    shares = [marks(steps(records, 18, rank=rank, world_size=3, **options)) for rank in range(3)]
    assert [sorted(sum(step, [])) for step in zip(*shares, strict=True)] == list(map(sorted, expected))  # noqa: RUF017


def test_an_image_is_decoded_once_for_many_tiles_and_steps_still_mix_images(tmp_path, monkeypatch):
    records, opened, real = (
        dataset(tmp_path, scattered(9, 384, 256), 384, 256, images=16),
        [],
        tiled_image.open_record_image,
    )
    monkeypatch.setattr(tiled_image, "open_record_image", lambda *arguments: opened.append(1) or real(*arguments))
    epoch = steps(records, 48, total_batch_size=8, masks=False)
    assert len(opened) == 16
    assert {len({sample.file_name for sample in step}) for step in epoch} == {8}


def test_the_order_holds_every_tile_once_and_few_visits_at_a_time():
    counts = np.random.default_rng(0).integers(1, 200, 50)
    order = tile_order(0, 0, counts)
    assert sorted(map(tuple, order[:, :2])) == [(at, n) for at, count in enumerate(counts) for n in range(count)]
    assert np.bincount(order[:, 2]).max() <= VISIT_TILES
    assert (order[LANES:, 2] == order[:-LANES, 2]).mean() > 0.9


def test_an_image_that_has_gone_is_replaced_or_stops_the_run(tmp_path):
    records = dataset(tmp_path, scattered(9, 128, 128), 128, 128, images=3)
    (tmp_path / "1.png").unlink()
    names = [Path(sample.file_name).name for sample in samples(records, 6, bad_images=BadImages(skip=True))]
    assert len(names) == 24 and set(names) == {"0.png", "2.png"}
    with pytest.raises(DataError, match=r"1\.png"):
        steps(records, 6)


@pytest.mark.parametrize(("kind", "bands"), [(np.uint16, 3), (np.float32, 3), (np.uint16, 13), (np.float64, 4)])
def test_the_planned_ram_covers_decoding_a_deep_image(tmp_path, kind, bands):
    values, no_data = np.zeros((2000, 2000, bands), kind), [(42113, "s", 0, "0")]
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", planarconfig="contig", extratags=no_data)
    record = {"file_name": str(tmp_path / "a.tif"), "width": 2000, "height": 2000, "annotations": []}
    tracemalloc.start()
    open_record_image(record | {"pixel_rule": PixelRule.of([0, 9], [0, 1, 2])})
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    write(tmp_path / "a.csv", "filename,class,xmin,ymin,xmax,ymax\na.tif,cat,1,1,9,9\n")
    assert peak_bytes < decoding_bytes(memdet.load_dataset(tmp_path).splits["train"]) < 2 * peak_bytes


def test_the_densest_tile_is_a_close_upper_bound(tmp_path):
    boxes = np.array(scattered(400, 512, 384))
    x, y = np.arange(449)[:, None], np.arange(321)[:, None]
    meets = [(boxes[:, 2 + axis] > at) & (boxes[:, axis] < at + 64) for axis, at in enumerate((x, y))]
    most = (meets[0].astype(float) @ meets[1].T).max()
    assert most <= densest_tile(dataset(tmp_path, boxes.tolist()), Tiling(64, 12)) <= 1.3 * most


@pytest.mark.parametrize(
    ("width", "height", "side", "expected"),
    [(6000, 4000, 20, 1024), (6000, 4000, 48, 2048), (4032, 3024, 300, None), (1280, 720, 8, None)],
)
def test_auto_takes_tiles_only_where_objects_would_vanish(tmp_path, width, height, side, expected):
    records = dataset(tmp_path, scattered(20, width, height, side), width, height, painted=False)
    assert choose_tile_size(records, (1024, 1024))[0] == expected


@pytest.mark.parametrize("name", ["bccd", "bottles", "nuclei", "microcontrollers"])
def test_auto_leaves_ordinary_datasets_whole(real_data, name):
    records = memdet.load_dataset(real_data / name).splits["train"]
    assert {choose_tile_size(records, (side, side))[0] for side in (96, 256, 640, 1024)} == {None}


def with_background(folder):
    """One image with objects and four without, of 48 tiles each."""
    records = dataset(folder, scattered(300, 512, 384), images=5)
    return records.with_objects(records.owners == 0)


def test_images_without_objects_give_at_most_half_of_an_epochs_tiles_and_are_all_seen_in_time(tmp_path):
    records = with_background(tmp_path)
    assert tile_counts(records, Tiling(64, 12)).ravel().tolist() == [48, 12, 12, 12, 12]
    drawn = samples(records, 4 * 96 // 4)
    for start in range(0, len(drawn), 96):
        by_image = Counter(Path(sample.file_name).stem for sample in drawn[start : start + 96])
        assert by_image == {"0": 48, "1": 12, "2": 12, "3": 12, "4": 12}
    seen = np.zeros((192, 256), bool)
    for sample in drawn:
        if Path(sample.file_name).stem == "1":
            seen[sample.image[1].numpy(), sample.image[0].numpy()] = True
    assert seen.mean() > 0.75


def test_without_the_limit_images_without_objects_count_in_full(tmp_path):
    assert tile_counts(with_background(tmp_path), Tiling(64, 12, limit_empty=False)).ravel().tolist() == [48] * 5


def test_the_bound_on_ignored_regions_holds_for_coarse_tiles_full_of_small_objects(tmp_path):
    records, tiling = dataset(tmp_path, [[100, 100, 220, 200], *scattered(300, 512, 384, side=6)]), Tiling(64, 120)
    most = max(len(sample.ignored) for sample in samples(records, 13))
    assert densest_tile(records, tiling) < most <= most_ignored(records, tiling)
