"""Tiny models, samples and runs for the tests."""

from dataclasses import replace

import numpy as np
import torch

from memdet.config.presets import PRESETS
from memdet.data.datasets.demo import write_scenes
from memdet.models import FAMILIES, build_model
from memdet.structures import CropMasks, Instances, MaskCrop, Sample

VITDET = dict(
    width=32, depth=3, heads=2, window_size=3, global_blocks=[1], global_up_to=0, position_grid=3, drop_path=0.3,
    channels=16, anchor_size=8, anchor_samples=32, pre_nms_topk=[60, 40], post_nms_topk=[50, 30],
    roi_samples=24, box_convs=2, box_fcs=[32], mask_convs=1, mask_channels=16,
)  # fmt: skip
YOLOS = dict(width=32, depth=2, heads=2, position_size=[64, 96], detection_tokens=12, mid_positions=True)
RFDETR = dict(
    width=32, depth=3, heads=2, taps=[1, 3], position_size=64, decoder_width=16, decoder_layers=2, decoder_heads=2,
    sampling_heads=2, mlp_width=512, queries=12, groups=2,
)  # fmt: skip
DETR = dict(
    width=32, depth=1, heads=2, decoder_layers=2, mlp_width=512, queries=12, resnet_blocks=[1, 1, 1, 2], resnet_width=4
)
SMALL = dict(
    class_token=True, taps=2, stem_channels=6, anchor_iou=0.5, rpn_box_weight=4.0, foreground_share=0.5,
    jittered_rois=8, balanced_sampling=True, soft_labels=True, giou_weight=4.0, class_pool=2,
)  # fmt: skip
ARGUMENTS = {"vitdet": VITDET, "small": VITDET | SMALL, "cascade": {**VITDET, "cascade": True}, "yolos": YOLOS}
ARGUMENTS |= {"rfdetr": RFDETR, "detr": DETR, "seg": RFDETR | {"masks": True, "patch_size": 8}}
ANY_FAMILY = dict(width=32, depth=2, heads=2)
KINDS = [*FAMILIES, "small", "cascade", "seg"]


def family_of(kind):
    return {"small": "vitdet", "cascade": "vitdet", "seg": "rfdetr"}.get(kind, kind)


def model(kind="vitdet", seed=0, **changes):
    """A family's model, or small (vitdet_s), cascade or seg (RF-DETR-Seg). No weight is near zero, so all count."""
    torch.manual_seed(seed)
    built = build_model(
        family_of(kind), {"num_classes": 3, "image_size": 96, **ARGUMENTS.get(kind, ANY_FAMILY), **changes}
    )
    with torch.no_grad():
        for parameter in built.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return built.train()


def sample(objects, height=64, width=96, seed=0):
    """Noise, with random boxes that each hold an ellipse as their mask."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(8, min(height, width) // 2, (objects, 2))
    corners = rng.integers(0, np.array([width, height]) - sizes + 1)
    masks = []
    for (left, top), (w, h) in zip(corners.tolist(), sizes.tolist(), strict=True):
        y, x = np.ogrid[-1 : 1 : h * 1j, -1 : 1 : w * 1j]
        masks.append(MaskCrop(left, top, x**2 + y**2 <= 1.1))
    boxes = np.hstack([corners, corners + sizes]) + rng.uniform(0, 0.4, (objects, 4)) * [1, 1, -1, -1]
    image = torch.from_numpy(rng.integers(0, 256, (3, height, width), np.uint8))
    classes = torch.from_numpy(rng.integers(0, 3, objects))
    instances = Instances(torch.from_numpy(boxes).float(), classes, masks=CropMasks(masks))
    return Sample(image, instances, seed, f"{seed}.png")


def relabelled(sample, **fields):
    """The sample, with other values in some fields of its instances."""
    return replace(sample, instances=replace(sample.instances, **fields))


def scenes(folder, train=6, val=2):
    """A small COCO dataset with masks: the demo's scenes."""
    write_scenes(folder, {"train": train, "val": val} if val else {"train": train})
    return folder


def selection(kind, data, folder, overrides=None, **flags):
    """Keyword arguments of `memdet.train` for four steps of a tiny model."""
    return (
        dict(
            preset=next(name for name, family in PRESETS.items() if family == family_of(kind)),
            data=data,
            weights="none",
            overrides={
                **{f"model.{name}": value for name, value in ARGUMENTS.get(kind, ANY_FAMILY).items()},
                "train.image_size": 96,
                "train.max_iter": 4,
                "train.device": "cpu",
                "train.output_dir": str(folder),
                **(overrides or {}),
            },
        )
        | flags
    )


def command_line(selection):
    """The same as arguments of `memdet train`."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in selection.items() if name != "overrides"]
    return ["train", *flags, *(f"{key}={value}" for key, value in selection["overrides"].items())]
