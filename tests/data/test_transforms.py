import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from scipy.ndimage import binary_dilation
from torch.nn.functional import interpolate

from memdet.data.augmentation.views import View, render
from memdet.data.transforms import ScaleJitter, ShortSideJitter
from memdet.errors import ConfigError
from memdet.inference.prediction import to_original_pixels
from memdet.structures import BoxMasks, Instances

AUGMENTATIONS = [
    ScaleJitter(128, 0.4, horizontal_flip=True, vertical_flip=True),
    ScaleJitter(128, 0.4, horizontal_flip=True, keep_aspect=True, boxes_from_masks=True, color_jitter=0.2),
    ShortSideJitter(256, horizontal_flip=True, vertical_flip=True),
]
# A red triangle as a polygon, a green one as RLE, and a blue rectangle as a box alone.
RED, GREEN, BLUE = [40, 30, 260, 50, 90, 200], [330, 40, 560, 210, 300, 180], [150, 260, 450, 370]


def rngs(seed, step_seed=0):
    return {"rng": np.random.default_rng(seed), "step_rng": np.random.default_rng(step_seed)}


@pytest.fixture(scope="module", params=["plain.png", "reduced.jpg", "turned.jpg", "halved.png"])
def record(request, tmp_path_factory):
    image = Image.new("RGB", (600, 400))
    draw = ImageDraw.Draw(image)
    draw.polygon(RED, (255, 0, 0))
    draw.polygon(GREEN, (0, 255, 0))
    draw.rectangle(np.subtract(BLUE, (0, 0, 1, 1)).tolist(), (0, 0, 255))
    green = coco_mask.encode(np.asfortranarray(np.array(image)[..., 1] > 0, np.uint8))
    tags = Image.Exif()
    if request.param == "turned.jpg":
        image, tags[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    path = tmp_path_factory.mktemp("scene") / request.param
    (image.reduce(2) if request.param == "halved.png" else image).save(path, exif=tags, quality=98, subsampling=0)
    annotations = [
        {"bbox": [40, 30, 260, 200], "category_id": 0, "segmentation": [RED]},
        {"bbox": [300, 40, 560, 210], "category_id": 1, "segmentation": green},
        {"bbox": BLUE, "category_id": 2},
        {"bbox": [0, 0, 600, 400], "category_id": 3, "iscrowd": 1},
    ]
    return {"file_name": str(path), "width": 600, "height": 400, "annotations": annotations}


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_boxes_and_masks_stay_on_their_objects(record, augmentation):
    for seed in range(12):
        shown = augmentation(record, masks=True, **rngs(seed, seed))
        assert 3 not in shown.instances.classes
        for class_id, painted in enumerate(shown.image > 110):
            if painted.sum() < 20:
                continue
            [index] = np.flatnonzero(shown.instances.classes == class_id)
            rows, columns = np.nonzero(painted)
            margins = (
                [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] - shown.instances.boxes[index]
            ) * [
                1,
                1,
                -1,
                -1,
            ]
            assert margins.min() >= -2
            crop = shown.instances.masks[index]
            if class_id == 2:
                assert crop is None
                assert np.abs(margins).max() <= 1
                continue
            mask = np.zeros_like(painted)
            mask[crop.top :, crop.left :][: crop.pixels.shape[0], : crop.pixels.shape[1]] = crop.pixels
            assert (mask ^ painted).sum() < 0.5 * (
                binary_dilation(painted) ^ painted
            ).sum() + 4  # under half an outline


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    height=st.sampled_from([1, 130, 640, 2000]) | st.integers(1, 6000),
    width=st.sampled_from([1, 130, 640, 2000]) | st.integers(1, 6000),
    size=st.integers(16, 1400),
    kind=st.sampled_from([ScaleJitter, ShortSideJitter, lambda size: ScaleJitter(size, 0.3, 0.7, keep_aspect=True)]),
    seed=st.integers(0, 1000),
)
def test_no_output_exceeds_the_stated_largest(height, width, size, kind, seed):
    augmentation = kind(size)
    view = augmentation.view(height, width, **rngs(seed, seed))
    assert (np.sort([view.height, view.width]) <= np.sort(augmentation.largest_output())).all()
    assert 0 <= view.window[0] < view.window[2] <= width + 1e-9
    assert 0 <= view.window[1] < view.window[3] <= height + 1e-9
    assert min(view.height, view.width) >= 1
    assert kind is not ShortSideJitter or view.height % 16 == view.width % 16 == 0


def test_yolos_published_sizes_are_drawn_and_a_step_has_at_most_two_shapes():
    augmentation, short_sides = ShortSideJitter(1333), set()
    for step in range(150):
        shapes = {
            (view.height, view.width) for view in (augmentation.view(480, 640, **rngs(n, step)) for n in range(6))
        }
        assert len(shapes) <= 2
        short_sides |= set(map(min, shapes))
    assert short_sides == set(range(480, 801, 16))


def test_keep_aspect_crops_to_the_images_own_shape():
    view = ScaleJitter(100, 2, 2, keep_aspect=True).view(300, 600, **rngs(0))
    assert (view.height, view.width, view.window[2] - view.window[0]) == (50, 100, pytest.approx(300))


def test_what_a_crop_leaves_decides_which_objects_stay(record):
    view = View((200, 150, 400, 300), 150, 200)  # an empty corner of the red box, and a sixth of the blue
    assert render(record, view, masks=False).instances.classes.tolist() == [0, 1, 2]
    assert render(record, view, masks=False).instances.masks is None
    assert render(record, view, masks=True).instances.masks[0] is None
    assert render(record, view, masks=False, boxes_from_masks=True).instances.classes.tolist() == [1, 2]
    assert render(record, view, masks=False, min_visible=0.2).instances.classes.tolist() == [2]
    assert render(record, View((580, 380, 600, 400), 8, 8), masks=True).to_tensors().instances.boxes.shape == (0, 4)


@pytest.mark.parametrize("size", [(224, 352), (500, 700)])
def test_labels_at_the_models_size_come_back_through_prediction_onto_the_labels(record, size):
    sample = render(record, View((0, 0, 600, 400), *size), masks=True, boxes_from_masks=True).to_tensors()
    cells = [
        interpolate(torch.tensor(crop.pixels.copy())[None, None].float(), 112) for crop in sample.instances.masks[:2]
    ]
    detections = Instances(
        sample.instances.boxes[:2], sample.instances.classes[:2], torch.ones(2), BoxMasks(torch.cat(cells)[:, 0])
    )
    prediction = to_original_pixels(detections, size, (400, 600))
    red, green = record["annotations"][:2]
    truth = [*coco_mask.frPyObjects(red["segmentation"], 400, 600), green["segmentation"]]
    assert np.abs(prediction.boxes - [red["bbox"], green["bbox"]]).max() <= 4  # a sharp tip fills no pixel
    assert coco_mask.iou(list(prediction.masks), truth, [0, 0]).diagonal().min() > 0.96


def test_augmentations_pickle_and_refuse_impossible_values():
    assert pickle.loads(pickle.dumps(AUGMENTATIONS)) == AUGMENTATIONS
    with pytest.raises(ConfigError, match=r"max_scale is 0\.5"):
        ScaleJitter(64, min_scale=1, max_scale=0.5)
