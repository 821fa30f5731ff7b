"""How long a job's step and its validation take on a card, under any memory settings."""

import math
from dataclasses import replace

from memdet.data.loading.workers import MAX_WORKERS, choose_workers
from memdet.engine.ema import average_bytes
from memdet.execution import Attention, MemorySettings
from memdet.memory.cards import Card
from memdet.memory.operations import Call, Kind, Operation
from memdet.models.protocol import DetectionModel
from memdet.planner.costs import Costs, StepWork
from memdet.planner.host import Host
from memdet.planner.typical import Typical
from memdet.timing.clocks import Stretch
from memdet.timing.constants import PCIE_BYTES_PER_SECOND
from memdet.timing.estimate import TimeEstimate, estimate
from memdet.timing.installed import rates_of_card

# What one core takes for a million pixels: to decode a photo, and to make the model's input of it.
DECODING_SECONDS_PER_MEGAPIXEL = 0.006
AUGMENTING_SECONDS_PER_MEGAPIXEL = 0.012
SCORING_SECONDS_PER_IMAGE = 0.005
VALIDATION_BATCH = 4
VALIDATION_THREADS = 2  # that decode images
ASSUMED_WORKERS = MAX_WORKERS - 1  # beside a card that is not in this machine: those of a CPU with eight cores


