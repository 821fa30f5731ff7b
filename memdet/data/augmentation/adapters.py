"""A user's transform, of torchvision, of Albumentations or their own, as one kind of function."""

import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from memdet.data.augmentation.keypoints import aligned_with_boxes, are_uncut, corners_for_boxes

Target = dict[str, Any]  # boxes, labels, ids, mask and perhaps corners, as docs/augmentation.md describes them
Adapted = Callable[[Any, Target, Generator], tuple[Any, Target]]

SIGNATURE = "def transform(image, target): ...; return image, target"
LIBRARIES = ("torch", "torchvision", "albumentations", "numpy", "cv2", "PIL", "builtins")
SEARCH_DEPTH = 6  # how many references away a pipeline is looked for
PIXEL_CENTRE = 0.5  # Albumentations measures keypoints from the centre of the first pixel


class UnsuitableError(Exception):
    """A transform cannot be used. The text is the rest of a sentence that begins with the transform's name."""


def adapt(transform: Any) -> Adapted:
    """Return the transform as a function of an image, its target and a generator."""
    if any(map(_is_torchvision_v1, _members(transform))):
        raise UnsuitableError(
            "is, or holds, one of torchvision's v1 transforms, which would leave the boxes behind. "
            "Import it from torchvision.transforms.v2"
        )
    if is_albumentations(transform):
        return partial(
            _albumentations, _composed(transform, with_keypoints=False), _composed(transform, with_keypoints=True)
        )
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
        takes_rng = "rng" in signature.parameters
        keywords = {"rng": None} if takes_rng else {}
        signature.bind(None, None, **keywords)
    except (TypeError, ValueError):
        raise UnsuitableError(f"does not take an image and a target. Write it as `{SIGNATURE}`") from None
    return partial(_function, transform, takes_rng)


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
    """Return what an object or a function refers to, where a user's code might keep a pipeline."""
    if isinstance(thing, dict):
        return list(thing.values())
    if isinstance(thing, list | tuple):
        return list(thing)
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
    """Whether the object's class, or a base of it, is from this package. Nothing is imported to find out."""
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
    keywords = {"rng": rng} if takes_rng else {}
    returned = transform(image, target, **keywords)
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if not is_pair or not isinstance(returned[1], Mapping):
        raise UnsuitableError(f"returned a {type(returned).__name__}, and not `image, target`")
    return returned[0], dict(returned[1])


def _torchvision(transform: Any, image: Any, target: Target, rng: Generator) -> tuple[Any, Target]:
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms.v2.functional import convert_bounding_box_format

    size = image.shape[:2]
    given = {
        "boxes": tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=size),
        # SanitizeBoundingBoxes filters nothing but `labels` with the boxes, so these are the objects' numbers.
        "labels": torch.tensor(target["ids"]),
    }
    has_masks = target["mask"].any()
    if has_masks:
        given["masks"] = tv_tensors.Mask(target["mask"][None])
    if "corners" in target:  # not as its rotated boxes, which some transforms refuse and others drop at an edge
        given["corners"] = tv_tensors.KeyPoints(target["corners"].copy(), canvas_size=size)
    image, moved = transform(tv_tensors.Image(np.ascontiguousarray(image.transpose(2, 0, 1))), given)

    boxes = moved["boxes"]
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = convert_bounding_box_format(boxes, new_format=tv_tensors.BoundingBoxFormat.XYXY)
    ids = np.asarray(moved["labels"])
    result = {"boxes": boxes, "labels": target["labels"][ids], "ids": ids, "mask": None}
    if has_masks and len(ids):
        result["mask"] = np.asarray(moved["masks"])[0]
    if "corners" in target:
        was_whole = are_uncut(target["boxes"], target["corners"])[ids]
        corners = np.asarray(moved["corners"])[ids]
        result["corners"] = aligned_with_boxes(corners, np.asarray(boxes), was_whole, moved["corners"].canvas_size)
    return image, result


def _composed(transform: Any, with_keypoints: bool) -> Any:
    """Wrap a pipeline so that it takes x0, y0, x1, y1 in pixels, whatever it was made for. Its limits on boxes stay."""
    import albumentations

    transform = copy.deepcopy(transform)
    own_processor = getattr(transform, "processors", {}).get("bboxes")
    if own_processor:
        limits = copy.copy(own_processor.params)
    else:
        limits = albumentations.BboxParams("pascal_voc")
    limits.label_fields = None
    options: dict[str, Any] = {"mask_interpolation": 0}  # cv2.INTER_NEAREST
    if hasattr(limits, "coord_format"):  # AlbumentationsX, which is imported under the same name
        limits.coord_format = "pascal_voc"
        limits.bbox_type = "hbb"
        limits.clip_bboxes_on_input = True
        options["telemetry"] = False  # it would report this pipeline to its makers
    else:
        limits.format = "pascal_voc"
        limits.clip = True
    if with_keypoints:
        options["keypoint_params"] = albumentations.KeypointParams("xy", remove_invisible=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Got processor for")  # a pipeline that changes only colours needs none
        return albumentations.Compose([transform], bbox_params=limits, **options)


def _albumentations(for_boxes: Any, for_corners: Any, image: Any, target: Target, rng: Generator) -> tuple[Any, Target]:
    # Albumentations carries further columns along, so each row holds its object's id.
    given = {"bboxes": np.column_stack([target["boxes"], target["ids"]]).astype(np.float32)}
    if target["mask"].any():
        given["mask"] = target["mask"].astype(np.float32)  # some of OpenCV's functions take no int32
    if "corners" in target:
        points = target["corners"].reshape(-1, 2) - PIXEL_CENTRE
        given["keypoints"] = np.column_stack([points, target["ids"].repeat(4)]).astype(np.float32)
        moved = for_corners(image=image, **given)
    else:
        moved = for_boxes(image=image, **given)

    rows = np.reshape(moved["bboxes"], (-1, 5))
    boxes, ids = rows[:, :4], rows[:, 4].astype(np.int64)
    result = {"boxes": boxes, "labels": target["labels"][ids], "ids": ids, "mask": moved.get("mask")}
    if "corners" in target:
        size = moved["image"].shape[:2]
        keypoints = np.reshape(moved["keypoints"], (-1, 3)) + np.array([PIXEL_CENTRE, PIXEL_CENTRE, 0])
        corners = corners_for_boxes(keypoints, boxes, ids, size)
        was_whole = are_uncut(target["boxes"], target["corners"])[ids]
        result["corners"] = aligned_with_boxes(corners, boxes, was_whole, size)
    return moved["image"], result
