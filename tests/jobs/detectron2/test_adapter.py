import copy
import math
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from memdet.config import load_config
from memdet.execution import Execution

pytestmark = pytest.mark.detectron2


@pytest.fixture(params=["rcnn", "retinanet"])
def plain(request):
    from detectron2 import model_zoo
    from detectron2.config import instantiate
    from detectron2.layers import ShapeSpec

    model = load_config(Path(__file__).with_name("tiny_config.py")).model
    model.proposal_generator.anchor_boundary_thresh = 8
    if request.param == "retinanet":
        backbone, model = model.backbone, model_zoo.get_config("common/models/retinanet.py").model
        model.update(num_classes=3, pixel_std=[58.0] * 3, head_in_features=["p2", "p3", "p4", "p5", "p6"])
        model.backbone, model.anchor_generator.strides = backbone, [4, 8, 16, 32, 64]
        model.head.update(input_shape=[ShapeSpec(8)] * 5, conv_dims=[8])
    torch.manual_seed(0)
    return instantiate(model)


def adapt(model):
    from memdet.jobs.detectron2.model import Adapter

    return Adapter(copy.deepcopy(model))


def step_of(*object_counts, step=0):
    from detectron2.structures import Boxes, Instances, PolygonMasks

    from memdet.jobs.detectron2.model import Mapped

    samples = []
    for position, objects in enumerate(object_counts):
        made = tiny.sample(objects, seed=position)
        masks = PolygonMasks([[[x0, y0, x1, y0, x0, y1]] for x0, y0, x1, y1 in made.instances.boxes.tolist()])
        truth = Instances(
            (64, 96), gt_boxes=Boxes(made.instances.boxes), gt_classes=made.instances.classes, gt_masks=masks
        )
        samples.append(Mapped({"image": made.image, "instances": truth}, 7 + position, step, position))
    return samples


def their_losses(model, samples):
    from detectron2.utils.events import EventStorage

    torch.manual_seed(samples[0].seed)
    with EventStorage():
        return model([sample.inputs for sample in samples])


def test_chunked_matching_and_recomputation_keep_losses_gradients_and_statistics(plain, monkeypatch):
    monkeypatch.setattr("memdet.models.overlap.TABLE_ELEMENTS", 20_000)
    model, samples = adapt(plain), step_of(40, 0, 3)
    found = model.losses(samples, [3], Execution(recompute=frozenset(model.recomputable())))
    expected = their_losses(plain, samples)
    for losses in (found, expected):
        sum(losses.values()).backward()

    assert model.savings.names == ["chunked anchor matching"] and len(model.recomputable()) >= 6
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    gradients = [{name: parameter.grad for name, parameter in each.named_parameters()} for each in (model, plain)]
    torch.testing.assert_close(*gradients)


def test_passes_add_up_to_the_mean_that_as_many_gpus_would_take(plain):
    model, samples = adapt(plain), step_of(4, 2, 3)
    found = sum(sum(model.losses(part, [3], Execution()).values()) for part in (samples[:2], samples[2:]))
    first, second = (sum(their_losses(plain, part).values()) for part in (samples[:2], samples[2:]))
    torch.testing.assert_close(found, (2 * first + second) / 3)


def test_a_probe_and_a_failed_attempt_leave_no_trace_in_the_step_that_follows(plain):
    model, samples = adapt(plain), step_of(4, 2)
    model.losses(step_of(30), [1], Execution(worst_case=True))
    model.losses(samples[:1], [2], Execution())
    torch.testing.assert_close(model.losses(samples, [2], Execution()), their_losses(plain, samples))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    later = step_of(1, 5, step=1)
    torch.testing.assert_close(model.losses(later, [2], Execution()), their_losses(plain, later))


def test_moving_the_adapter_moves_their_model_with_its_own_buffers(plain):
    model = adapt(plain).to("meta").eval()
    assert model.theirs.device.type == "meta" and not model.theirs.training
    assert [name for name, _ in model.named_modules()] == [name for name, _ in plain.named_modules()]


def test_a_diverged_pass_gives_a_gradient_that_the_loop_will_skip(plain):
    model = adapt(plain)
    torch.nn.init.constant_(model.backbone.fpn_output2.weight, math.inf)
    sum(model.losses(step_of(3), [1], Execution()).values()).backward()
    assert not all(each.grad.isfinite().all() for each in model.parameters() if each.grad is not None)


@pytest.mark.parametrize("plain", ["rcnn"], indirect=True)
def test_the_worst_case_fills_the_foreground_from_one_object(plain):
    model, masked = adapt(plain), []
    model.roi_heads.mask_head.register_forward_pre_hook(lambda _, given: masked.append(len(given[0])))
    for worst_case in (False, True):
        model.losses(step_of(1), [1], Execution(worst_case=worst_case))
    assert masked[0] < masked[1] == 16 // 4


@pytest.mark.parametrize(
    "steps",
    [
        lambda T: [T.ResizeShortestEdge([24, 40], 100, "choice"), T.RandomFlip()],
        lambda T: [T.RandomCrop("relative_range", (0.2, 0.2)), T.ResizeShortestEdge(40, 100)],
        lambda T: [T.ResizeScale(0.1, 2.0, 48, 48), T.FixedSizeCrop((48, 48))],
        lambda T: [T.RandomApply(T.Resize((70, 70)))],
        lambda T: [T.ResizeShortestEdge(40)],
    ],
)
def test_the_largest_size_bounds_what_the_augmentations_make_and_is_nearly_reached(steps):
    from detectron2.data import DatasetMapper
    from detectron2.data import transforms as T

    from memdet.jobs.detectron2.worst_case import largest_size

    mapper, sizes = DatasetMapper(True, augmentations=steps(T), image_format="RGB"), [(30, 45), (60, 50)]
    bound = largest_size(mapper, [{"height": height, "width": width} for height, width in sizes])
    np.random.seed(0)
    made = [T.AugInput(np.zeros((*size, 3), np.uint8)) for size in sizes * 100]
    for each in made:
        mapper.augmentations(each)
    reached = np.sort([each.image.shape[:2] for each in made]).max(0)
    assert (reached <= bound).all() and (reached >= 0.9 * np.array(bound)).all()
