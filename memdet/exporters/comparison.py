"""Whether an exported model finds what its source finds."""

import torch
from torch import Tensor

from memdet.errors import MemdetError
from memdet.structures import BoxMasks, ImageMasks, Instances

# Far above fp32 rounding through a deep ViT, and far below what any wrong weight or operator gives.
SCORE_TOLERANCE = 2e-3
BOX_TOLERANCE_PIXELS = 0.25
MASK_TOLERANCE = 2e-2  # in probability
FP16_LOOSENESS = 8  # times these: an fp16 number has three digits, and every layer rounds
# Between near ties, rounding decides which box NMS or top-k keeps, so a few detections may differ in a right export.
LEAST_AGREEMENT = 0.9
COMPARED = 5  # the detections whose likeness is stated


def require_agreement(
    source: Instances, exported: Instances, runtime: str, box_rounding: float = 0.0, looseness: float = 1
) -> str:
    """Return a sentence on how closely the two agree, or raise if they do not.

    `box_rounding` is the pixels that the runtime loses by rounding its boxes. `looseness` widens every tolerance.
    """
    if not len(source):
        raise MemdetError("The export cannot be checked: the model finds nothing at all in the image. Try --image.")
    if (source.masks is None) != (exported.masks is None):
        raise MemdetError(f"The export failed its check: only one of it and the source gives masks in {runtime}.")

    # Each table is (S, E), for the source's S detections and the export's E.
    box_gaps = _box_gaps(source, exported)
    score_gaps = (source.scores[:, None] - exported.scores).abs()
    same = source.classes[:, None] == exported.classes
    same &= box_gaps <= looseness * BOX_TOLERANCE_PIXELS + box_rounding
    same &= score_gaps <= looseness * SCORE_TOLERANCE
    if source.masks is not None:
        mask_gaps = torch.cdist(_mask_probabilities(source), _mask_probabilities(exported), p=torch.inf)
        same &= mask_gaps <= looseness * MASK_TOLERANCE

    is_reproduced = same.any(dim=1)  # (S,)
    is_in_source = same.any(dim=0)  # (E,)
    agreement = min(_share(source.scores, is_reproduced), _share(exported.scores, is_in_source))
    counts = f"{int(is_reproduced.sum())} of the source model's {len(source)} detections"
    if not agreement >= LEAST_AGREEMENT:  # written so, NaN fails too
        raise MemdetError(
            f"The export failed its check, and was not kept: of {len(exported)} detections in {runtime}, "
            f"only {counts} are the same."
        )

    def largest_among_matches(gaps: Tensor) -> float:
        to_best_match = gaps.masked_fill(~same, torch.inf).amin(dim=1)  # (S,)
        return float(to_best_match[is_reproduced].max())

    what = "boxes" if source.masks is None else "masks alike, boxes"
    return (
        f"{runtime} gives {counts}: {what} within {largest_among_matches(box_gaps):.2g} pixels, "
        f"scores within {largest_among_matches(score_gaps):.1g}."
    )


def describe_likeness(source: Instances, exported: Instances) -> str:
    """Say how far the source's best detections are from the export's nearest, where each has resized the photo."""
    best = source[:COMPARED]
    is_other_class = best.classes[:, None] != exported.classes  # (S, E)
    box_gaps, nearest = _box_gaps(best, exported).masked_fill(is_other_class, torch.inf).min(dim=1)  # (S,) each
    is_found = box_gaps.isfinite()
    if not is_found.any():
        return f"From the photo, it gives none of the {len(best)} best detections of `predict`."
    score_gaps = (best.scores - exported.scores[nearest]).abs()
    return (
        f"From the photo, it gives {int(is_found.sum())} of the {len(best)} best detections of `predict`: boxes within "
        f"{box_gaps[is_found].max():.1f} pixels, scores within {score_gaps[is_found].max():.1g}."
    )


def _box_gaps(source: Instances, exported: Instances) -> Tensor:
    """Return the largest difference in any coordinate between each two boxes, (S, E). Any corners count too."""
    gaps = (source.boxes[:, None] - exported.boxes).abs().amax(dim=2)
    if source.corners is None:
        return gaps
    corner_gaps = (source.corners[:, None] - exported.corners).abs().amax(dim=(2, 3))
    return torch.maximum(gaps, corner_gaps)


def _mask_probabilities(found: Instances) -> Tensor:
    """Return each detection's mask as one row, (N, pixels)."""
    if isinstance(found.masks, ImageMasks):
        return (found.masks.values - found.masks.threshold).sigmoid().flatten(1)
    assert isinstance(found.masks, BoxMasks)
    return found.masks.probabilities.flatten(1)


def _share(scores: Tensor, is_matched: Tensor) -> float:
    """Return the share of detections that match. Each weighs its score, so that faint ones cannot hide a sure one."""
    if not len(scores):
        return 0.0
    return float(scores[is_matched].sum() / scores.sum())
