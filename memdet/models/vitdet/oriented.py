"""How ViTDet predicts oriented boxes.

The anchors, the proposals and RoIAlign stay upright, and the box head predicts each object's upright hull, as it does
in any run. One more layer predicts the "orientation": three numbers that say how the rectangle lies in its hull.

Take a rectangle with sides w and h, turned by the angle θ, whose hull has the width W and the height H. Then

    (w² - h²) cos 2θ = W² - H²
    (w² - h²) sin 2θ = 2 W H tanh(slant / 2)

The hull gives the first line, and the orientation's first number, the slant, gives the second. The slant is 0 for an
upright box, and ±log(w / h) for a diagonal one. Stretching an RoI to a square, as RoIAlign does, hardly changes it.
For a square both lines are 0 at every angle, so the other two numbers are cos 4θ and sin 4θ.

All three are the same whichever side is called w, and after any half turn. They depend continuously on the rectangle,
so the loss has no seam. Three zeros give the hull itself, so a model can start from the weights of an upright one.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from memdet.models.oriented_overlap import hull, oriented_nms
from memdet.models.overlap import LEAST_AREA
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.structures import Instances, affine

ORIENTATION_SIZE = 3
MAX_ELONGATION = 0.995  # the most that (w - h) / (w + h) may be, which means sides of about 400 to 1
# In decoding, the weight of cos 4θ and sin 4θ against the angle that the hull and the slant give. That one's weight
# grows with the elongation, and the two are equal for sides of 1.2 to 1 when upright, and 1.5 to 1 when diagonal.
SQUARE_WEIGHT = 0.01
SLANT_LOSS_WEIGHT = 2.0
ANGLE_LOSS_WEIGHT = 0.5
MIN_NMS_CANDIDATES = 1000


@dataclass(frozen=True)
class OrientedLabels:
    """What the box head needs to know of labelled oriented boxes. It is uploaded and indexed as one (..., 11) table."""

    hulls: Tensor  # (..., 4); unlike `Targets.boxes`, these are not clipped to the image
    orientations: Tensor  # (..., 3)
    axes: Tensor  # (..., 2, 2); these turn a shift in pixels into one in units of the box's own two sides

    @classmethod
    def from_table(cls, table: Tensor) -> "OrientedLabels":
        hulls, orientations, axes = table.split([4, ORIENTATION_SIZE, 4], dim=-1)
        return cls(hulls, orientations, axes.unflatten(-1, (2, 2)))


def label_table(instances: Instances) -> NDArray[np.float64]:
    """Return the (N, 11) table of `OrientedLabels` for one image. Boxes that come without corners count as upright."""
    instances = instances.numpy()
    corners = instances.corners
    if corners is None:
        corners = affine.box_corners(instances.boxes)
    corners = corners.astype(np.float64)
    sides = corners[:, 1::2] - corners[:, :1]  # (N, 2, 2), the two that meet at the first corner
    axes = sides / np.maximum((sides**2).sum(axis=2, keepdims=True), LEAST_AREA)
    return np.hstack([affine.hull(corners), encode(corners), axes.reshape(-1, 4)])


def encode(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the orientations, (N, 3), of (N, 4, 2) rectangles."""
    sides = corners[:, 1::2] - corners[:, :1]  # (N, 2, 2)
    sides = sides[..., 0] + 1j * sides[..., 1]  # (N, 2) complex numbers, whose powers multiply their angles
    hull_area = np.ptp(corners, axis=1).prod(axis=1)
    tanh_half_slant = (sides**2).sum(axis=1).imag / np.maximum(2 * hull_area, LEAST_AREA)
    slant = 2 * np.arctanh(tanh_half_slant.clip(-MAX_ELONGATION, MAX_ELONGATION))
    four_angles = np.angle((sides**4).sum(axis=1))
    return np.stack([slant, np.cos(four_angles), np.sin(four_angles)], axis=1)


