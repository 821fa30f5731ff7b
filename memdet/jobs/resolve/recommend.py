"""The preset that memdet recommends, and that `train` takes when none is named.

The candidates are narrowed by one wish after another, and a wish that none of them meets is passed over. Of those
that are left, the most accurate one that trains in a night wins.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from huggingface_hub import is_offline_mode
from omegaconf import OmegaConf

from memdet.config.draft import Draft
from memdet.config.files import configs_folder
from memdet.data.prepare import PreparedData
from memdet.devices import find_device
from memdet.jobs.resolve.choices import APACHE, ASSUMED_TRAINING_IMAGES, Choice, choices_for, preset_drafts
from memdet.memory.cards import Card, find_card, installed_card
from memdet.models.pretrained.sources import is_downloaded
from memdet.units import format_duration

NIGHT_HOURS = 12
# Time is never saved with a model that is more than this far below the best candidate's AP.
MOST_AP_GIVEN_UP = 10
FAMILY_GROUPS = ("model.", "dataloader.train.augmentation.")  # whose keys differ from family to family

Wish = tuple[str, Callable[[Choice], object]]  # words that go on from "the presets that", and the test of it


@dataclass(frozen=True)
class Recommendation:
    preset: str
    reason: str  # words that go on from "because"


FOR_A_CPU = Recommendation("vitdet_s", "there is no GPU, and it is the one that learns in reasonable time on a CPU")


def card_to_train_on(gpu: str | float, device: str = "auto") -> Card | None:
    """Return the card that --gpu names, else the one that --device stands for. None is the CPU."""
    if gpu != "auto":
        return find_card(gpu)
    chosen = find_device(device)
    if chosen.type != "cuda":
        return None
    return installed_card(chosen.index)


def recommend(
    card: Card, data: PreparedData | None = None, given: Mapping[str, Any] | None = None, recipe: str | None = None
) -> Recommendation:
    """`given` is what the command's flags and overrides set. The preset has to have those keys, and the recipe."""
    given = given or {}
    drafts = preset_drafts()
    suitable = [draft for draft in drafts if _suits_the_command(draft, given, recipe)]
    return best_of(choices_for(suitable or drafts, card, data), card, data, given)


def best_of(choices: list[Choice], card: Card, data: PreparedData | None, given: Mapping[str, Any]) -> Recommendation:
    needs_masks = _is_wanted(given.get("model.masks"), bool(data and data.has_masks))

    def published_ap(choice: Choice) -> float:
        return (choice.mask_ap if needs_masks else choice.box_ap) or 0

    met = []
    for words, test in _wishes(card, data, given, needs_masks, published_ap):
        remaining = [choice for choice in choices if test(choice)]
        if remaining and len(remaining) < len(choices):
            choices = remaining
            met.append(words)
    if len(choices) == 1:
        return Recommendation(choices[0].name, f"it is the best of the presets that {_joined(met)}")

    best_ap = max(map(published_ap, choices))
    accurate = [choice for choice in choices if published_ap(choice) >= best_ap - MOST_AP_GIVEN_UP]
    in_time = [choice for choice in accurate if (choice.total_seconds or 0) <= NIGHT_HOURS * 3600]
    images = "this data" if data else f"{ASSUMED_TRAINING_IMAGES:,} images"
    if not in_time:
        fastest = min(accurate, key=lambda choice: choice.total_seconds or 0)
        reason = (
            f"no accurate preset trains on {images} within {NIGHT_HOURS} hours, and it is the fastest "
            f"({format_duration(fastest.total_seconds or 0)}) of those that {_joined(met)}"
        )
        return Recommendation(fastest.name, reason)

    best = max(in_time, key=published_ap)
    if best.total_seconds is not None:
        met.append(f"train on {images} within {NIGHT_HOURS} hours")
    score = f"{'mask' if needs_masks else 'box'} AP ({published_ap(best):.1f})"
    return Recommendation(best.name, f"it has the highest published {score} of the presets that {_joined(met)}")


def _wishes(
    card: Card,
    data: PreparedData | None,
    given: Mapping[str, Any],
    needs_masks: bool,
    published_ap: Callable[[Choice], float],
) -> Iterator[Wish]:
    """Yield what a candidate should meet, the most important first."""
    if needs_masks:
        yield "predict masks", lambda choice: choice.predicts_masks
    if _is_wanted(given.get("model.oriented"), bool(data and data.is_oriented)):
        yield "predict oriented boxes", lambda choice: choice.predicts_oriented_boxes
    yield f"fit the {card.name}", lambda choice: choice.fits

    starts_from_published_detector = given.get("train.init_checkpoint", "coco") == "coco"
    if not starts_from_published_detector:  # DETR and its relatives then need a dataset as large as COCO
        yield "learn quickly without a detector's weights", lambda choice: choice.family == "vitdet"
    elif is_offline_mode():
        yield "have their weights on this machine, which is offline", lambda choice: is_downloaded(choice.weights)
    yield "", published_ap
    if starts_from_published_detector:
        yield f"have {APACHE} weights", lambda choice: choice.licence == APACHE
    yield "keep all their state on the card", lambda choice: choice.tuned and not choice.tuned.on_host
    yield "take several images at a time", _runs_at_full_speed


def _is_wanted(setting: object, is_in_the_labels: bool) -> bool:
    """Masks and oriented boxes follow the labels, unless the user has set their switch."""
    if setting in (None, "auto"):
        return is_in_the_labels
    return bool(setting)


def _runs_at_full_speed(choice: Choice) -> bool:
    tuned = choice.tuned
    return tuned is not None and tuned.checkpointing == "none" and tuned.micro_batch_size > 1


def _suits_the_command(draft: Draft, given: Mapping[str, Any], recipe: str | None) -> bool:
    if recipe == "coco" and not (configs_folder() / "coco" / f"{draft.name}.py").is_file():
        return False
    absent = object()
    family_keys = [key for key in given if key.startswith(FAMILY_GROUPS)]
    return all(OmegaConf.select(draft.config, key, default=absent) is not absent for key in family_keys)


def _joined(wishes: list[str]) -> str:
    clauses = list(filter(None, wishes))  # a wish without words goes without saying
    if not clauses:
        return "suit the command"
    if len(clauses) == 1:
        return clauses[0]
    return f"{', '.join(clauses[:-1])} and {clauses[-1]}"
