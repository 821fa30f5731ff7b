"""What a checkpoint of the `rfdetr` package says about its model, put into the form of transformers' config.json."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from memdet.errors import WeightsError
from memdet.models.pretrained.coco import COCO_CLASSES, COCO_CLASSES_BY_ID, NO_CLASS
from memdet.models.pretrained.preprocessor import Preprocessing
from memdet.models.spec import require_settings

BACKGROUND = "__background__"  # the package's name for the row that it adds after a dataset's classes
SETTINGS_FILE = "training_config.json"  # in the package's output folder
EMBEDDINGS = "backbone.0.encoder.encoder.embeddings."
HEAD_WIDTH = 64  # in every DINOv2
# What no tensor's shape shows, as the package's published models have it, by their patch size.
PUBLISHED: dict[int, dict[str, Any]] = {
    16: {"num_windows": 2, "out_feature_indexes": [3, 6, 9, 12]},
    12: {"num_windows": 2, "out_feature_indexes": [3, 6, 9, 12]},
    14: {"num_windows": 4, "out_feature_indexes": [2, 5, 8, 11], "resolution": 560},
}
SEG_NANO = (12, 312)  # the patch size and the position table's side of the only published model with one window
# transformers' names for the package's settings.
DECODER_NAMES = {
    "decoder_self_attention_heads": "sa_nheads",
    "decoder_cross_attention_heads": "ca_nheads",
    "decoder_n_points": "dec_n_points",
    "num_select": "num_select",
    "mask_downsample_ratio": "mask_downsample_ratio",
}


def package_config(content: Any, tensors: Mapping[str, Tensor], path: Path) -> dict[str, Any]:
    """Return nothing unless the file is RF-DETR with no config.json. `content` is all that it holds."""
    needed = (f"{EMBEDDINGS}position_embeddings", "query_feat.weight", "class_embed.bias")
    if not all(name in tensors for name in needed) or path.with_name("config.json").is_file():
        return {}
    try:
        settings = _settings(content, path)
        require_settings(settings, str(path), two_stage=True, bbox_reparam=True, lite_refpoint_refine=True)
        return _architecture(tensors, settings) | _classes(len(tensors["class_embed.bias"]), settings)
    except WeightsError:
        raise
    except (AttributeError, IndexError, KeyError, OSError, TypeError, ValueError, ZeroDivisionError) as error:
        raise WeightsError(f"{path}, or the {SETTINGS_FILE} beside it, is damaged: {error!r}.") from error


def _settings(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Gather the settings from wherever the package's releases have kept them. Later places win."""
    places = []
    beside = path.with_name(SETTINGS_FILE)
    if beside.is_file():
        stored = json.loads(beside.read_bytes())
        places += [stored.get("model_config"), {"class_names": stored.get("class_names")}]
    places += [content.get(name) for name in ("hyper_parameters", "args", "model_config")]
    settings = {"is_trained_by_package": any(places) or "pytorch-lightning_version" in content}
    for place in filter(None, places):
        if not isinstance(place, Mapping):  # an argparse namespace
            place = vars(place)
        settings |= {name: value for name, value in place.items() if value is not None}
    return settings


def _architecture(tensors: Mapping[str, Tensor], stated: Mapping[str, Any]) -> dict[str, Any]:
    """Read the model's shape from its tensors, and from the `stated` settings what those do not show."""

    def count(pattern: str) -> int:
        """Count the layers whose index the pattern captures."""
        matches = [re.search(pattern, name) for name in tensors]
        return len({match[1] for match in matches if match})

    _, positions, width = tensors[f"{EMBEDDINGS}position_embeddings"].shape
    patch_size = tensors[f"{EMBEDDINGS}patch_embeddings.projection.weight"].shape[-1]
    position_size = math.isqrt(positions) * patch_size
    settings = {"resolution": position_size, **PUBLISHED.get(patch_size, {})}
    if (patch_size, position_size) == SEG_NANO:
        settings["num_windows"] = 1
    settings.update(stated)
    resolution = settings["resolution"]
    if type(resolution) is not int:
        raise TypeError("resolution is not a whole number")

    backbone = {
        "hidden_size": width,
        "num_hidden_layers": count(r"\.encoder\.layer\.(\d+)\."),
        "patch_size": patch_size,
        "image_size": position_size,
        "num_windows": settings.get("num_windows", PUBLISHED[16]["num_windows"]),
        "out_indices": list(settings.get("out_feature_indexes", ())),
    }
    if width % HEAD_WIDTH == 0:
        backbone["num_attention_heads"] = width // HEAD_WIDTH

    groups = count(r"^transformer\.enc_out_class_embed\.(\d+)\.")
    all_queries, decoder_width = tensors["query_feat.weight"].shape
    has_masks = any(name.startswith("segmentation_head.") for name in tensors)
    # The package shrinks an image without blurring it first.
    antialias = not stated["is_trained_by_package"]
    return {
        "model_type": "rf_detr",
        "architectures": ["RfDetrForInstanceSegmentation" if has_masks else "RfDetrForObjectDetection"],
        "backbone_config": backbone,
        "num_feature_levels": count(r"\.projector\.stages\.(\d+)\."),
        "d_model": decoder_width,
        "decoder_layers": count(r"^transformer\.decoder\.layers\.(\d+)\."),
        "decoder_ffn_dim": len(tensors["transformer.decoder.layers.0.linear1.bias"]),
        "group_detr": groups,
        "num_queries": all_queries // groups,
        **{theirs: settings[name] for theirs, name in DECODER_NAMES.items() if name in settings},
        "preprocessing": Preprocessing(short_side=resolution, long_side=resolution, antialias=antialias),
    }


def _classes(rows: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Name the rows of the class layers as the package's `predict` does."""
    names = settings.get("class_names") or []
    if isinstance(names, str):
        names = [names]
    names = list(names)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("a class's name is not text")
    if rows == len(COCO_CLASSES_BY_ID) and names in ([], list(COCO_CLASSES)):
        return {"id2label": dict(enumerate(COCO_CLASSES_BY_ID)), "background_row": False}
    has_background = settings["is_trained_by_package"] and rows > len(names)
    if names:
        unnamed_rows = rows - has_background - len(names)
        names = names[:rows] + [NO_CLASS] * unnamed_rows
    return {"id2label": dict(enumerate(names)), "background_row": has_background}
