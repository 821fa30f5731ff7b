import pytest
import tiny
import torch
from safetensors.torch import load_file
from torchvision.ops import box_convert

from memdet.execution import Execution
from memdet.models.inputs import PIXEL_MEAN, PIXEL_STD


def pixels_of(samples):
    images = torch.stack([sample.image for sample in samples])
    return (images - torch.tensor(PIXEL_MEAN)[:, None, None]) / torch.tensor(PIXEL_STD)[:, None, None]


@pytest.mark.parametrize("counts", [(0, 1, 5, 50), (3, 2), (0, 0)])
def test_loss_and_gradients_equal_transformers_on_an_unsplit_batch(counts):
    model = tiny.model("yolos")
    samples = [tiny.sample(count, seed=seed) for seed, count in enumerate(counts)]
    labels = [
        {
            "class_labels": s.instances.classes,
            "boxes": box_convert(s.instances.boxes, "xyxy", "cxcywh") / torch.tensor([96, 64] * 2),
        }
        for s in samples
    ]
    expected = model.network(pixels_of(samples), labels=labels).loss

    found = sum(model.losses(samples, model.normalisers(samples), Execution()).values())

    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_detections_equal_transformers_post_processing():
    from transformers import YolosImageProcessor

    model, sample = tiny.model("yolos").eval(), tiny.sample(0)
    with torch.no_grad():
        outputs = model.network(pixels_of([sample]))
    (expected,) = YolosImageProcessor().post_process_object_detection(outputs, 0.0, [(64, 96)])
    order = expected["scores"].argsort(descending=True)

    (found,) = model.detect([sample.image], Execution())

    torch.testing.assert_close(found.scores, expected["scores"][order])
    torch.testing.assert_close(found.boxes, expected["boxes"][order])
    assert found.classes.equal(expected["labels"][order])


def test_weights_are_stored_under_the_names_of_the_hubs_files(tmp_path):
    model = tiny.model("yolos")
    model.network.save_pretrained(tmp_path)
    torch.testing.assert_close(dict(model.state_dict()), load_file(tmp_path / "model.safetensors"))
    assert "vit.encoder.mid_position_embeddings" in model.state_dict()


@pytest.mark.parametrize(
    ("image", "resized"),
    [((480, 640), (800, 1072)), ((500, 500), (800, 800)), ((130, 2000), (80, 1328)), ((3000, 1), (1328, 16))],
)
def test_images_are_resized_to_whole_patches_within_both_caps(image, resized):
    assert tiny.model("yolos", image_size=1333).input_size(*image) == resized


def test_the_recall_ceiling_is_stated_for_crowded_data():
    model = tiny.model("yolos")
    assert model.warnings_for(12) == []
    (warning,) = model.warnings_for(48)
    assert "25%" in warning and "model.detection_tokens=48" in warning
