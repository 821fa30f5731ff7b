"""`memdet presets`"""

import argparse
import json
import sys
import textwrap
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from memdet.cli.selection import add_data, add_registration, add_val_data

if TYPE_CHECKING:
    from memdet.api.presets import Offer
    from memdet.jobs.resolve.choices import Choice

HEADING = ("preset", "box AP", "mask AP", "masks", "epochs", "time", "GPU memory", "extra RAM", "licence")
TEXT_COLUMNS = (0, 3, 8)
UNKNOWN = "-"
LINE_WIDTH = 100
EXPLANATION = (
    "AP is the authors' score on COCO, from 0 to 100. Time is that of a whole run at the preset's defaults, with "
    "validation. Time and memory are predicted, and `memdet plan --preset NAME` predicts them more exactly. The "
    "licence is that of the weights that a preset starts from."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu", metavar="G", default="auto", help="a card's name, its size in GB, or auto for this machine's (default)"
    )
    add_data(parser)
    add_val_data(parser)
    add_registration(parser)
    parser.add_argument("--json", action="store_true", help="print only JSON: a list with an object for each preset")


def run(arguments: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # whatever a registration file or a library prints
        from memdet.api.presets import offer_presets

        offer = offer_presets(arguments.gpu, arguments.data, arguments.val_data, arguments.register)
    if arguments.json:
        print(json.dumps([_as_json(choice, offer) for choice in offer.choices], indent=2))
    else:
        print(describe(offer))
    return 0


def describe(offer: "Offer") -> str:
    from memdet.tables import format_table

    preset, reason = offer.recommendation.preset, offer.recommendation.reason
    rows = [HEADING, *(_row(choice, is_recommended=choice.name == preset) for choice in offer.choices)]
    verdict = f"* {preset} is recommended, because {reason}. It is what training takes if you give no --preset."
    paragraphs = [
        textwrap.fill(_introduction(offer), LINE_WIDTH, break_long_words=False, break_on_hyphens=False),
        format_table(rows, left=TEXT_COLUMNS),
        textwrap.fill(verdict, LINE_WIDTH, break_on_hyphens=False),
        textwrap.fill(EXPLANATION, LINE_WIDTH, break_on_hyphens=False),
    ]
    return "\n\n".join(paragraphs)


def _introduction(offer: "Offer") -> str:
    from memdet.jobs.resolve.choices import ASSUMED_TRAINING_IMAGES
    from memdet.timing.installed import rates_of_card
    from memdet.units import format_size

    card, rates = offer.card, rates_of_card(offer.card)
    sentences = [f"A run may use {format_size(card.idle_budget_bytes)} of the {card.name}."]
    if rates.stands_for:
        sentences.append(f"Times are those of the {rates.name}.")
    if offer.data:
        sentences.append(f"The data is {offer.data.describe()}.")
    else:
        sentences.append(f"The data is taken to be {ASSUMED_TRAINING_IMAGES:,} images with boxes; --data gives yours.")
    return " ".join(sentences)


def _row(choice: "Choice", is_recommended: bool) -> tuple[str, ...]:
    from memdet.units import format_duration

    time, memory, ram = UNKNOWN, UNKNOWN, ""
    if choice.tuned and choice.fits:
        memory = f"{choice.tuned.reserved_gib:.1f} GiB"
        if choice.tuned.on_host:
            ram = f"{choice.tuned.host_gib:.1f} GiB"
        if choice.total_seconds is not None:
            time = format_duration(choice.total_seconds)
    return (
        f"{choice.name} *" if is_recommended else choice.name,
        _score(choice.box_ap),
        _score(choice.mask_ap),
        "yes" if choice.predicts_masks else "no",
        f"{choice.epochs:g}",
        time,
        memory,
        ram,
        choice.licence or UNKNOWN,
    )


def _score(ap: float | None) -> str:
    return UNKNOWN if ap is None else f"{ap:.1f}"


def _as_json(choice: "Choice", offer: "Offer") -> dict[str, Any]:
    fields = asdict(choice)
    del fields["tuned"]
    fields["reserved_gib"] = choice.tuned.reserved_gib if choice.tuned else None
    fields["recommended"] = choice.name == offer.recommendation.preset
    fields["reason"] = offer.recommendation.reason if fields["recommended"] else None
    return fields
