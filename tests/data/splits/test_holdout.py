import shutil

import numpy as np
import pytest
from footage import add, add_with_object, scene, stems
from PIL import Image

from memdet.data.prepare import prepare_data


def sides(data, source_of):
    return [{source_of(stem) for stem in stems(data, split)} for split in ("train", "val")]


@pytest.mark.parametrize("names", ["{copy}_{photo}x", "IMG_{number:04}"])
def test_copies_stay_on_one_side_also_if_resized_turned_by_a_tag_or_saved_again(tmp_path, names):
    sideways, photo_of = Image.Exif(), {}
    sideways[0x0112] = 6
    for photo in range(10):
        picture = scene(f"photo{photo}")
        copies = [
            (picture, ".png", {}),
            (picture, ".jpg", {"quality": 40}),
            (picture.resize((80, 48)), ".jpg", {"quality": 60}),
            (picture.resize((320, 320)), ".jpg", {}),
            (picture.transpose(Image.Transpose.ROTATE_90), ".jpg", {"exif": sideways}),
        ]
        for copy, (image, suffix, saving) in enumerate(copies):
            name = names.format(copy="abcde"[copy], photo=photo, number=len(photo_of))
            add(tmp_path, name + suffix, image, **saving)
            photo_of[name] = photo
    train, val = sides(prepare_data(tmp_path, orientation="upright"), photo_of.get)
    assert (len(train), len(val)) == (8, 2)


def test_roboflows_augmented_copies_stay_on_one_side(tmp_path):
    for photo in range(10):
        for copy in range(3):
            add(tmp_path, f"p{photo}_jpg.rf.{copy}ab.jpg", scene(f"{photo} {copy}"))
    train, val = sides(prepare_data(tmp_path), lambda stem: stem[:2])
    assert (len(train), len(val)) == (8, 2)


@pytest.mark.parametrize(
    "names",
    [
        "{video}_{frame:06}",
        "{video}/{frame}",
        "{video} ({frame})",
        "{video}-{frame:03}_1080p",
        "v{number}_{frame}",
        "{number}{frame}abcdef-{video}_{frame}",
        "{video}_{frame}_{frame}.5s",
    ],
)
def test_whole_videos_are_held_out(tmp_path, names):
    video_of = {}
    for number, video in enumerate("abcdefghij"):
        for frame in range(6):
            path = add(tmp_path, names.format(video=video, frame=frame, number=number), scene(video, 5 * frame))
            video_of[str(path)] = video
    data = prepare_data(tmp_path)
    train, val = ({video_of[path] for path in data.splits[split].file_names} for split in ("train", "val"))
    assert (len(train), len(val)) == (8, 2)


@pytest.mark.parametrize(
    "names", ["{video}_mp4_{frame:06}", "{video}_MOV-{frame}_jpg.rf.0a.jpg", "{video}_frame{frame}"]
)
def test_frames_that_are_named_as_such_need_not_resemble_each_other(tmp_path, names):
    for video in "abcde":
        for frame in range(0, 400, 100):
            add(tmp_path, names.format(video=video, frame=frame), scene(f"{video}{frame}"))
    train, val = sides(prepare_data(tmp_path), lambda stem: stem[0])
    assert (len(train), len(val)) == (4, 1)


def test_of_two_videos_the_shorter_is_held_out(tmp_path):
    for video, length in (("long", 14), ("short", 11)):
        for frame in range(length):
            add(tmp_path, f"{video}_{frame}", scene(video, 5 * frame))
    assert sides(prepare_data(tmp_path), lambda stem: stem.partition("_")[0]) == [{"long"}, {"short"}]


def test_a_stray_photo_beside_long_videos_does_not_validate_alone(tmp_path):
    for video in "ab":
        for frame in range(20):
            add(tmp_path, f"{video}_{frame}", scene(video, 5 * frame))
    add(tmp_path, "photo", scene("photo"))
    train, val = sides(prepare_data(tmp_path), lambda stem: stem.partition("_")[0])
    assert len(train) == 1 and val == {"a", "b", "photo"} - train


@pytest.mark.parametrize("pixels_per_frame", [1, 6])  # at 1, each frame passes for a copy of the next
def test_a_single_video_is_held_out_in_a_block(tmp_path, pixels_per_frame):
    for frame in range(60):
        add(tmp_path, f"{frame}", scene("walk", pixels_per_frame * frame))
    held = sorted(map(int, stems(prepare_data(tmp_path), "val")))
    assert 8 <= len(held) <= 16 and held == list(range(held[0], held[-1] + 1))


def test_where_each_class_has_its_own_video_both_are_learned_and_scored(tmp_path):
    for number, video in enumerate(["cat", "dog"]):
        for frame in range(20):
            add(tmp_path, f"{video}_{frame}", scene(video, 6 * frame), f"{number} 0.4 0.4 0.4 0.4")
    data = prepare_data(tmp_path)
    assert sides(data, lambda stem: stem[:3]) == [{"cat", "dog"}, {"cat", "dog"}]


def test_numbered_photos_are_held_out_one_by_one(tmp_path):
    for number in range(40):
        add(tmp_path, f"IMG_{number:04}", scene(str(number)))
    assert stems(prepare_data(tmp_path), "val") == stems(prepare_data(tmp_path, group_copies=False), "val")


@pytest.mark.parametrize(("size", "side"), [((160, 96), 16), ((960, 540), 5)])  # the second is lost in a thumbnail
def test_a_fixed_cameras_scenes_are_neither_copies_nor_a_video(tmp_path, size, side):
    background = scene("yard").resize(size)
    for number, place in enumerate(np.random.default_rng(0).permutation(30).tolist()):
        x, y = place % 6 * size[0] // 6, place // 6 * size[1] // 5
        add_with_object(tmp_path, f"IMG_{number:04}", background, x, y, side)
    data = prepare_data(tmp_path)
    assert stems(data, "val") == stems(prepare_data(tmp_path, group_copies=False), "val")
    assert not any("look" in note for note in data.notes)


def test_the_choice_is_the_same_in_another_folder_and_for_a_lenient_reading(tmp_path):
    for video in "abcdef":
        for frame in range(4):
            add(tmp_path / "here", f"{video}_{frame}", scene(video, 5 * frame))
    moved = shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert stems(prepare_data(moved, verify_images="lenient"), "val") == stems(prepare_data(tmp_path / "here"), "val")


@pytest.mark.parametrize("name", ["microcontrollers", "nuclei"])
def test_real_photos_are_not_joined(real_data, name):
    data = prepare_data(real_data / name)
    by_name = prepare_data(real_data / name, group_copies=False, verify_images=False)
    assert stems(data, "val") == stems(by_name, "val")
    assert not any("look" in note or "ideo" in note for note in data.notes)
