"""The keys of a detectron2 config that follow from --data. This imports detectron2 only to count its dataset."""

import logging
from dataclasses import replace

from omegaconf import OmegaConf

from memdet.config.detectron2 import AUGMENTATIONS, NAME_KEYS, NAMES
from memdet.config.draft import REMOVED, Change, Draft, writable_copy
from memdet.config.lazy import arguments_of, groups_in
from memdet.data.prepare import PreparedData
from memdet.errors import ConfigError
from memdet.jobs.build import open_job
from memdet.jobs.detectron2.mapper import class_changing_flips, refuse_clipped_pixels
from memdet.jobs.resolve.from_data import needs_steps_from_epochs, steps_from_epochs
from memdet.jobs.resolve.reading import Purpose

MAPPER = "dataloader.train.mapper"
OWN_CHECKPOINTING = "model.backbone.net.use_act_checkpoint"
MASK_ARGUMENTS = ("mask_in_features", "mask_pooler", "mask_head")

logger = logging.getLogger(__name__)


def changes(draft: Draft, data: PreparedData | None) -> list[Change]:
    """`data` replaces the config's own datasets, and sets its count of classes and its masks."""
    found = []
    if draft.get(OWN_CHECKPOINTING):
        reason = f"train.checkpointing takes the place of {OWN_CHECKPOINTING}."
        found.append(Change(OWN_CHECKPOINTING, False, reason, announce=True))
    if data is None:
        return found

    refuse_clipped_pixels(draft.config, data.options.levels)
    _require_boxes_and_masks_alone(draft)
    found += _dataset_names(draft, data)
    found += _class_counts(draft, data)
    if draft.get("model.roi_heads.mask_head") and data.has_masks:
        found += _mask_format(draft, data)
    else:
        found += _without_masks(draft)
    if AUGMENTATIONS in draft.defaults:
        found += class_changing_flips(draft.config, data.classes)

    if data.is_oriented:
        logger.warning(
            "The labels are oriented boxes, but a detectron2 config is trained and scored on the upright box around "
            "each object. A ViTDet --preset learns the oriented ones."
        )
    if (data.options.levels, data.options.bands) != ("auto", "auto"):
        logger.info(
            "Warning: the config's own mapper reads the images, so dataloader.dataset.levels and .bands are not "
            "applied. detectron2's clips deep pixels at 255: save what memdet.read_image returns, or use a preset."
        )
    return found


def length(draft: Draft, data: PreparedData | None, purpose: Purpose) -> list[Change]:
    """Turn epochs into steps. Only the config's own dataset knows its length, since it may leave images out."""
    if not needs_steps_from_epochs(draft) or (data is None and purpose == "inspect"):
        return []
    so_far = replace(draft, config=writable_copy(draft.config)).freeze()
    job = open_job(replace(so_far, data=data))
    if not job.steps_per_epoch:
        raise ConfigError("train.epochs needs dataloader.train.dataset to have a length. Set train.max_iter.")
    return [steps_from_epochs(draft, round(job.steps_per_epoch * job.settings.total_batch_size))]


def _require_boxes_and_masks_alone(draft: Draft) -> None:
    for key in ("model.roi_heads.keypoint_head", "model.sem_seg_head"):
        if draft.get(key):
            raise ConfigError(
                f"--data gives boxes and masks, and {key} needs more. Register the dataset with detectron2 "
                f"(--register FILE), and set {' and '.join(NAME_KEYS.values())}."
            )


def _dataset_names(draft: Draft, data: PreparedData) -> list[Change]:
    if draft.get(NAME_KEYS["train"]) is None:
        raise ConfigError(f"--data sets {NAME_KEYS['train']}, which this config does not have.")
    for key in NAME_KEYS.values():
        if key in draft.explicit:
            raise ConfigError(f"--data and {key} both name the data. Give only one.")

    reason = "This is where the data was found."
    found = [
        Change("dataloader.dataset.source", data.stored_source, reason),
        Change("dataloader.dataset.val_data", data.options.val_data, reason),
    ]
    reason = "memdet registers the data with detectron2 under this name."
    for split, key in NAME_KEYS.items():
        if draft.get(key) is not None:
            found.append(Change(key, NAMES[split], reason))
    for key, evaluator in groups_in(draft.get("dataloader.evaluator"), "dataloader.evaluator"):
        if "dataset_name" in evaluator:
            found.append(Change(f"{key}.dataset_name", NAMES["val"], reason))
    return found


def _class_counts(draft: Draft, data: PreparedData) -> list[Change]:
    class_count = len(data.classes)
    holders = {key: group for key, group in groups_in(draft.config.model, "model") if "num_classes" in group}
    if not holders:
        raise ConfigError("--data sets the model's num_classes, and nothing in this config's `model` has that key.")

    found = []
    for key, group in holders.items():
        if f"{key}.num_classes" in draft.explicit and group.num_classes != class_count:
            raise ConfigError(
                f"{key}.num_classes is {group.num_classes}, but {data.source} has {class_count} classes. "
                "Leave it out: the count is taken from the data."
            )
        is_for_imagenet = ".backbone" in key
        is_one_mask_for_all = key.endswith("mask_head") and group.num_classes == 1
        if not (is_for_imagenet or is_one_mask_for_all or OmegaConf.is_interpolation(group, "num_classes")):
            found.append(Change(f"{key}.num_classes", class_count, "The data has this many classes."))
    return found


def _without_masks(draft: Draft) -> list[Change]:
    found = []
    if draft.get("model.roi_heads.mask_head"):
        reason = "The data has no masks, so the mask head is left out."
        for name in MASK_ARGUMENTS:
            if name in draft.config.model.roi_heads:
                found.append(Change(f"model.roi_heads.{name}", REMOVED, reason, announce=True))
    for name in ("use_instance_mask", "recompute_boxes"):  # the second takes boxes from masks
        if name in (draft.get(MAPPER) or {}):
            found.append(Change(f"{MAPPER}.{name}", False, "This run has no masks."))
    return found


def _mask_format(draft: Draft, data: PreparedData) -> list[Change]:
    records = data.splits["train"]
    without_mask = int((records.trainable & ~records.has_mask).sum())
    if without_mask:
        logger.info(
            f"detectron2 needs a mask for every object, so the {without_mask:,} without one get their whole box."
        )

    if "instance_mask_format" not in arguments_of(draft.get(MAPPER)):
        return []
    for record in records:
        for annotation in record["annotations"]:
            if not annotation["iscrowd"] and isinstance(annotation.get("segmentation"), dict):
                key = f"{MAPPER}.instance_mask_format"
                reason = f"Some masks are run-length encoded, so {key} is bitmask."
                return [Change(key, "bitmask", reason, announce=True)]
    return []
