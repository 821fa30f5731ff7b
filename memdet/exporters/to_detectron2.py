"""A lazy config and its checkpoint, checked on detectron2 itself where that is installed."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from memdet.errors import InputError, MemdetError
from memdet.exporters.comparison import require_agreement
from memdet.inference.prediction import resize_for_model
from memdet.models.exporting import Exporter
from memdet.runs.own_class import is_built_in, name_of
from memdet.runs.run import describe_differences
from memdet.structures import BoxMasks, Instances


def files_of(folder: Path) -> list[Path]:
    return [folder / "model.pth", folder / "config.py"]


def write(exporter: Exporter, folder: Path, classes: Sequence[str], image: NDArray[np.uint8]) -> list[str]:
    """Write both files, check them on the image, and return notes for the user."""
    checkpoint, config = files_of(folder)
    exporter.write_library_config(folder, classes)
    tensors = exporter.library_tensors()
    with checkpoint.open("wb") as file:  # given a path, torch does not say why a write failed
        torch.save({"model": tensors}, file)

    if reason := _why_unavailable():
        kind = type(exporter.model)
        if not is_built_in(kind):
            raise InputError(
                f"detectron2 would build a plain ViTDet and not your {name_of(kind)}, and the two cannot be compared "
                f"here: {reason}. Use --format onnx."
            )
        _require_whole(tensors, checkpoint)
        return [
            f"Only keys and shapes were checked ({len(tensors)} tensors): running the export needs detectron2's main "
            f"branch, and {reason}."
        ]
    resized = resize_for_model(image, exporter.model.input_size(*image.shape[:2]))
    return [require_agreement(exporter.detect_all(resized), _detect_all(config, image), "detectron2")]


def _read(checkpoint: Path) -> dict[str, Any]:
    # Not mapped: Windows could then neither move nor replace the file.
    return torch.load(checkpoint, map_location="meta", weights_only=True)


def _require_whole(expected: dict[str, Tensor], checkpoint: Path) -> None:
    if differences := describe_differences(expected, _read(checkpoint)["model"]):
        raise MemdetError(f"The export failed its check, and was not kept: {differences}.")


def _why_unavailable() -> str | None:
    """Say why detectron2's ViTDet cannot be run here, if so."""
    try:
        import detectron2.modeling
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    except Exception as error:  # it does not import on every torch
        return f"detectron2 does not import: {error}"
    if not hasattr(detectron2.modeling, "ViT"):
        return f"the installed detectron2 is release {detectron2.__version__}, which has no ViTDet"
    return None if find_spec("timm") else "timm, which detectron2's ViT needs, is not installed"


@torch.no_grad()
def _detect_all(config_path: Path, image: NDArray[np.uint8]) -> Instances:
    """Resize a photo as the config's test loader does, and detect in the result, with no least score."""
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.config import LazyConfig, instantiate
    from detectron2.data.transforms import AugInput

    config = LazyConfig.load(str(config_path))
    heads = config.model.roi_heads
    for predictor in heads.get("box_predictors") or [heads.box_predictor]:
        predictor.test_score_thresh = 0.0
    model = instantiate(config.model).eval()
    _require_whole(model.state_dict(), Path(config.train.init_checkpoint))  # the checkpointer only logs what it skips
    DetectionCheckpointer(model).load(config.train.init_checkpoint)

    given = AugInput(image)
    instantiate(config.dataloader.test.mapper).augmentations(given)  # which changes it in place
    resized = torch.from_numpy(given.image.transpose(2, 0, 1).copy())
    (found,) = model.inference([{"image": resized}], do_postprocess=False)
    masks = BoxMasks(found.pred_masks[:, 0]) if found.has("pred_masks") else None
    return Instances(found.pred_boxes.tensor, found.pred_classes, found.scores, masks)
