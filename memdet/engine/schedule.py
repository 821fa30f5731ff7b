"""Learning-rate multipliers, as functions of the share of the run that is done, so they follow its length."""

from collections.abc import Sequence

from fvcore.common.param_scheduler import (
    CompositeParamScheduler,
    CosineParamScheduler,
    LinearParamScheduler,
    MultiStepParamScheduler,
    ParamScheduler,
)

from memdet.errors import ConfigError

WARMUP_START = 0.001
# Adam's first steps are large, however short the run. But a run is never mostly warm-up.
LEAST_WARMUP_STEPS = 20
LARGEST_FLOOR_SHARE = 0.25


def warmup_cosine(max_iter: int, warmup_share: float = 0.05, final: float = 0.01) -> ParamScheduler:
    """Rise linearly, then fall along a cosine to `final`."""
    if not 0 <= final <= 1:
        raise ConfigError(f"lr_multiplier.final is {final}, but it is a share of the learning rate, from 0 to 1.")
    return _with_warmup(CosineParamScheduler(1.0, final), max_iter, warmup_share)


def warmup_steps(
    max_iter: int, warmup_share: float, milestones: Sequence[float], factor: float = 0.1
) -> ParamScheduler:
    """Rise linearly, then drop by `factor` at each milestone, given as a share of the run."""
    multipliers = [factor**drops for drops in range(len(milestones) + 1)]
    resolution = 10**9  # fvcore takes milestones as whole steps, so it is given a run of this many
    milestone_steps = [round(share * resolution) for share in milestones]
    steps = MultiStepParamScheduler(multipliers, milestones=[*milestone_steps, resolution])
    return _with_warmup(steps, max_iter, warmup_share)


def _with_warmup(schedule: ParamScheduler, max_iter: int, share: float) -> ParamScheduler:
    if not 0 <= share < 1:
        raise ConfigError(
            f"lr_multiplier.warmup_share is {share}, but it is a share of the run: at least 0, and less than 1."
        )
    if share == 0:
        return schedule
    least_steps = min(LEAST_WARMUP_STEPS, int(LARGEST_FLOOR_SHARE * max_iter))
    steps = max(round(share * max_iter), least_steps)
    steps = min(steps, max_iter - 1)
    if steps == 0:
        return schedule
    length = steps / max_iter
    rise = LinearParamScheduler(WARMUP_START, schedule(length))
    return CompositeParamScheduler([rise, schedule], [length, 1 - length], ["rescaled", "fixed"])