def decode(hulls: Tensor, orientations: Tensor) -> Tensor:
    """Return the corners, (..., 4, 2), of the rectangles with these hulls, (..., 4), and orientations, (..., 3)."""
    centre, size = box_ops.centre_and_size(hulls)
    hull_width, hull_height = size.unbind(-1)
    slant, cos_4_angle, sin_4_angle = orientations.unbind(-1)

    # The two lines at the top of this file, divided by (W + H)².
    hull_sum = hull_width + hull_height
    cos_part = (hull_width - hull_height) / hull_sum.clamp(min=LEAST_AREA)
    sin_part = (1 - cos_part * cos_part) * (slant / 2).tanh() / 2

    # Squared as a complex number, that pair points at 4θ too, so the two estimates can be added as vectors.
    x = cos_part * cos_part - sin_part * sin_part + SQUARE_WEIGHT * cos_4_angle
    y = 2 * cos_part * sin_part + SQUARE_WEIGHT * sin_4_angle
    angle = torch.atan2(y, x) / 4  # from -45° to 45°; the width may turn out to be the shorter side
    cos, sin = angle.cos(), angle.sin()

    # The sides follow from w² - h², and from W + H = (w + h) (|cos θ| + |sin θ|).
    spread = cos + sin.abs()
    elongation = (cos_part * (2 * angle).cos() + sin_part * (2 * angle).sin()) * spread * spread  # (w - h) / (w + h)
    elongation = elongation.clamp(-MAX_ELONGATION, MAX_ELONGATION)
    mean_side = hull_sum / spread / 2
    half_width = mean_side * (1 + elongation) / 2
    half_height = mean_side * (1 - elongation) / 2

    right = torch.stack([cos, sin], dim=-1) * half_width[..., None]
    down = torch.stack([-sin, cos], dim=-1) * half_height[..., None]
    offsets = torch.stack([-right - down, right - down, right + down, down - right], dim=-2)
    return centre[..., None, :] + offsets


def orientation_loss(orientations: Tensor, labels: OrientedLabels) -> Tensor:
    """Return the L1 loss, (...), of the predicted orientations, (..., 3)."""
    slant_error, angle_errors = (orientations - labels.orientations).abs().split([1, 2], dim=-1)
    return SLANT_LOSS_WEIGHT * slant_error.squeeze(-1) + ANGLE_LOSS_WEIGHT * angle_errors.sum(dim=-1)


@torch.no_grad()
def estimate_iou(hulls: Tensor, orientations: Tensor, hull_iou: Tensor, labels: OrientedLabels) -> Tensor:
    """Estimate the IoU of each predicted rectangle with its label, for the RoI's score to learn.

    The hulls' IoU would not do. Between two long diagonal objects that lie side by side, a box can overlap both hulls
    by 0.8 and neither object by more than a third. The exact IoU would add a tenth to the kernels of a small model's
    step, so this takes the two errors that the hulls hide: a shift across the object, and a wrong slant.
    """
    hull_error = hulls - labels.hulls
    centre_error = (hull_error[..., :2] + hull_error[..., 2:]) / 2
    shift = (labels.axes * centre_error[..., None, :]).sum(dim=-1)  # (..., 2)
    shared_sides = (1 - shift.abs()).clamp(min=0)
    overlap = shared_sides[..., 0] * shared_sides[..., 1]  # on a GPU, `prod` would first compile a kernel
    shifted_iou = overlap / (2 - overlap)  # of the label with a copy of itself that has the predicted centre

    slant_error = (orientations[..., 0] - labels.orientations[..., 0]).abs()
    thickness_ratio = (-slant_error).exp()  # of two thin diagonal boxes in one hull
    return torch.minimum(hull_iou, shifted_iou * thickness_ratio)


def nms_candidates(spec: ViTDetSpec) -> int:
    """Return how many of an image's best pairs of an RoI and a class enter NMS."""
    return max(spec.post_nms_topk[1], MIN_NMS_CANDIDATES)


def select_detections(
    spec: ViTDetSpec,
    coder: box_ops.BoxCoder,
    rois: Tensor,
    scores: Tensor,
    deltas: Tensor,
    limits: Tensor,
    num_candidates: int,
    score_threshold: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Apply the score threshold, NMS within each class, and `max_detections`, all in fixed shapes.

    It takes the last stage's RoIs, (B, P, 4), scores, (B, P, K), and deltas, (B, P, K or 1, 7). It returns boxes,
    (B, D, 4), scores, classes and corners, (B, D, 4, 2), best first. Rows that hold no detection are all zeros.
    """
    scores, indices = scores.flatten(1).topk(num_candidates)  # (B, M)
    roi_indices = indices // spec.num_classes
    classes = indices - roi_indices * spec.num_classes
    deltas = box_ops.gather(deltas.flatten(1, 2), roi_indices if spec.cascade else indices)  # (B, M, 7)
    deltas, orientations = deltas.split([4, ORIENTATION_SIZE], dim=2)
    corners = decode(coder.decode(deltas, box_ops.gather(rois, roi_indices)), orientations)
    boxes = box_ops.clip(hull(corners), limits)  # the corners themselves may lie outside the image

    present = (scores > score_threshold) & box_ops.nonempty(boxes)
    keep = oriented_nms(corners, classes, present, spec.nms_threshold)
    scores, best = torch.where(keep, scores, 0).topk(min(spec.max_detections, num_candidates))  # (B, D)

    found = scores > 0
    boxes = torch.where(found[..., None], box_ops.gather(boxes, best), 0)
    corners = torch.where(found[..., None], box_ops.gather(corners.flatten(2), best), 0)
    return boxes, scores, classes.gather(1, best) * found, corners.unflatten(2, (4, 2))
