"""`memdet doctor`: what this machine has, and with `--measure`, whether each part of memdet works on it."""

import getpass
import os
import platform
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from torch import nn

from memdet import __version__
from memdet.api.estimate import estimate_memory
from memdet.config.lazy import LazyCall
from memdet.devices import ROCM_NOTE, choose_device, diagnose, driver_cards, training_target
from memdet.engine.optimizer import build_optimizer, step_if
from memdet.errors import MemdetError
from memdet.execution import DTYPES, MemorySettings, OptimizerState
from memdet.jobs.resolve.recommend import recommend
from memdet.memory.cards import Card, installed_card, prefer_expandable_segments
from memdet.models.vitdet import self_check
from memdet.planner.budget import Budget
from memdet.planner.costs import Costs
from memdet.planner.driver import PlanningError, make_plan
from memdet.planner.measure import beside, measure, time_beside
from memdet.planner.tiers import preset_job
from memdet.planner.timer import Timer
from memdet.ram import usable_ram
from memdet.units import GIB, format_duration, format_settings, format_size

Facts = Iterator[tuple[str, str]]

CPU = torch.device("cpu")
CPU_LIMIT_BYTES = 4 * GIB  # far above what the small models take: it is what makes the meter count
CPU_OVERRIDES = {"train.image_size": 128, "train.micro_batch_size": 2, "train.memory_limit": CPU_LIMIT_BYTES}
CPU_ATTENTION = self_check.AttentionShape((8, 8), heads=2), self_check.AttentionShape((8, 8), 3, heads=2)
VITDET_B_BUDGET_BYTES = 4 * 2**30  # from here it fits with its optimizer's state on the card
LIBRARIES = ("torchvision", "transformers", "bitsandbytes", "triton", "triton-windows")
# Of the distance that the weights moved. 8-bit moments are rounded by a few percent; a broken kernel is off by all.
OPTIMIZER_TOLERANCE: dict[OptimizerState, float] = {"fp32": 1e-3, "host": 1e-3, "8bit": 0.2}
YOLOS_HEAD_WIDTH = 64
STEP_IMAGES = 8


@dataclass(frozen=True)
class Part:
    """One part of the report: facts by their labels, and why it failed, if it did."""

    name: str
    facts: dict[str, str] = field(default_factory=dict)  # as far as it got
    failure: str | None = None


def examine(measuring: bool) -> Iterator[Part]:
    """Yield each part as it is done. One that fails does not stop the next."""
    if measuring:
        prefer_expandable_segments()  # as training does
    yield _attempt("machine", partial(_machine, measuring))
    if not measuring:
        return
    try:
        device = choose_device("auto")
        card = installed_card()
    except (MemdetError, RuntimeError):  # the first part has said why
        device = CPU
        card = None
    yield _attempt("tracer", _tracer)
    yield _attempt("attention", partial(_attention, device))
    for state in OPTIMIZER_TOLERANCE:
        yield _attempt(f"optimizer with {state} state", partial(_optimizer, state, device))
    if card:
        stepped_presets = ("vitdet_b" if card.budget_bytes >= VITDET_B_BUDGET_BYTES else "vitdet_s", "yolos_small")
        offloaded_preset = "vitdet_b"
    else:
        stepped_presets = ("demo", "yolos_tiny")
        offloaded_preset = "demo"
    for preset in stepped_presets:
        yield _attempt(f"steps of {preset}", partial(_steps, preset, device, card))
    yield _attempt("optimizer's state in RAM", partial(_on_host, offloaded_preset, device, card))


def _attempt(name: str, examination: Callable[[], Facts]) -> Part:
    facts = {}
    try:
        for label, text in examination():
            facts[label] = text
    except MemdetError as error:
        return Part(name, facts, _anonymous(str(error)))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        where = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return Part(name, facts, _anonymous(f"{type(error).__name__}: {error} (at {where})"))
    return Part(name, facts)


def _anonymous(text: str) -> str:
    """Take the user's folder and name out of another program's message, since a bug report is public."""
    names = [platform.node()]
    with suppress(OSError, KeyError, RuntimeError):  # a container's user may have neither
        home = Path.home()
        if home.name:
            folders = map(re.escape, re.split(r"[\\/]", str(home)))
            with_any_separators = r"[\\/]+".join(folders)
            text = re.sub(with_any_separators, "~", text, flags=re.IGNORECASE)
        names.append(home.name)
        names.append(getpass.getuser())
    for name in filter(None, names):
        between_non_letters = rf"(?<![^\W_]){re.escape(name)}(?![^\W_])"
        text = re.sub(between_non_letters, "***", text, flags=re.IGNORECASE)
    return text


