"""The keys of a config that the engine reads, as typed fields."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from memdet.errors import ConfigError
from memdet.execution import Attention, OptimizerState
from memdet.units import parse_size
from memdet.validation import checked

LEAST_IMAGE_SIZE = 32
LEAST_TILE_SIZE = 32
LARGEST_WHOLE_NUMBER = 2**63 - 1  # that NumPy and PyTorch take


def _int_if_whole(value: Any) -> Any:
    """People write 1e3 for a thousand steps."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _whole(least: int) -> Any:
    return Annotated[int, Field(ge=least), BeforeValidator(_int_if_whole)]


AUTO: Any = Literal["auto"]
FROM_0, FROM_1 = _whole(0), _whole(1)
IMAGE_SIZE = _whole(LEAST_IMAGE_SIZE)
TILE_SIZE = AUTO | _whole(LEAST_TILE_SIZE) | None
HOURS = Annotated[float, Field(gt=0, le=100_000)]
DECAY = Annotated[float, Field(gt=0, lt=1)]
DEVICE = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N")]
LOGGER = Literal["tensorboard", "mlflow", "wandb"]


@dataclass(frozen=True)
class Settings:
    """None stands for `auto` where a key takes that word, and otherwise for a key that is not set."""

    # The recipe, which decides what is learned.
    total_batch_size: int
    one_shape: bool
    limit_empty_tiles: bool
    max_iter: int | None
    epochs: float | None
    hours: float | None
    image_size: int | None
    tile_size: int | str | None  # "auto" if no data has been read; None for whole images
    freeze_blocks: int
    clip_grad_norm: float | None
    seed: int
    init_checkpoint: str
    ema_decay: float | None  # None without averaging
    early_stopping: int | None  # evaluations without gain

    # Memory and precision.
    device: str
    gpu: str
    amp: bool | None
    amp_dtype: str | None
    micro_batch_size: int | None
    checkpointing: int | str | None  # a number of parts, or "full"
    optimizer_state: OptimizerState | None
    offload_gradients: bool | None
    attention: Attention
    memory_limit_bytes: int | None
    ema_device: str | None
    shard_optimizer: bool
    compile: bool
    cuda_graphs: bool | None
    num_workers: int | None

    # What is written, and when.
    output_dir: str | None
    eval_period: int | None
    log_period: int
    loggers: tuple[str, ...]
    log_images: bool
    checkpoint_period: int | None
    checkpoint_minutes: float | None
    checkpoints_kept: int

    def __post_init__(self) -> None:
        if self.max_iter is None and self.epochs is None and self.hours is None:
            raise ConfigError("The run has no length: set train.epochs, train.max_iter or train.hours.")
        if self.early_stopping and self.eval_period == 0:
            raise ConfigError("train.early_stopping counts evaluations, and train.eval_period=0 leaves only the last.")

    @classmethod
    def of(cls, config: DictConfig) -> "Settings":
        """Read and check the keys. A job has the result as `settings`, so only `Draft.check` calls this."""
        read = partial(_read, config)
        read("optimizer.lr", NonNegativeFloat)
        ema_decay, ema_device = _average(config)
        optimizer_state, offload_gradients = _optimizer_placement(config)
        return cls(
            total_batch_size=read("dataloader.train.total_batch_size", FROM_1),
            one_shape=read("dataloader.train.one_shape", bool, if_none=False),
            limit_empty_tiles=read("dataloader.train.limit_empty_tiles", bool, if_none=False),
            max_iter=read("train.max_iter", FROM_1 | None),
            epochs=read("train.epochs", PositiveFloat | None),
            hours=read("train.hours", HOURS | None),
            image_size=read("train.image_size", IMAGE_SIZE | None),
            tile_size=checked(TILE_SIZE, config.train.tile_size or None, "train.tile_size"),
            freeze_blocks=read("train.freeze_blocks", FROM_0),
            clip_grad_norm=read("train.clip_grad_norm", NonNegativeFloat | None) or None,
            seed=read("train.seed", FROM_0),
            init_checkpoint=str(config.train.init_checkpoint or "none"),
            ema_decay=ema_decay,
            early_stopping=read("train.early_stopping", FROM_0 | None) or None,
            device=read("train.device", DEVICE) or "auto",
            gpu=str(config.train.gpu or "auto"),
            amp=read("train.amp.enabled", AUTO | bool),
            amp_dtype=read("train.amp.dtype", Literal["auto", "bf16", "fp16"]),
            micro_batch_size=read("train.micro_batch_size", AUTO | FROM_1),
            checkpointing=_checkpointing(config),
            optimizer_state=optimizer_state,
            offload_gradients=offload_gradients,
            attention=read("train.attention", Attention) or "auto",
            memory_limit_bytes=_memory_limit_bytes(config),
            ema_device=ema_device,
            shard_optimizer=read("train.shard_optimizer", bool, if_none=False),
            compile=read("train.compile", bool, if_none=False),
            cuda_graphs=read("train.cuda_graphs", AUTO | bool),
            num_workers=read("dataloader.train.num_workers", AUTO | FROM_0),
            output_dir=_output_dir(config),
            eval_period=read("train.eval_period", AUTO | FROM_0),
            log_period=read("train.log_period", FROM_1),
            loggers=tuple(checked(LOGGER, name, "train.loggers") for name in logger_names(config.train.loggers)),
            log_images=read("train.log_images", bool, if_none=False),
            checkpoint_period=read("train.checkpointer.period", AUTO | FROM_0),
            checkpoint_minutes=read("train.checkpointer.minutes", NonNegativeFloat | None) or None,
            checkpoints_kept=read("train.checkpointer.max_to_keep", FROM_1),
        )


