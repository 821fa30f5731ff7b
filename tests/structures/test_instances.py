from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from turned_boxes import rectangle

from memdet import BoxMasks, ImageMasks, Instances
from memdet.structures import Affine, CropMasks, MaskCrop


def numbered(count=5):
    """Objects whose every field holds their number."""
    numbers = np.arange(count)
    values = numbers.astype(np.float32)
    return Instances(
        boxes=np.tile(values[:, None], (1, 4)),
        classes=numbers,
        scores=values,
        masks=CropMasks(MaskCrop(number, 0, np.ones((1, 1), bool)) for number in range(count)),
        corners=np.tile(values[:, None, None], (1, 4, 2)),
        finite=np.array(True),
    )


def numbers_in(found):
    columns = [found.boxes[:, 0], found.classes, found.scores, found.corners[:, 0, 0]]
    (numbers,) = {tuple(mask.left for mask in found.masks), *(tuple(column.tolist()) for column in columns)}
    return list(numbers)


@pytest.mark.parametrize("convert", [np.array, torch.tensor], ids=["numpy", "torch"])
def test_indexing_and_joining_keep_every_field_in_step(convert):
    found = numbered().map_arrays(convert)
    assert numbers_in(found[1:3]) == [1, 2]
    assert numbers_in(found[convert([4, 0])]) == [4, 0]
    assert numbers_in(found[found.classes % 2 == 1]) == [1, 3]
    assert numbers_in(found[-1]) == numbers_in(found[found.scores.argmax()]) == [4]
    assert numbers_in(found.above(3)) == [3, 4]
    joined = Instances.cat([found[3:], found[:0], found[:1]])
    assert numbers_in(joined) == [3, 4, 0] and joined.is_finite()
    assert [numbers_in(one) for one in joined] == [[3], [4], [0]]


def test_a_new_field_needs_only_its_line():
    @dataclass(frozen=True)
    class WithDepths(Instances):
        depths: np.ndarray | None = None

    found = WithDepths(np.zeros((3, 4)), np.arange(3), depths=np.array([5.0, 6, 7]))
    assert WithDepths.cat([found[2], found[:1]]).to("cpu").depths.tolist() == [7, 5]


def test_what_cannot_be_meant_is_refused():
    with pytest.raises(TypeError, match=r"BoxMasks.*ImageMasks"):
        Instances(torch.zeros(1, 4), torch.zeros(1), masks=torch.zeros(1, 28, 28))
    with pytest.raises(ValueError, match="the same fields"):
        Instances.cat([numbered(), Instances(np.zeros((1, 4)), np.zeros(1))])
    with pytest.raises(ValueError, match="cannot follow"):
        BoxMasks(np.ones((1, 2, 2))).transform(Affine.quarter_turn((4, 4)))


def test_nan_counts_wherever_it_is_and_also_if_the_model_dropped_it():
    empty = {"boxes": torch.zeros(0, 4), "classes": torch.zeros(0)}
    assert not Instances(**empty, finite=torch.tensor(False))[:0].is_finite()
    assert not Instances(
        torch.zeros(1, 4), torch.zeros(1), masks=BoxMasks(torch.full([1, 2, 2], torch.nan))
    ).is_finite()


def test_a_rotation_turns_an_oriented_box_and_grows_an_upright_one():
    upright = Instances(torch.tensor([[40.0, 45, 60, 55]]), torch.zeros(1))
    turned = Instances(upright.boxes, upright.classes, corners=torch.tensor(rectangle(50, 50, 20, 10, 0)[None]))
    there, back = Affine.rotation((100, 100), 30), Affine.rotation((100, 100), -30)

    assert turned.transform(there).corners[0].numpy() == pytest.approx(rectangle(50, 50, 20, 10, -30))
    torch.testing.assert_close(turned.transform(there).boxes, upright.transform(there).boxes)
    torch.testing.assert_close(turned.transform(there).transform(back).boxes, upright.boxes)
    assert upright.transform(there).transform(back, (60, 100)).boxes[0, 3] == 60


@pytest.mark.parametrize(
    ("affine", "move"),
    [
        (Affine.quarter_turn((9, 12)), np.rot90),
        (Affine.flipping((9, 12), horizontal=True, vertical=False), np.fliplr),
        (Affine.flipping((9, 12), horizontal=False, vertical=True), np.flipud),
        (Affine(origin=(4, 3)), lambda whole: whole[3:, 4:]),
    ],
)
def test_a_crop_moves_as_the_whole_mask_would(affine, move):
    whole = np.zeros((9, 12), bool)
    whole[1:6, 2:9] = np.random.default_rng(0).random((5, 7)) < 0.6
    expected = MaskCrop(0, 0, move(whole)).trimmed()
    moved = MaskCrop(0, 0, whole).trimmed().transform(affine, move(whole).shape)
    assert moved.box == expected.box and np.array_equal(moved.pixels, expected.pixels)


@pytest.mark.parametrize("size", [(1300, 1700), (45, 31), (7, 9)])
def test_a_map_of_the_image_is_pasted_as_torch_would_enlarge_it(size):
    logits = torch.randn(4, 12, 16, generator=torch.Generator().manual_seed(0))
    logits[1, :, :9] = logits[2, 3:] = logits[3] = -1
    expected = F.interpolate(logits[None].double(), size, mode="bilinear")[0].numpy()
    masks = ImageMasks(logits).spanning((96, 128)).transform(Affine.resizing((96, 128), size))

    for index in range(3):
        crop, pasted = masks.paste(index, None), np.zeros(size, bool)
        x0, y0, x1, y1 = crop.box
        pasted[y0:y1, x0:x1] = crop.pixels
        is_decided = abs(expected[index]) > 1e-5
        assert np.array_equal(pasted[is_decided], expected[index][is_decided] > 0)
    assert masks.paste(3, None) is None
