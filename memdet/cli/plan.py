"""`memdet plan`"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING

from memdet.cli.selection import add_selection, selection_of
from memdet.units import format_duration, format_passes, format_size

if TYPE_CHECKING:
    from memdet.planner.plan import Plan

BAR_WIDTH = 60
# Plain letters, since a Windows pipe may not encode block characters.
MARKS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "workspace": "s"}
MARKS |= {"fragmentation": "f", "CUDA graphs": "C", "headroom": "."}
TILES: dict[object, str] = {None: "none: whole images", "auto": "chosen from the data, which --data gives"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument(
        "--objects", metavar="N", type=int, help="the objects in the densest image; by default the data's count, or 100"
    )
    parser.add_argument(
        "--num-gpus", metavar="N", type=int, default=1, help="the GPUs over all machines; the plan is for each of them"
    )
    parser.add_argument("--json", action="store_true", help="print only the plan, as JSON")


def run(arguments: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # whatever a config or a library prints
        from memdet.api.plan import plan

        found = plan(**selection_of(arguments), objects=arguments.objects, num_gpus=arguments.num_gpus)
    print(json.dumps(asdict(found), indent=2) if arguments.json else describe(found))
    return 0 if found.fits else 1


def describe(plan: "Plan") -> str:
    """Show the notes, the settings, what takes the memory, and then the verdict with the time."""
    sections = [
        plan.notes,
        [f"  {label:<16}{text}" for label, text in _facts(plan).items()],
        [*_breakdown_rows(plan), "", _bar(plan)],
    ]
    if plan.fits:
        verdict = f"{plan.name} fits. It trains {plan.settings_in_words}."
        sections.append([verdict, *_length_and_time(plan)])
    else:
        sections.append([plan.refusal()])
    if plan.fits and plan.step_time:
        assumptions = [f"  {sentence}" for sentence in plan.step_time.assumptions]
        sections.append(["The times are predicted, on these assumptions:", *assumptions])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _facts(plan: "Plan") -> dict[str, str]:
    peak = f"{format_size(plan.peak_allocated_bytes)} allocated"
    if plan.device == "cuda":
        peak += f", {format_size(plan.peak_reserved_bytes)} reserved"
    input_size = f"{plan.image_size} pixels" if plan.image_size else "as the config's augmentation makes it"
    checkpointing = "none"
    if plan.recomputed_parts:
        checkpointing = (
            f"{plan.recomputed_parts} of {plan.recomputable_parts} parts are recomputed, "
            f"which makes {plan.relative_cost:.2f} times the arithmetic"
        )
    ram = f"up to {format_size(plan.host_ram_bytes)}, beside Python and its libraries"
    if plan.host_state_bytes:
        ram += f"; {format_size(plan.host_state_bytes)} of it holds state"

    facts = {
        "budget": f"{format_size(plan.budget_bytes)} ({plan.budget_source})",
        "predicted peak": peak,
        "in validation": f"{format_size(plan.evaluation_bytes)} allocated",
        "input size": input_size,
        "tiles": TILES.get(plan.tile_size, f"{plan.tile_size} pixels of the image"),
        "total batch": format_passes(plan.total_batch_size, plan.micro_batch_size, plan.num_gpus),
        "checkpointing": checkpointing,
        "precision": f"{plan.precision}, with {plan.state}",
        "CUDA graphs": "on" if plan.cuda_graphs else f"off: {plan.without_graphs_because}",
        "RAM": ram,
    }
    if plan.transfer_bytes:
        facts["transfers"] = plan.transfers
    facts["disk"] = f"up to {format_size(plan.disk_bytes)} of checkpoints and weights"
    return facts


def _length_and_time(plan: "Plan") -> list[str]:
    from memdet.jobs.duration import format_length

    sentences = []
    if plan.steps and plan.epochs:
        sentences.append(f"The run's length is {format_length(plan.steps, plan.epochs)}.")
    elif plan.steps:
        sentences.append(f"The run has {plan.steps:,} steps.")
    elif plan.epochs:
        sentences.append(f"The run has {plan.epochs:g} epochs. Give --data to see its steps and its whole time.")

    step = plan.step_time
    if step is None:
        subject = "a CPU" if plan.device == "cpu" else "this model"
        sentences.append(f"Time is not predicted for {subject}. The run measures it, and `train --hours` goes by that.")
        return sentences
    sentences.append(
        f"On the {step.card} a step takes about {format_duration(step.seconds)} "
        f"({format_duration(step.low)} to {format_duration(step.high)}), and {step.limited_by} sets the pace."
    )
    if plan.total_seconds is not None:
        sentences.append(f"The whole run takes {plan.total_in_words}.")
    return sentences


def _breakdown_rows(plan: "Plan") -> list[str]:
    budget_bytes = max(plan.budget_bytes, 1)  # a card that another job fills has none
    rows = []
    for label, size_bytes in plan.breakdown.items():
        name = label.replace("/", ": ")
        rows.append(f"  {_mark(label)}  {name:<34}{format_size(size_bytes):>12}{size_bytes / budget_bytes:>7.0%}")
    return rows


def _mark(label: str) -> str:
    return MARKS.get(label.partition("/")[0], "+")


def _bar(plan: "Plan") -> str:
    """Draw the budget between brackets. What does not fit runs past the second."""
    cell_bytes = max(plan.budget_bytes, plan.peak_reserved_bytes) / BAR_WIDTH
    bar = ""
    drawn_bytes = 0
    for label, size_bytes in plan.breakdown.items():
        drawn_bytes += max(size_bytes, 0)
        bar = bar.ljust(round(drawn_bytes / cell_bytes), _mark(label))
    end = round(plan.budget_bytes / cell_bytes)
    return f"  [{bar[:end]}]{bar[end:]}"
