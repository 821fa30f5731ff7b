"""The note that tells a user what splitting a step changes in a detectron2 model."""

from memdet.jobs.detectron2.model import Adapter
from memdet.models.recomputing import batch_norms

HEADING = "Each pass of a split step acts as one GPU does in detectron2, so the result depends on the micro-batch:"


def describe_caveats(model: Adapter) -> str:
    lines = [
        "Its losses are averaged within a pass, and a pass is padded to its own largest image.",
        "Its samplers of anchors and RoIs, and drop path, draw other random numbers when the split changes.",
    ]
    if hasattr(model.theirs, "focal_loss_gamma"):
        lines.append("Its loss normaliser, a moving average of the positive anchors, is updated in every pass.")
    norms = batch_norms(model)
    if norms:
        lines.append(
            f"Its {len(norms)} BatchNorm layers see only the images of one pass, which can cost accuracy. "
            'Fix --micro-batch, or use the norm "FrozenBN" or "GN".'
        )
    lines.append("Its data sampler has no state to save: --resume and the number of workers change the images' order.")
    return "\n  ".join([HEADING, *lines])
