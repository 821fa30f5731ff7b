"""A user's transform, of torchvision, of Albumentations or their own, as a function of an image and its target."""

import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

Target = dict[str, Any]  # boxes, labels, ids and mask, as docs/augmentation.md describes them
Adapted = Callable[[Any, Target, Generator], tuple[Any, Target]]

SIGNATURE = "def transform(image, target): ...; return image, target"
LIBRARIES = ("torch", "torchvision", "albumentations", "numpy", "cv2", "PIL", "builtins")
SEARCH_DEPTH = 6  # how many references away a pipeline is looked for


class UnsuitableError(Exception):
    """Its text goes on from the transform's name."""


def adapt(transform: Any) -> Adapted:
    if any(map(_is_torchvision_v1, _members(transform))):
        raise UnsuitableError(
            "is, or holds, one of torchvision's v1 transforms, which would leave the boxes behind. "
            "Import it from torchvision.transforms.v2"
        )
    if is_albumentations(transform):
        return partial(_albumentations, _with_boxes(transform))
    if _comes_from(transform, "torchvision.transforms.v2"):
        return partial(_torchvision, transform)
    if isinstance(transform, type):
        raise UnsuitableError(f"is a class. Give an instance: {transform.__name__}(...)")
    if not callable(transform):
        raise UnsuitableError(
            "is no transform. In a config file, or in memdet.train's overrides, set it to a transform of "
            "torchvision's v2, an Albumentations pipeline, a function, or a list of them"
        )
    try:
        signature = inspect.signature(getattr(transform, "forward", transform))
        keywords = {"rng": None} if "rng" in signature.parameters else {}
        signature.bind(None, None, **keywords)
    except (TypeError, ValueError):
        raise UnsuitableError(f"does not take an image and a target. Write it as `{SIGNATURE}`") from None
    return partial(_function, transform, bool(keywords))


def is_albumentations(thing: Any) -> bool:
    return _comes_from(thing, "albumentations.") and hasattr(thing, "set_random_state")


def pipelines_in(thing: Any, depth: int = SEARCH_DEPTH) -> Iterator[Any]:
    """Yield the Albumentations objects that `thing` is or refers to. Each has generators of its own."""
    if is_albumentations(thing):
        yield from filter(is_albumentations, _members(thing))
    elif depth and "albumentations" in sys.modules:
        for other in _referents(thing):
            yield from pipelines_in(other, depth - 1)


def _referents(thing: Any) -> list[Any]:
    if isinstance(thing, list | tuple | dict):
        return list(thing.values() if isinstance(thing, dict) else thing)
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if inspect.ismethod(thing):
        return [thing.__self__, thing.__func__]
    if inspect.isfunction(thing):
        names = inspect.getclosurevars(thing)
        return [*names.nonlocals.values(), *names.globals.values(), *(thing.__defaults__ or ())]
    if type(thing).__module__.partition(".")[0] in LIBRARIES:
        return []
    return [*getattr(thing, "__dict__", {}).values(), *vars(type(thing)).values()]


def _comes_from(thing: Any, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(thing).__mro__)


def _members(transform: Any) -> Iterator[Any]:
    """Yield a transform and, if it is one of a library's containers, all that it holds."""
    yield transform
    if _comes_from(transform, "torchvision.") or _comes_from(transform, "albumentations."):
        for member in getattr(transform, "transforms", ()):
            yield from _members(member)


def _is_torchvision_v1(transform: Any) -> bool:
    return _comes_from(transform, "torchvision.transforms") and not _comes_from(transform, "torchvision.transforms.v2")


def _function(transform: Any, takes_rng: bool, image: Any, target: Target, rng: Generator) -> tuple[Any, Target]:
    returned = transform(image, target, **({"rng": rng} if takes_rng else {}))
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[1], Mapping)):
        raise UnsuitableError(f"returned a {type(returned).__name__}, and not `image, target`")
    return returned[0], dict(returned[1])


def _torchvision(transform: Any, image: Any, target: Target, rng: Generator) -> tuple[Any, Target]:
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms.v2.functional import convert_bounding_box_format

    # SanitizeBoundingBoxes filters nothing but `labels` with the boxes, so these are the objects' numbers.
    boxes = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=image.shape[:2])
    given = {"boxes": boxes, "labels": torch.tensor(target["ids"])}
    if has_masks := target["mask"].any():
        given["masks"] = tv_tensors.Mask(target["mask"][None])
    image, moved = transform(tv_tensors.Image(np.ascontiguousarray(image.transpose(2, 0, 1))), given)
    boxes, ids = moved["boxes"], np.asarray(moved["labels"])
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = convert_bounding_box_format(boxes, new_format=tv_tensors.BoundingBoxFormat.XYXY)
    mask = np.asarray(moved["masks"])[0] if has_masks and len(ids) else None
    return image, {"boxes": boxes, "labels": target["labels"][ids], "ids": ids, "mask": mask}


def _with_boxes(transform: Any) -> Any:
    """Return a copy that takes corners in pixels, whatever format it was made for, and keeps its limits on boxes."""
    import albumentations

    transform = copy.deepcopy(transform)
    theirs = getattr(transform, "processors", {}).get("bboxes")
    limits = copy.copy(theirs.params) if theirs else albumentations.BboxParams("pascal_voc")
    limits.label_fields = None
    options: dict[str, Any] = {"mask_interpolation": 0}  # cv2.INTER_NEAREST
    if hasattr(limits, "coord_format"):  # AlbumentationsX, which is imported under the same name
        limits.coord_format, limits.bbox_type, limits.clip_bboxes_on_input = "pascal_voc", "hbb", True
        options["telemetry"] = False  # it would report this pipeline to its makers
    else:
        limits.format, limits.clip = "pascal_voc", True
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Got processor for bboxes")  # it changes only colours
        return albumentations.Compose([transform], bbox_params=limits, **options)


def _albumentations(pipeline: Any, image: Any, target: Target, rng: Generator) -> tuple[Any, Target]:
    given = {"bboxes": np.column_stack([target["boxes"], target["ids"]]).astype(np.float32)}
    if target["mask"].any():
        given["mask"] = target["mask"].astype(np.float32)  # some of OpenCV's functions take no int32
    moved = pipeline(image=image, **given)
    rows = np.reshape(moved["bboxes"], (-1, 5))
    ids = rows[:, 4].astype(np.int64)
    return moved["image"], {
        "boxes": rows[:, :4],
        "labels": target["labels"][ids],
        "ids": ids,
        "mask": moved.get("mask"),
    }
