import json

import numpy as np
import pytest
import tifffile
from label_files import WRITERS, Scene, coco_content, kinds, write, write_yolo
from PIL import Image, ImageOps

from memdet import load_dataset
from memdet.cli import main
from memdet.data.checks.labels import check_dataset
from memdet.data.images.reading import read_record_image
from memdet.data.loading.bad_images import BadImages
from memdet.data.loading.loader import train_batches
from memdet.data.prepare import prepare_data
from memdet.data.transforms import ScaleJitter
from memdet.errors import DataError

PLAIN = ScaleJitter(64, min_scale=1, max_scale=1, horizontal_flip=False)


def ramp(low, high, dtype=np.uint16):
    return np.tile(np.linspace(low, high, 64), (32, 1)).astype(dtype)


def write_frames(root, frames, **options):
    content = coco_content(
        [Scene(str(n), 64, 32, [("cat", [4, 6, 20, 18], None)]) for n in range(len(frames))], ["cat"]
    )
    for entry, frame in zip(content["images"], frames, strict=True):
        entry["file_name"] = entry["file_name"].replace("png", "tif")
        tifffile.imwrite(root / entry["file_name"], frame, **options)
    write(root / "labels.json", content)
    return root


def seen(root, **keys):
    data = prepare_data(root, val_fraction=0, **keys)
    return data, [read_record_image(record) for record in data.splits["train"]]


def test_one_range_serves_a_cameras_bright_and_dark_frames(tmp_path):
    frames = [ramp(29_000, 29_510), ramp(29_000, 29_100), ramp(29_400, 29_500)]
    frames[1][0, 0], frames[2][:8] = 65_535, 0  # a hot pixel, and a border
    data, images = seen(write_frames(tmp_path, frames))
    assert data.options.levels == [29_000, 29_510]
    assert [image[-1, [0, -1], 0].tolist() for image in images] == [[0, 255], [0, 50], [200, 250]]
    assert any("dataloader.dataset.levels=[29000.0, 29510.0]" in note for note in data.notes)


def test_a_tile_of_no_data_has_no_say_in_the_range(tmp_path):
    frames = [ramp(0, 30, np.float32), np.full((32, 64), -9999, np.float32), np.full((32, 64), np.nan, np.float32)]
    frames[0][:20] = -9999
    data, images = seen(write_frames(tmp_path, frames))
    assert data.options.levels == [0, 30]
    assert not images[1].any() and not images[2].any()


def test_8_bit_images_keep_their_values_and_draw_no_word(tmp_path):
    data, [image] = seen(write_frames(tmp_path, [ramp(100, 120, np.uint8)]))
    assert np.array_equal(image[..., 1], ramp(100, 120, np.uint8))
    assert data.options.levels == "auto"
    assert not any("levels" in note for note in data.notes)


def test_levels_that_flatten_an_image_are_warned_of(tmp_path):
    dataset = load_dataset(write_frames(tmp_path, [ramp(0, 1000), ramp(5000, 6000)]), levels=[0, 1000])
    [problem] = check_dataset(dataset)
    assert "1.tif: its values run from 5000 to 6000" in str(problem)


def test_unchosen_bands_are_no_damage_to_skip(tmp_path):
    write_frames(tmp_path, [np.dstack([ramp(0, 99)] * 5)], photometric="minisblack", planarconfig="contig")
    with pytest.raises(DataError, match=r"(?s)bands must be chosen.*has 5 bands.*dataset\.bands="):
        prepare_data(tmp_path, skip_bad_images=True)


def test_spawned_workers_follow_the_rule(tmp_path):
    frames = [np.stack([ramp(0, 0), ramp(100, 100), ramp(200, 200), ramp(510, 510), ramp(9, 9)])]
    data, _ = seen(write_frames(tmp_path, frames), levels=[0, 510], bands=[3, 1, 2])
    options = {"total_batch_size": 1, "seed": 0, "masks": False, "num_workers": 1, "multiprocessing_context": "spawn"}
    batches = train_batches(data.splits["train"], PLAIN, **options)
    assert next(batches)[0].image[:, 5, 5].tolist() == [255, 50, 100]
    batches.close()


