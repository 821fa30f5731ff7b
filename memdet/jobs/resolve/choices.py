"""What each preset offers, and what it would cost on one card and one dataset: the rows of `memdet presets`.

Nothing is traced here. Memory and time come from configs/tiers, so that all presets can be compared in seconds.
"""

import math
from dataclasses import dataclass

from memdet.config.completing import draft_of
from memdet.config.defaults import spec_of
from memdet.config.draft import Draft
from memdet.config.lazy import target_of, to_plain
from memdet.config.presets import PRESETS, load_preset
from memdet.config.tiers import MODELS, PUBLISHED_AP, PUBLISHED_MASK_AP, TIERS_GB, Tuned, load_tier, tier_within
from memdet.data.loading.tiles import Tiling, longest_object
from memdet.data.prepare import PreparedData
from memdet.jobs.duration import Pace, Scoring, total_seconds
from memdet.jobs.resolve import from_data
from memdet.memory.cards import Card
from memdet.timing.installed import rates_of_card
from memdet.timing.scaling import scaled_step, scaled_validation
from memdet.units import GIB

# Without data, the times are for so many images.
ASSUMED_TRAINING_IMAGES = 1000
ASSUMED_VALIDATION_IMAGES = 250

APACHE = "Apache-2.0"
# The licence of published weights, by the beginning of their address. docs/models.md has the details.
LICENCES = {
    "detectron2://": "CC BY-SA 3.0",
    "Roboflow/rf-detr": APACHE,
    "hustvl/yolos": APACHE,
    "facebook/detr": APACHE,
    "facebook/dinov2": APACHE,
}
# With fp32 state, a parameter takes 16 bytes. Where those fill under half of a card, the rest can be made to fit.
SMALL_CARD_BYTES_PER_PARAMETER = 2 * 16


@dataclass(frozen=True)
class Choice:
    """One preset at its defaults. None stands for what is not published, or is not in configs/tiers."""

    name: str
    family: str
    box_ap: float | None  # on COCO, by the authors
    mask_ap: float | None
    predicts_masks: bool
    predicts_oriented_boxes: bool
    weights: str  # the address of those that it starts from
    licence: str | None  # of those weights
    epochs: float
    steps: int
    step_seconds: float | None
    total_seconds: float | None  # with validation
    fits: bool
    tuned: Tuned | None  # its memory settings in the card's tier


def preset_drafts() -> list[Draft]:
    """Return every preset but the demo, as it comes."""
    return [draft_of(name, load_preset(name), name) for name in MODELS]


def choices_for(drafts: list[Draft], card: Card, data: PreparedData | None) -> list[Choice]:
    """The card counts by its size and not by what is free just now, so that a command always means the same model."""
    tier = load_tier(tier_within(card.idle_budget_bytes) or min(TIERS_GB))
    return [_choice(draft, tier.presets.get(draft.name), card, data) for draft in drafts]


def _choice(draft: Draft, tuned: Tuned | None, card: Card, data: PreparedData | None) -> Choice:
    model = to_plain(draft.config.model)
    weights = model.get(f"{draft.get('train.init_checkpoint')}_weights", "")
    samples, scoring = _workload(draft, data)
    epochs = draft.get("train.epochs")
    steps = math.ceil(epochs * samples / draft.get("dataloader.train.total_batch_size"))
    pace = _pace(tuned, card, masks=bool(data and data.has_masks))
    return Choice(
        name=draft.name,
        family=PRESETS[draft.name],
        box_ap=PUBLISHED_AP.get(draft.name),
        mask_ap=PUBLISHED_MASK_AP.get(draft.name),
        predicts_masks=bool(model.get("masks")),
        predicts_oriented_boxes=getattr(spec_of(target_of(draft.config.model)), "can_be_oriented", False),
        weights=weights,
        licence=next((licence for start, licence in LICENCES.items() if weights.startswith(start)), None),
        epochs=epochs,
        steps=steps,
        step_seconds=pace.step_seconds if pace else None,
        total_seconds=total_seconds(steps, pace, scoring) if pace else None,
        fits=_fits(tuned, card.idle_budget_bytes),
        tuned=tuned,
    )


def _workload(draft: Draft, data: PreparedData | None) -> tuple[int, Scoring]:
    """Return the samples in an epoch, and what is scored. Each preset's input size decides on its own tiles."""
    if data is None:
        return ASSUMED_TRAINING_IMAGES, Scoring(ASSUMED_VALIDATION_IMAGES)
    tiling = None
    for change in from_data.tile_size(draft, data):
        if change.value:
            limits_empty_tiles = draft.get("dataloader.train.limit_empty_tiles")
            tiling = Tiling(change.value, longest_object(data.splits["train"]), limits_empty_tiles)
    return from_data.epoch_length(data, tiling), Scoring.of(data, tiling, eval_period=None)


def _pace(tuned: Tuned | None, card: Card, masks: bool) -> Pace | None:
    if tuned is None:
        return None
    rates = rates_of_card(card)
    step, validation = scaled_step(tuned.timing, rates, masks), scaled_validation(tuned.timing, rates, masks)
    if step is None or validation is None:
        return None
    return Pace(step.seconds, validation.seconds)


def _fits(tuned: Tuned | None, budget_bytes: int) -> bool:
    if tuned is None:
        return False
    if tuned.reserved_gib * GIB <= budget_bytes:
        return True
    # The card is below the smallest tier, so a run would take leaner settings than the tier's.
    return tuned.million_parameters * 1e6 * SMALL_CARD_BYTES_PER_PARAMETER <= budget_bytes
