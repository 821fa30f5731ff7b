"""What an unknown key may have meant. No hint is better than a wrong one."""

from collections.abc import Sequence
from difflib import SequenceMatcher

AUGMENTATION = "dataloader.train.augmentation."
# What Ultralytics, detectron2, transformers, MMDetection and Lightning call our keys, by the last part of theirs.
PEERS_NAMES = {
    "dataloader.dataset.source": "data names dataset data_root dataset_dir",
    "dataloader.dataset.classes": "single_cls class_names",
    "dataloader.dataset.val_fraction": "val_split validation_split val_size",
    "dataloader.train.total_batch_size": "batch batch_size bs ims_per_batch per_device_train_batch_size nbs",
    "dataloader.train.num_workers": "workers dataloader_num_workers",
    f"{AUGMENTATION}horizontal_flip": "fliplr hflip flip random_flip flip_prob",
    f"{AUGMENTATION}vertical_flip": "flipud vflip",
    f"{AUGMENTATION}color_jitter": "hsv_h hsv_s hsv_v brightness contrast saturation hue",
    f"{AUGMENTATION}min_scale": "scale multi_scale",
    f"{AUGMENTATION}rotation": "degrees rotate rotate_limit angle random_rotation",
    f"{AUGMENTATION}quarter_turns": "rot90 rotate90 random_rotate90",
    f"{AUGMENTATION}mosaic": "mosaic mosaic_prob",
    f"{AUGMENTATION}extra": "augmentations albumentations transform transforms pipeline shear perspective",
    "model.num_classes": "nc num_labels",
    "model.max_detections": "max_det max_per_img detections_per_image",
    "model.score_threshold": "conf score_thr score_thresh_test",
    "model.nms_threshold": "iou nms_thresh_test",
    "optimizer.lr": "lr0 learning_rate base_lr",
    "optimizer.weight_decay": "wd",
    "optimizer.betas": "momentum",
    "optimizer.params.backbone_factor": "lr_backbone lr_encoder backbone_multiplier",
    "lr_multiplier.final": "lrf",
    "lr_multiplier.warmup_share": "warmup warmup_epochs warmup_iters warmup_steps warmup_ratio",
    "train.epochs": "max_epochs num_epochs num_train_epochs",
    "train.hours": "time max_time",
    "train.max_iter": "max_steps iterations",
    "train.image_size": "imgsz img img_size input_size resolution max_size_train",
    "train.init_checkpoint": "weights pretrained pretrain_weights load_from",
    "train.freeze_blocks": "freeze freeze_at frozen_stages",
    "train.clip_grad_norm": "max_grad_norm max_norm gradient_clip_val clip_max_norm",
    "train.early_stopping": "patience early_stopping_patience",
    "train.amp.enabled": "amp half",
    "train.amp.dtype": "fp16 bf16 precision",
    "train.ema.enabled": "ema use_ema",
    "train.micro_batch_size": "gradient_accumulation_steps grad_accum_steps accumulate_grad_batches accumulate",
    "train.checkpointing": "use_act_checkpoint gradient_checkpointing with_cp",
    "train.checkpointer.period": "save_period save_steps checkpoint_period checkpoint_interval",
    "train.checkpointer.max_to_keep": "save_total_limit max_keep_ckpts",
    "train.eval_period": "eval_steps val_interval",
    "train.log_period": "logging_steps log_interval",
    "train.loggers": "report_to logger",
    "train.output_dir": "project save_dir work_dir output",
}
SYNONYMS = {name: key for key, names in PEERS_NAMES.items() for name in names.split()}
MISSPELT = 0.8  # the likeness, in difflib's measure, from which one name is taken for a slip of another


def nearest_key(key: str, keys: Sequence[str]) -> str | None:
    """Return the one of `keys` that another toolkit calls `key`, or else the one that `key` misspells."""
    key = key.lower().replace("-", "_")
    name = key.rpartition(".")[2]
    if SYNONYMS.get(name) in keys:
        return SYNONYMS[name]

    def name_likeness(other: str) -> float:
        return SequenceMatcher(None, name, other.rpartition(".")[2]).ratio()

    candidates = [other for other in keys if name_likeness(other) >= MISSPELT]
    # Two groups may have a key of one name. The whole key then decides.
    return max(
        candidates, key=lambda other: (name_likeness(other), SequenceMatcher(None, key, other).ratio()), default=None
    )
