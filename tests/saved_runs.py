"""Run folders, records and predictions made without training."""

import numpy as np
import tiny
from PIL import Image

from memdet.data.annotations.masks import crop_to_rle, segmentation_to_crop
from memdet.runs.run import WEIGHTS_FILES, describe_run, save_weights
from memdet.structures import EncodedMasks, Instances

CLASSES = ["disc", "triangle", "star"]


def saved_run(folder, kind="vitdet", classes=CLASSES, **changes):
    """A folder with a tiny random model's final weights."""
    model = tiny.model(kind, **changes)
    describe_run(folder, model, classes, {})
    save_weights(folder / WEIGHTS_FILES["final"], model.state_dict())
    return folder


def photo(path=None, height=150, width=200, seed=0):
    """Smooth random colours, saved if a path is given."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    if path is None:
        return image
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def record(*objects, file_name="image.png", height=150, width=200):
    """Each object is (class, box) or (class, box, further fields)."""
    annotations = [{"category_id": index, "bbox": list(box), **dict(*more)} for index, box, *more in objects]
    return {"file_name": str(file_name), "image_id": 1, "height": height, "width": width, "annotations": annotations}


def prediction(*detections, masks=None):
    """Each detection is (class, box, score), best first."""
    classes, boxes, scores = zip(*detections, strict=True) if detections else ((), (), ())
    corners = np.array(boxes, float).reshape(-1, 4)
    masks = None if masks is None else EncodedMasks(masks)
    return Instances(corners, np.array(classes, np.int64), np.array(scores, np.float32), masks)


def perfect_prediction(record):
    """The labels themselves. An object with no mask is predicted as its whole box."""
    size = record["height"], record["width"]
    masks = []
    for item in record["annotations"]:
        x0, y0, x1, y1 = item["bbox"]
        segmentation = item.get("segmentation") or [[x0, y0, x1, y0, x1, y1, x0, y1]]
        masks.append(crop_to_rle(segmentation_to_crop(segmentation, *size), *size))
    return prediction(*((item["category_id"], item["bbox"], 1.0) for item in record["annotations"]), masks=tuple(masks))
