import base64
import copy
import io
import json
import re
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image
from saved_runs import CLASSES, photo, saved_run
from torchvision.transforms.functional import normalize, pil_to_tensor, to_tensor

from memdet import Detector
from memdet.errors import DataError, InputError
from memdet.inference.result import Detection, Result

FOUND = Detection("<b>cat</b>", 2, 0.75, (1.0, 2.0, 30.0, 40.0)), Detection("dog", 0, 0.5, (5.0, 6.0, 7.0, 8.0))


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return Detector.load(saved_run(tmp_path_factory.mktemp("run"), depth=2), device="cpu")


def test_a_result_is_its_detections_and_their_arrays():
    result = Result(None, 50, 50, FOUND)
    assert (len(result), tuple(result), result.labels) == (2, FOUND, ["<b>cat</b>", "dog"])
    assert result.boxes.tolist() == [[1, 2, 30, 40], [5, 6, 7, 8]]
    assert (result.scores.tolist(), result.classes.tolist()) == ([0.75, 0.5], [2, 0])


def test_an_empty_result_is_false_and_has_arrays_of_the_right_shape():
    empty = Result("a.png", 50, 50)
    assert not empty and len(empty) == 0
    assert (empty.boxes.shape, empty.scores.shape, empty.classes.dtype) == ((0, 4), (0,), np.int64)


def test_a_result_stays_plain_data(detector):
    result = detector(image := photo(), 0)
    assert copy.deepcopy(result) == result and json.loads(json.dumps(asdict(result)))["width"] == image.width


def test_supervision_takes_the_boxes_names_and_masks(detector):
    supervision = pytest.importorskip("supervision")
    result = detector(photo(), 0)

    theirs = result.to_supervision()

    assert theirs.xyxy.tolist() == [list(item.box) for item in result]
    assert (theirs["class_name"] == np.array(CLASSES)[theirs.class_id]).all()
    assert theirs.confidence[0] == result.detections[0].score
    assert (theirs.mask[3] == result.detections[3].mask_pixels()).all()
    for each in (theirs, detector(photo(), 1).to_supervision()):
        assert supervision.LabelAnnotator().annotate(np.array(photo()), each).shape == (150, 200, 3)


def test_a_notebook_gets_the_drawing_while_the_image_is_to_be_had_and_names_as_text(detector, tmp_path):
    image, path = photo(), photo(tmp_path / "a.png")
    for result in (detector(image, 0), Result(str(path), 150, 200, FOUND)):
        jpeg = base64.b64decode(re.search(r'base64,(.*?)"', result._repr_html_())[1])
        assert Image.open(io.BytesIO(jpeg)).size == (200, 150)
    path.unlink()
    page = result._repr_html_()
    assert "&lt;b&gt;cat" in page and "<b>" not in page and "<img" not in page


@pytest.mark.parametrize(
    "convert",
    [
        pil_to_tensor,
        to_tensor,
        lambda image: to_tensor(image).double().requires_grad_()[None],
        lambda image: to_tensor(image).half(),
        lambda image: pil_to_tensor(image).to(torch.bfloat16),
        lambda image: torch.from_numpy(np.array(image)),
        pytest.param(lambda image: to_tensor(image).cuda(), marks=pytest.mark.cuda),
    ],
)
def test_a_tensor_gives_its_images_result(detector, convert):
    assert detector(convert(photo()), 0) == detector(photo(), 0)


def test_a_batch_of_tensors_gives_a_result_for_each(detector):
    images = [photo(seed=seed) for seed in range(2)]
    batch = torch.stack([to_tensor(image) for image in images])
    assert list(detector.predict_all(batch, 0)) == [detector(image, 0) for image in images]
    with pytest.raises(InputError, match=r"not a batch of 2\. predict_all"):
        detector(batch)


def test_a_normalised_tensor_is_refused(detector):
    with pytest.raises(DataError, match="Is it normalised"):
        detector(normalize(to_tensor(photo()), [0.5] * 3, [0.25] * 3))


def test_classes_are_kept_by_name_or_index(detector):
    everything = detector(photo(), 0)
    expected = tuple(item for item in everything if item.label != "triangle")
    assert 0 < len(expected) < len(everything)
    assert detector(photo(), 0, classes=["disc", 2]).detections == expected
    assert set(next(detector.predict_all([photo()], 0, classes="star")).labels) == {"star"}
    with pytest.raises(InputError, match=r"no class 'Stars'\. Did you mean 'star'"):
        detector(photo(), classes="Stars")