def _machine(measuring: bool) -> Facts:
    ram = usable_ram()
    problem = diagnose()
    yield "memdet", f"{__version__}, on Python {platform.python_version()}, {platform.system()}"
    yield "torch", f"{torch.__version__}, {_torch_build()}"
    if measuring:
        yield "libraries", ", ".join(_library_versions())
        yield "allocator", os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "default")
    yield "RAM", f"{format_size(ram.free_bytes)} free of {format_size(ram.total_bytes)}"
    card = None if problem else installed_card()
    if card:
        yield from _card(card, measuring)
        return
    unused = [each.name for each in driver_cards().values()]
    yield "card", f"{', '.join(unused)}, which PyTorch cannot use" if unused else "none"
    yield "budget", "none on the CPU, unless train.memory_limit is set"
    yield "precision", "fp32"
    if measuring:
        yield "not measured", "a card's memory, kernels, half precision and speed: what follows ran small, on the CPU"
    if unused or torch.cuda.is_available():
        raise MemdetError(problem)
    yield "note", str(problem)


def _torch_build() -> str:
    if torch.version.hip:
        return f"built for ROCm {torch.version.hip}"
    if torch.version.cuda:
        return f"built for CUDA {torch.version.cuda}"
    return "CPU-only"


def _library_versions() -> Iterator[str]:
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            yield f"{name} {version(name)}"


def _card(card: Card, measuring: bool) -> Facts:
    yield "card", f"{card.name}, compute capability {card.capability[0]}.{card.capability[1]}"
    yield "free memory", f"{format_size(card.free_bytes or 0)} of {format_size(card.total_bytes)}"
    yield "budget", f"{format_size(card.budget_bytes)} reserved, with a cap of {format_size(card.usable_bytes)}"
    yield "precision", "fp16, with loss scaling" if card.precision == "fp16" else card.precision
    yield "recommended", f"--preset {recommend(card).preset} for boxes; `memdet presets --data DATA` goes by your data"
    if torch.version.hip:
        yield "note", ROCM_NOTE
    if not measuring:  # or else attention has a part of its own
        yield "attention", _attention_kernels(card)


def _attention_kernels(card: Card) -> str:
    from memdet.memory.trace.kernels import attention_kernel

    checks = self_check.self_checks(replace(card.target(), attention="auto"), choose_device("cuda"))
    vitdet = next((check.name for check in checks if check.passed), "chunked")
    for check in checks:
        if not check.passed:
            vitdet += f" (not {check.name}: {check.reason})"
    yolos = attention_kernel(card.target(), DTYPES[card.precision], YOLOS_HEAD_WIDTH, YOLOS_HEAD_WIDTH)
    return f"ViTDet: {vitdet}. YOLOS: {yolos}"


def _tracer() -> Facts:
    """Trace one linear layer, whose memory is known."""
    layer = nn.Linear(2**12, 2**12, bias=False, device="meta")
    found = estimate_memory(layer, torch.empty(1, 2**12, device="meta"), precision="bf16", gpu=12).breakdown
    sizes = [round(found[label] / layer.weight.numel()) for label in ("weights", "gradients", "optimizer")]
    yield "traced", "{}, {} and {} bytes a parameter for weights, gradients and AdamW".format(*sizes)
    if sizes != [4, 4, 8]:
        raise MemdetError("They should be 4, 4 and 8.")


def _attention(device: torch.device) -> Facts:
    """The Triton kernel is optional: that it is missing or slower is no failure, but a wrong result is."""
    shapes = self_check.VITDET_B if device.type == "cuda" else CPU_ATTENTION
    checks = self_check.self_checks(training_target(device), device, shapes)
    for check in checks:
        if check.passed:
            times = "".join(f", {form} {1000 * seconds:.2f} ms" for form, seconds in check.times.items())
            yield check.name, f"passed, off by {check.error:.1e}{times}"
        else:
            yield check.name, _anonymous(f"not taken: {check.reason}")
    for check in checks:
        gave_a_wrong_result = check.error is not None and not check.times  # only a right one goes on to be timed
        if not check.passed and (check.name == "folded" or gave_a_wrong_result):
            raise MemdetError(f"The {check.name} form failed its self-check. Training goes on with another.")