def logger_names(value: Any) -> list[str]:
    """Read `train.loggers`, which is a list of names, one name, or several with commas between them."""
    if not value:
        return []
    is_list = isinstance(value, list) or OmegaConf.is_list(value)
    typed = value if is_list else str(value).split(",")
    names = [str(name).strip().lower() for name in typed]
    return [name for name in dict.fromkeys(names) if name != "none"]


def _read(config: DictConfig, key: str, kind: Any, if_none: Any = None) -> Any:
    """Return a key's checked value, and None for the word `auto`."""
    value = OmegaConf.select(config, key)
    if value is None:
        value = if_none
    accepted = checked(kind, value, key)
    if isinstance(accepted, int) and accepted > LARGEST_WHOLE_NUMBER:
        raise ConfigError(f"{key} is {value}, which is too large.")
    return None if accepted == "auto" else accepted


def _average(config: DictConfig) -> tuple[float | None, str | None]:
    """Return the decay and the device of the weights' moving average; None for both if it is off."""
    if not _read(config, "train.ema.enabled", bool, if_none=False):
        _read(config, "train.ema.decay", DECAY | None)
        return None, None
    return _read(config, "train.ema.decay", DECAY), _read(config, "train.ema.device", Literal["auto", "cuda", "cpu"])


def _optimizer_placement(config: DictConfig) -> tuple[OptimizerState | None, bool | None]:
    state = _read(config, "train.optimizer_state", Literal["auto", "fp32", "host", "8bit"])
    offload_gradients = _read(config, "train.offload_gradients", AUTO | bool)
    if not offload_gradients:
        return state, offload_gradients
    if state not in (None, "host"):
        raise ConfigError(f"train.offload_gradients=True needs train.optimizer_state=host, and that is {state}.")
    return "host", True


def _checkpointing(config: DictConfig) -> int | str | None:
    if not config.train.checkpointing or config.train.checkpointing == "none":
        return 0
    return _read(config, "train.checkpointing", Literal["auto", "none", "full"] | FROM_0)


def _memory_limit_bytes(config: DictConfig) -> int | None:
    limit = config.train.memory_limit
    return None if limit is None else parse_size(str(limit))


def _output_dir(config: DictConfig) -> str | None:
    folder = config.train.output_dir
    return None if folder in (None, "", "auto") else str(folder)
