"""Whether an exported model finds what its source finds."""

import torch
from torch import Tensor

from memdet.errors import MemdetError
from memdet.structures import BoxMasks, Instances

# Far above fp32 rounding through a deep ViT, and far below what any wrong weight or operator gives.
SCORE_TOLERANCE = 2e-3
BOX_TOLERANCE_PIXELS = 0.25
MASK_TOLERANCE = 2e-2
FP16_LOOSENESS = 8  # times these: an fp16 number has three digits, and every layer rounds
# Between near ties, rounding decides which box NMS or top-k keeps, so a few detections may differ in a right export.
LEAST_AGREEMENT = 0.9
COMPARED = 5  # the detections whose likeness is stated


def require_agreement(
    source: Instances, exported: Instances, runtime: str, box_rounding: float = 0.0, looseness: float = 1
) -> str:
    """Return a sentence on how closely the two agree, or raise if they do not."""
    if not len(source.scores):
        raise MemdetError("The export cannot be checked: the model finds nothing at all in the image. Try --image.")
    if (source.masks is None) != (exported.masks is None):
        raise MemdetError(f"The export failed its check: only one of it and the source gives masks in {runtime}.")
    box_gaps = (source.boxes[:, None] - exported.boxes).abs().amax(-1)
    score_gaps = (source.scores[:, None] - exported.scores).abs()
    same = source.classes[:, None] == exported.classes
    same &= (box_gaps <= looseness * BOX_TOLERANCE_PIXELS + box_rounding) & (score_gaps <= looseness * SCORE_TOLERANCE)
    if isinstance(source.masks, BoxMasks) and isinstance(exported.masks, BoxMasks):
        mask_gaps = torch.cdist(
            source.masks.probabilities.flatten(1), exported.masks.probabilities.flatten(1), p=torch.inf
        )
        same &= mask_gaps <= looseness * MASK_TOLERANCE

    found = same.any(1)
    counts = f"{int(found.sum())} of the source model's {len(found)} detections"
    if not min(_share(source.scores, found), _share(exported.scores, same.any(0))) >= LEAST_AGREEMENT:
        raise MemdetError(
            f"The export failed its check, and was not kept: of {len(exported.scores)} detections in {runtime}, "
            f"only {counts} are the same."
        )
    box_gap, score_gap = (gaps.masked_fill(~same, torch.inf).amin(1)[found].max() for gaps in (box_gaps, score_gaps))
    what = "boxes" if source.masks is None else "masks alike, boxes"
    return f"{runtime} gives {counts}: {what} within {box_gap:.2g} pixels, scores within {score_gap:.1g}."


def describe_likeness(source: Instances, exported: Instances) -> str:
    """Say how far the source's best detections are from the export's nearest, where each has resized the photo."""
    boxes, scores, classes = (part[:COMPARED] for part in (source.boxes, source.scores, source.classes))
    box_gaps = (boxes[:, None] - exported.boxes).abs().amax(-1)
    box_gaps, nearest = box_gaps.masked_fill(classes[:, None] != exported.classes, torch.inf).min(1)
    found = box_gaps.isfinite()
    if not found.any():
        return f"From the photo, it gives none of the {len(boxes)} best detections of `predict`."
    score_gap = (scores - exported.scores[nearest])[found].abs().max()
    return (
        f"From the photo, it gives {int(found.sum())} of the {len(boxes)} best detections of `predict`: boxes within "
        f"{box_gaps[found].max():.1f} pixels, scores within {score_gap:.1g}."
    )


def _share(scores: Tensor, found: Tensor) -> float:
    """Weigh by score, so that many faint detections cannot hide a confident one that is wrong."""
    return float(scores[found].sum() / scores.sum()) if len(scores) else 0.0