class Timer:
    """Prices the job's traces for one card.

    If the target's kernels `are_checked`, a self-check on the card has chosen its form of attention.
    """

    def __init__(self, costs: Costs, card: Card, are_checked: bool = False) -> None:
        self.costs = costs
        self.rates = rates_of_card(card)
        self._card = card
        self._attention = costs.target.attention if are_checked else self._expected_attention()
        self._typical = Typical.of(costs.job)
        self._images = math.ceil(costs.job.settings.total_batch_size / costs.world_size)  # in a step, on each card

    def step(self, memory: MemorySettings, average_on_device: bool = True) -> TimeEstimate:
        """Predict one optimizer step over usual images."""
        stretches = self.step_stretches(memory, average_on_device)
        loading_seconds = self._images * self._loading_seconds_per_image()
        workers = self._workers()
        if workers:
            return estimate(stretches, self.rates, loading_seconds / workers, self._assumptions(workers))
        # The training process then loads the images itself, before it launches anything.
        *passes, update = stretches
        stretches = [*passes, replace(update, further_host_seconds=loading_seconds)]
        return estimate(stretches, self.rates, assumptions=self._assumptions(workers))

    def step_stretches(self, memory: MemorySettings, average_on_device: bool = True) -> list[Stretch]:
        """Return a step's passes, and last its update."""
        work = self._work(memory)
        full_passes, last_images = divmod(self._images, memory.micro_batch_size)
        stretches = [Stretch(work.pass_calls, repeats=full_passes, uses_graphs=memory.cuda_graphs)]
        if last_images:
            share = last_images / memory.micro_batch_size
            stretches.append(Stretch(work.pass_calls, share=share, uses_graphs=memory.cuda_graphs))
        update_calls = [
            *self._summing_calls(),
            *work.update_calls,
            *self._averaging_calls(average_on_device),
            *self._pageable_calls(memory, average_on_device),
        ]
        return [*stretches, Stretch(update_calls)]

    def worst_step(self, memory: MemorySettings) -> TimeEstimate:
        """Predict a pass over the worst images and an update, as `measure` takes them, with no loader or average."""
        if memory.cuda_graphs:
            work = self.costs.work_on(self.costs.job.worst_samples(memory.micro_batch_size), memory, self._attention)
        else:
            work = self.costs.worst_work(memory)
        stretches = [Stretch(work.pass_calls, uses_graphs=memory.cuda_graphs), Stretch(work.update_calls)]
        return estimate(stretches, self.rates)

    def validation(self, memory: MemorySettings) -> TimeEstimate:
        """Predict the validation of one image, or of one tile."""
        decoding_seconds = VALIDATION_BATCH * self._loading_seconds_per_image() / VALIDATION_THREADS
        assumptions = ["Every image is validated with as many detections as the model allows."]
        batch = estimate([self.validation_stretch(memory)], self.rates, decoding_seconds, assumptions)
        return batch.divided(VALIDATION_BATCH)

    def validation_stretch(self, memory: MemorySettings) -> Stretch:
        """Return the validation of VALIDATION_BATCH usual images, scaled from the trace of the largest one."""
        model = self.costs.model
        pixel_share = 1.0
        if self._typical and isinstance(model, DetectionModel):
            pixel_share = math.prod(model.input_size(*self._typical.source_size)) / math.prod(model.largest_input())
        return Stretch(
            self._work(memory).evaluation_calls,
            share=VALIDATION_BATCH * pixel_share,
            further_host_seconds=VALIDATION_BATCH * SCORING_SECONDS_PER_IMAGE,
        )

    def _work(self, memory: MemorySettings) -> StepWork:
        if self._typical is None:
            return self.costs.worst_work(memory)
        samples = self._typical.samples(self.costs.job, memory.micro_batch_size)
        try:
            return self.costs.work_on(samples, memory, self._attention)
        except Exception:  # outside its worst case, a user's model may need the values that a trace leaves out
            return self.costs.worst_work(memory)

    def _expected_attention(self) -> Attention:
        """Memory is planned for the folded form, but where the Triton kernel can run, a run is expected to take it."""
        target = self.costs.target
        can_run_triton = target.system == "linux" and target.capability >= (8, 0) and target.precision != "fp32"
        if self.costs.job.settings.attention == "auto" and can_run_triton:
            return "triton"
        return target.attention

    def _summing_calls(self) -> list[Call]:
        """Several cards sum their gradients in a ring, in which each sends nearly twice their size."""
        cards = self.costs.world_size
        if cards == 1:
            return []
        gradient_bytes = sum(each.nbytes for each in self.costs.model.parameters() if each.requires_grad)
        return [_call("all_reduce", "transfer", 2 * gradient_bytes * (cards - 1) // cards)]

    def _averaging_calls(self, average_on_device: bool) -> list[Call]:
        if self.costs.job.settings.ema_decay is None:
            return []
        size_bytes = average_bytes(self.costs.model)
        mixing = _call("average", "pointwise", 3 * size_bytes)  # it reads the weights and the average, and writes that
        if average_on_device:
            return [mixing]
        return [_call("average", "side upload", size_bytes), _call("average", "side download", size_bytes), mixing]

    def _pageable_calls(self, memory: MemorySettings, average_on_device: bool) -> list[Call]:
        """A copy of memory that the system will not pin overlaps nothing."""
        costs = self.costs
        host = Host(costs.job, costs.model, memory, "cuda", costs.world_size, system=costs.target.system)
        host = replace(host, average_on_device=average_on_device)
        if not host.waiting_seconds:
            return []
        return [_call("pageable", "transfer", int(host.waiting_seconds * PCIE_BYTES_PER_SECOND))]

    def _loading_seconds_per_image(self) -> float:
        if self._typical is None:
            return 0.0
        decoding = DECODING_SECONDS_PER_MEGAPIXEL * math.prod(self._typical.source_size)
        augmenting = AUGMENTING_SECONDS_PER_MEGAPIXEL * math.prod(self._typical.input_size)
        return (decoding + augmenting) / 1e6

    def _workers(self) -> int:
        workers = self.costs.job.settings.num_workers
        if workers is not None:
            return workers
        if self._card.is_installed:
            return choose_workers("cuda", self.costs.world_size)
        return ASSUMED_WORKERS

    def _assumptions(self, workers: int) -> list[str]:
        if self._typical is None:
            return ["Every image is as large and as crowded as the worst one, and loading keeps up with the card."]
        height, width = self._typical.input_size
        images = f"A usual image enters the model at {width}x{height}, with {self._typical.objects} objects."
        if self._typical.is_assumed:
            images += " That is for photos like COCO's, since no data was given."
        if workers:
            loading = f"Images are loaded by {workers} worker{'s' * (workers > 1)}, from a fast disk."
        else:
            loading = "Images are loaded by the training process itself, from a fast disk."
        sentences = [images, loading]
        if self.costs.job.settings.compile:
            sentences.append("What train.compile saves is not counted.")
        return sentences


def _call(name: str, kind: Kind, moved_bytes: int) -> Call:
    return Call(Operation(name, kind, moved_bytes))
