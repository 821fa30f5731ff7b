import string

import pytest

from memdet.data.augmentation.class_names import horizontal_pairs, unsafe_class, vertical_pairs
from memdet.models.pretrained.coco import COCO_CLASSES

PAIRS = [
    ("left_hand", "right_hand"), ("Left Hand", "Right Hand"), ("LeftHand", "RightHand"), ("lefthand", "righthand"),
    ("turn-left", "turn-right"), ("turnleft", "turnright"), ("L", "R"), ("hand_L", "hand_R"), ("l_eye", "r_eye"),
    ("links", "rechts"), ("Linksabbieger", "Rechtsabbieger"), ("linke Hand", "rechte Hand"),
    ("main gauche", "main droite"), ("mano izquierda", "mano derecha"), ("左手", "右手"), ("왼손", "오른손"),
    ("левая рука", "правая рука"), ("b", "d"), ("p", "q"), ("cw", "ccw"), ("clockwise", "counter-clockwise"),
    ("←", "→"), ("left_to_right", "right_to_left"), ("top_left", "top_right"), ("ｌｅｆｔ", "right"),
]  # fmt: skip


@pytest.mark.parametrize(("one", "other"), PAIRS)
def test_a_pair_is_found_and_neither_of_it_is_safe_to_flip(one, other):
    assert horizontal_pairs(["cat", one, other]) == {one: other}
    assert [unsafe_class(names) for names in ([one], [other], ["cat", one], [one, other])] == [one, other, one, one]


@pytest.mark.parametrize(
    "classes",
    [["0", "1"], ["class_0", "class_1"], list("0123456789"), ["6"], ["kushoto", "kulia"], ["cat", "thingamajig"]],
)
def test_names_that_tell_nothing_are_not_safe(classes):
    assert unsafe_class(classes) in classes and horizontal_pairs(classes) == {}


@pytest.mark.parametrize(
    "classes", [COCO_CLASSES, ["Cats", "dogs"], ["helmet", "no-helmet"], ["nucleus"], ["bright spot"], ["0"]]
)
def test_known_things_and_a_single_class_without_a_side_are_safe(classes):
    assert unsafe_class(classes) is None and horizontal_pairs(classes) == {}


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["left_hand", "right_foot"], {"left_hand": None, "right_foot": None}),
        (["hand_L", "cup"], {"hand_L": None}),
        (["size_S", "size_M", "size_L"], {}),
        (list("abcd"), dict.fromkeys("bd")),
        (["B", "D"], dict.fromkeys("BD")),
        (list(string.ascii_lowercase), dict.fromkeys("bdlpqr")),
        (["left", "Left", "right"], dict.fromkeys(["left", "Left", "right"])),
        (["thumbs_up", "thumbs_down"], {}),
    ],
)
def test_classes_are_swapped_only_where_that_is_certain(classes, expected):
    assert horizontal_pairs(classes) == expected


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["thumbs_up", "thumbs_down", "cat"], {"thumbs_up": "thumbs_down"}),
        (["cw", "ccw"], {"cw": "ccw"}),
        (["left_hand", "right_hand"], {"left_hand": None, "right_hand": None}),
        (["top", "bottom", "hat"], {"top": None, "bottom": None}),
        (["face_up", "face_down"], {"face_up": None, "face_down": None}),
    ],
)
def test_a_vertical_flip_swaps_up_and_down_and_leaves_alone_what_is_unsure(classes, expected):
    assert vertical_pairs(classes) == expected
