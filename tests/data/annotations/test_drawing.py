import numpy as np

from memdet.data.annotations.drawing import class_color, draw_objects
from memdet.structures import MaskCrop

BLACK = np.zeros((120, 160, 3), np.uint8)


def test_a_box_is_outlined_and_its_mask_tinted_on_a_copy():
    mask = MaskCrop(60, 60, np.ones((20, 200), bool))
    drawn = np.array(draw_objects(BLACK, [[40, 50, 100, 100]], [""], [3], [mask]))
    assert tuple(drawn[90, 40]) == tuple(drawn[60, 70]) == class_color(3)
    assert np.allclose(drawn[70, 70], np.multiply(class_color(3), 96 / 255), atol=1)
    assert not drawn[90, 50].any() and not drawn[:50].any() and not BLACK.any()


def test_names_in_any_script_can_be_told_apart():
    names = ["cat", "café", "кот", "猫", "犬", "🐈", "a\nb"]
    assert len({draw_objects(BLACK, [[0, 0, 50, 50]], [name], [0]).tobytes() for name in names}) == len(names)