def test_check_shows_the_rule_in_its_text_its_json_and_its_sheet(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    root, sheet = write_frames(tmp_path / "data", [np.stack([ramp(29_000, 29_400)] * 2)]), tmp_path / "sheet.png"
    assert main(["check", str(root), "--output", str(sheet)]) == 0
    text = capsys.readouterr().out
    assert "scaled from 29000 to 29400" in text and "it has 2 pages, and only the first is read" in text
    assert np.ptp(np.array(Image.open(sheet))[250, 12:484, 0]) > 240
    main(["check", str(root), "--json", "--bands", "[1]", "--output", str(sheet)])
    shown = json.loads(capsys.readouterr().out)
    assert (shown["pixels"]["levels"], shown["pixels"]["bands"], shown["problems"]) == ([29_000, 29_400], [1], [])


def test_a_heic_photo_without_labels_is_not_left_out_in_silence(tmp_path):
    write(write_yolo(tmp_path) / "images/train/phone.HEIC", b"\0\0\0\x18ftypheic" + bytes(99))
    with pytest.raises(DataError, match=r"phone\.HEIC: this is a HEIC"):
        prepare_data(tmp_path)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_that_vanishes_is_replaced_and_counted_once(tmp_path, workers, caplog):
    data, _ = seen(write_frames(tmp_path, [ramp(0, n, np.uint8) for n in range(3)]))
    (tmp_path / "1.tif").unlink()
    bad = BadImages(skip=True)
    options = {"total_batch_size": 3, "seed": 0, "masks": False, "num_workers": workers, "bad_images": bad}
    batches = train_batches(data.splits["train"], PLAIN, **options)
    names = [sample.file_name[-5:] for _ in range(3) for sample in next(batches)]
    assert len(names) == 9 and set(names) == {"0.tif", "2.tif"}
    assert list(bad.errors) == [str(tmp_path / "1.tif")] and caplog.text.count("1.tif") == 1
    (tmp_path / "0.tif").unlink(), (tmp_path / "2.tif").unlink()
    with pytest.raises(DataError, match="training images can no longer be read"):
        for _ in range(5):
            next(batches)


def write_photos(root, format, tag, boxes, frame, stated=None, size=(100, 50)):
    """Photos with this EXIF tag, each white in one box of the frame, `upright` or `stored`, that its labels are for."""
    exif = Image.Exif()
    exif[0x0112] = tag
    places = Image.fromarray(np.arange(size[0] * size[1], dtype=np.int32).reshape(size[::-1]))
    places.info["exif"] = exif.tobytes()
    frames = {"stored": np.array(places), "upright": np.array(ImageOps.exif_transpose(places))}
    height, width = frames[stated or frame].shape
    WRITERS[format](root, [Scene(f"p{n}", width, height, [("cat", box, None)]) for n, box in enumerate(boxes)], ["cat"])
    for n, (x0, y0, x1, y1) in enumerate(boxes):
        white = np.isin(frames["stored"], frames[frame][y0:y1, x0:x1])
        Image.fromarray(white.astype(np.uint8) * 255).save(next(root.rglob(f"p{n}.png")), exif=exif)
    return root


def boxes_cover_the_white(data):
    for record in data.splits["train"]:
        with Image.open(record["file_name"]) as image:
            upright = ImageOps.exif_transpose(image)
        assert np.array_equal(read_record_image(record)[..., 0], upright)
        assert record["annotations"][0]["bbox"] == pytest.approx(upright.getbbox(), abs=1e-3)
    return True


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("frame", ["upright", "stored"])
@pytest.mark.parametrize(("tag", "size"), [*((tag, (100, 50)) for tag in range(2, 9)), (6, (50, 50)), (7, (50, 50))])
def test_the_key_settles_any_orientation_and_without_it_a_doubt_is_named(tmp_path, format, frame, tag, size):
    write_photos(tmp_path, format, tag, [[5, 10, 25, 22]], frame, size=size)
    assert boxes_cover_the_white(prepare_data(tmp_path, orientation=frame))
    assert boxes_cover_the_white(prepare_data(tmp_path, orientation=frame, verify_images="lenient"))
    assert "unclear-orientation" not in kinds(check_dataset(load_dataset(tmp_path, orientation=frame)))
    problems = check_dataset(load_dataset(tmp_path))
    if tag < 5 or size == (50, 50) or format == "yolo":
        assert kinds(problems) == ["unclear-orientation"]
        assert all(word in str(problems[0]) for word in ("p0.png", "upright", "stored", "dataset.orientation"))
    else:
        assert kinds(problems) == ["stored-orientation"] * (frame == "stored")
        assert boxes_cover_the_white(prepare_data(tmp_path))


@pytest.mark.parametrize("format", ["coco", "voc", "labelme"])
@pytest.mark.parametrize(
    ("frame", "stated", "telling"), [("upright", "stored", [10, 60, 30, 90]), ("stored", "upright", [60, 10, 90, 30])]
)
def test_a_box_that_fits_one_frame_alone_outweighs_the_stated_size(tmp_path, format, frame, stated, telling):
    write_photos(tmp_path, format, 6, [telling, [5, 10, 25, 22]], frame, stated)
    assert load_dataset(tmp_path).splits["train"].boxes.tolist() == [telling, [5, 10, 25, 22]]
    assert boxes_cover_the_white(prepare_data(tmp_path, val_fraction=0))
    assert boxes_cover_the_white(prepare_data(tmp_path, val_fraction=0, orientation=frame))


def test_one_box_that_overshoots_does_not_overrule_the_others(tmp_path):
    write_photos(tmp_path, "coco", 6, [[5, 10, 25, 58], [60, 10, 90, 30], [70, 10, 90, 30]], "stored")
    assert boxes_cover_the_white(prepare_data(tmp_path, val_fraction=0))


@pytest.mark.parametrize("frame", ["upright", "stored"])
def test_a_table_of_fractions_follows_the_key(tmp_path, frame):
    write_photos(tmp_path, "labelme", 6, [[5, 10, 25, 20]], frame)
    (tmp_path / "train/p0.json").unlink()
    shares = "0.1,0.1,0.5,0.2" if frame == "upright" else "0.05,0.2,0.25,0.4"
    write(tmp_path / "train/boxes.csv", f"filename,class,xmin,ymin,xmax,ymax\np0.png,cat,{shares}\n")
    assert boxes_cover_the_white(prepare_data(tmp_path, orientation=frame))
    assert kinds(load_dataset(tmp_path).problems) == ["unclear-orientation"]


def test_label_studios_percentages_are_of_the_upright_photo_whatever_size_it_states(tmp_path):
    write_photos(tmp_path, "labelme", 6, [[5, 10, 25, 20]], "upright")
    (tmp_path / "train/p0.json").unlink()
    value = {"x": 10, "y": 10, "width": 40, "height": 10, "rectanglelabels": ["cat"]}
    result = {"type": "rectanglelabels", "original_width": 100, "original_height": 50, "value": value}
    write(tmp_path / "tasks.json", [{"data": {"image": "p0.png"}, "annotations": [{"result": [result]}]}])
    assert boxes_cover_the_white(prepare_data(tmp_path))