def _optimizer(state: OptimizerState, device: torch.device) -> Facts:
    """Take three steps and skip one, against PyTorch's plainest AdamW on the CPU."""
    ours = nn.ParameterList([torch.zeros(2**13, device=device)])
    theirs = nn.ParameterList([torch.zeros(2**13, device=CPU)])
    config = LazyCall(torch.optim.AdamW)(params=LazyCall(_parameters)(), lr=0.1, weight_decay=0.1)
    optimizer = build_optimizer(config, ours, state)
    reference = torch.optim.AdamW(theirs.parameters(), lr=0.1, weight_decay=0.1, foreach=False)
    generator = torch.Generator().manual_seed(0)
    for is_wanted in (True, False, True, True):
        theirs[0].grad = torch.randn(2**13, generator=generator)
        ours[0].grad.copy_(theirs[0].grad)
        step_if(optimizer, torch.tensor(is_wanted, device=device))
        if is_wanted:
            reference.step()
    error = ((ours[0].cpu() - theirs[0]).norm() / theirs[0].norm()).item()
    yield "updates", f"off by {error:.1e} of their size"
    if not error <= OPTIMIZER_TOLERANCE[state]:
        raise MemdetError(f"They may be off by {OPTIMIZER_TOLERANCE[state]:.0e} at most.")


def _parameters(model: nn.Module) -> list[nn.Parameter]:
    return list(model.parameters())


def _budget(card: Card | None) -> Budget:
    if card:
        return Budget(card.budget_bytes, card.name, card)
    return Budget(CPU_LIMIT_BYTES, "the CPU")


def _limit_bytes(card: Card | None) -> int:
    return card.usable_bytes if card else CPU_LIMIT_BYTES


def _steps(preset: str, device: torch.device, card: Card | None) -> Facts:
    """Take a preset's worst steps, and put their memory and time beside what was predicted."""
    job = preset_job(preset, overrides={} if card else CPU_OVERRIDES)
    target = training_target(device)
    planning_error = None
    try:
        memory = make_plan(job, target, _budget(card)).memory
    except PlanningError as error:  # the steps are worth measuring all the same
        memory = MemorySettings()
        planning_error = error
    settings = format_settings(
        memory.micro_batch_size, memory.recomputed, memory.optimizer_state, memory.offload_gradients
    )
    settings += f", in {target.precision}"
    if memory.cuda_graphs:
        settings += ", with CUDA graphs"
    yield "input", f"{job.settings.image_size} pixels, {job.objects} objects, random weights"
    yield "settings", settings

    measured = measure(job, target, memory, _limit_bytes(card), device)
    yield "speed", f"{measured.seconds_per_image:.3f} s an image, {1 / measured.seconds_per_image:.1f} images a second"
    if planning_error:
        yield "allocated", f"measured {format_size(measured.peak_allocated_bytes)}"
        raise planning_error
    costs = Costs(job, measured.target)  # with the form of attention that ran
    planned = costs.footprint(memory)
    yield "allocated", beside(planned.peak_allocated_bytes, measured.peak_allocated_bytes)
    if card:
        yield "reserved", beside(planned.peak_reserved_bytes, measured.peak_reserved_bytes)
        predicted = Timer(costs, card, are_checked=True).worst_step(memory)
        yield "time", time_beside(predicted, measured.seconds_per_image * memory.micro_batch_size)


def _on_host(preset: str, device: torch.device, card: Card | None) -> Facts:
    """Time a whole step under the settings planned for fp32 state, as the state and then the gradients move to RAM."""
    images = STEP_IMAGES if card else 2
    overrides: dict[str, object] = {
        "train.optimizer_state": "fp32",
        "train.cuda_graphs": False,
        "dataloader.train.total_batch_size": images,
    }
    if card is None:
        overrides |= CPU_OVERRIDES
    job = preset_job(preset, overrides=overrides)
    target = training_target(device)
    memory = MemorySettings()
    with suppress(PlanningError):  # which the parts before have reported
        memory = make_plan(job, target, _budget(card)).memory

    plain_seconds = images * measure(job, target, memory, _limit_bytes(card), device, images).seconds_per_image
    yield "not in RAM", f"{format_duration(plain_seconds)} for a step of {preset} with {images} images"
    for label, offload_gradients in (("state", False), ("and gradients", True)):
        moved = replace(memory, optimizer_state="host", offload_gradients=offload_gradients)
        measured = measure(job, target, moved, _limit_bytes(card), device, images)
        seconds = images * measured.seconds_per_image
        speed = f"{format_duration(seconds)} ({seconds / plain_seconds - 1:+.0%})"
        yield label, f"{speed}, with {format_size(measured.peak_allocated_bytes)} allocated"
