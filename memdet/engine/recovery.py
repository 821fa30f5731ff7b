"""When memory runs out anyway, or a compiler or a graph fails: the same work again, in smaller or plainer pieces."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from memdet.engine.graphs import GraphError
from memdet.engine.offload import HostAdamW
from memdet.engine.optimizer import hold_gradients
from memdet.engine.step import TrainStep
from memdet.errors import DoesNotFitError
from memdet.execution import MemorySettings
from memdet.memory.limit import MemoryMeter, is_out_of_memory

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class Recovery:
    """Runs steps and evaluations under the memory meter, and redoes those that fail. `memory` only ever gets leaner."""

    def __init__(
        self,
        train_step: TrainStep,
        memory: MemorySettings,
        meter: MemoryMeter,
        is_exact: bool = True,  # whether the model's gradient is the same however a step is split
    ) -> None:
        self.train_step = train_step
        self.memory = memory
        self.meter = meter
        self.is_exact = is_exact
        self.keeps_micro_batch = False  # set once the micro-batch has become part of the run's recipe
        self._evaluate_without_gradients = False

    def accumulate(
        self,
        samples: Sequence[Any],
        normalisers: Sequence[float],
        describe: Callable[[], str],
        worst_case: bool = False,
    ) -> dict[str, Tensor]:
        """Do `TrainStep.accumulate`, which starts by dropping any partial gradients. `describe` names the images."""

        def work() -> dict[str, Tensor]:
            return self.train_step.accumulate(samples, normalisers, self.memory, worst_case)

        statistics = self.train_step.model.running_statistics()
        statistics_before = [tensor.clone() for tensor in statistics]

        became_leaner = False
        while True:
            losses, failure = self._attempt(work, compiles=True)
            if losses is not None:
                break
            for tensor, before in zip(statistics, statistics_before, strict=True):
                tensor.copy_(before)  # or BatchNorm would count the passes that did finish twice
            if self._drop_graphs() or self._evict_ema():  # these cost least, and have messages of their own
                continue
            leaner = self._leaner(len(samples))
            if leaner is None:
                raise self._does_not_fit(describe(), failure)
            self.adopt(leaner)
            became_leaner = True

        if became_leaner:
            self._report_leaner()
        return losses

    def _does_not_fit(self, images: str, failure: str) -> DoesNotFitError:
        if self.memory.optimizer_state == "host":
            advice = "Free some memory"
        else:
            advice = "Set train.optimizer_state=host"
        size = self.memory.micro_batch_size
        if self.keeps_micro_batch and size > 1:
            return DoesNotFitError(
                f"Out of memory on {images}, with {size} images at a time and everything recomputed. {failure}\n"
                "What this model learns depends on that number, so memdet does not lower it by itself. "
                f"{advice}, or resume with --micro-batch {size // 2}."
            )
        return DoesNotFitError(
            f"Out of memory on {images}, even one image at a time with everything recomputed. {failure}\n"
            f"{advice}, {self.train_step.model.training_levers}."
        )

    def _report_leaner(self) -> None:
        parts = len(self.train_step.model.recomputable())
        images = self.memory.micro_batch_size
        how = "one image at a time" if images == 1 else f"{images} images at a time"
        if self.memory.recomputed:
            how += f", with {self.memory.recomputed} of the model's {parts} parts recomputed"
        if self.memory.offload_gradients:
            how += ", and with the gradients in RAM"
        message = f"Memory ran out, so the step was redone {how}. Training goes on in this way."
        if self.is_exact or self.keeps_micro_batch:
            message += " What the model learns is unchanged."
        logger.warning(message)

    def adopt(self, memory: MemorySettings) -> None:
        """Use these settings from the next pass on."""
        self.memory = memory
        optimizer = self.train_step.optimizer
        if memory.offload_gradients and isinstance(optimizer, HostAdamW):
            optimizer.offload_gradients()

    def evaluate(self, evaluation: Callable[[], Result]) -> Result:
        """Run an evaluation. It shrinks its own batches, so only the graphs, the EMA and the gradients can give way."""
        if not self._evaluate_without_gradients:
            result, _ = self._attempt(evaluation)
            if result is None and self._drop_graphs():
                result, _ = self._attempt(evaluation)
            if result is not None:
                return result
            self._evaluate_without_gradients = True
            self._evict_ema()
            logger.warning("Memory ran out in validation, so it is redone with the gradients' memory released.")

        self.train_step.optimizer.zero_grad(set_to_none=True)
        result, failure = self._attempt(evaluation)
        hold_gradients(self.train_step.optimizer)
        if result is None:
            raise DoesNotFitError(f"Out of memory {failure}\n{self.train_step.model.evaluation_levers}.")
        return result

    def _drop_graphs(self, reason: str = "memory ran out") -> bool:
        """Turn CUDA graphs off, and return whether they were on."""
        if not self.memory.cuda_graphs:
            return False
        self.memory = replace(self.memory, cuda_graphs=False)
        self.train_step.graphs.forget()
        torch.cuda.empty_cache()
        logger.warning("CUDA graphs are off from here on, which changes only the speed: %s.", reason)
        return True

    def _evict_ema(self) -> bool:
        """Move the averaged weights to the host, and return whether they were on the card."""
        ema = self.train_step.ema
        if ema is None or not ema.on_device:
            return False
        ema.move_to_host()
        logger.warning("Memory ran out, so the averaged weights are now kept in RAM.")
        return True

    def _leaner(self, images: int) -> MemorySettings | None:
        """Return the next settings to try for a step of so many images, or None if nothing is left to give up."""
        micro_batch_size = min(self.memory.micro_batch_size, images)
        if micro_batch_size > 1 and not self.keeps_micro_batch:
            return replace(self.memory, micro_batch_size=micro_batch_size // 2)

        parts = len(self.train_step.model.recomputable())
        if self.memory.recomputed < parts:
            halfway_to_all = (self.memory.recomputed + parts + 1) // 2
            if self.keeps_micro_batch:
                return replace(self.memory, recomputed=halfway_to_all)
            return replace(self.memory, micro_batch_size=1, recomputed=halfway_to_all)

        if self.memory.optimizer_state == "host" and not self.memory.offload_gradients:
            return replace(self.memory, offload_gradients=True)
        return None

    def _attempt(self, work: Callable[[], Result], compiles: bool = False) -> tuple[Result | None, str]:
        """Return the work's result. If memory runs out, return None and the allocator's complaint.

        If a graph fails, the work is done again without graphs. So it is with a plainer kernel, if work that
        `compiles` meets a compiler's failure.
        """
        oldest_node = torch.zeros((), requires_grad=True).clone()
        complaint = None
        try:
            with self.meter:
                return work(), ""
        except Exception as error:
            if isinstance(error, GraphError):
                self._drop_graphs(str(error))
            elif is_out_of_memory(error):
                complaint, _, _ = str(error).partition(" If reserved")  # torch's advice that follows is taken already
            elif not (compiles and self._fall_back(error)):
                raise

        # Only here, past the handler, does no traceback keep the failed pass's activations alive.
        # And a failed backward leaves tasks in autograd's CPU queue, with their graph. The queue serves newer nodes
        # first, so a backward through an older one empties it.
        oldest_node.backward()
        gc.collect()
        torch.cuda.empty_cache()
        if complaint is not None:
            return None, complaint
        return self._attempt(work, compiles)

    def _fall_back(self, error: Exception) -> bool:
        """If this is a compiler's failure, switch to kernels that need none, and return True."""
        fallback = self.train_step.target.fallback(error)
        if fallback is None:
            return False
        target, note = fallback
        self.train_step = replace(self.train_step, target=target)
        logger.warning(note)
        return True
