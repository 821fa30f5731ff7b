"""Turning a config, as someone wrote it, into a draft that has every key."""

from omegaconf import DictConfig, OmegaConf

from memdet.config import detectron2
from memdet.config.defaults import auto, built_in_spec, model_defaults
from memdet.config.draft import Draft
from memdet.config.failures import detectron2_failure
from memdet.config.files import configs_folder, load_config
from memdet.config.lazy import TARGET, LazyCall, arguments_of, as_config, target_of
from memdet.config.overrides import refuse_unknown_keys
from memdet.config.registered import complete_own_model
from memdet.config.selection import SECTIONS, PathOrName
from memdet.data.augmentation.base import FILLED_BY_A_JOB, OPTIONAL_KEYS, BaseAugmentation
from memdet.errors import ConfigError
from memdet.models.protocol import DetectionModel

# The sections that are no lazy calls, and the files under configs/common/ that list their keys.
PLAIN_SECTIONS = {"train": "train.py", "dataloader": "data.py"}


def draft_of(name: str, config: DictConfig, source: PathOrName, is_record: bool = False) -> Draft:
    """Give `config`, in place, the keys that it leaves out. `source` is what messages call it.

    A run's record (`is_record`) gets no new arguments for its model: one that it lacks keeps the model's default.
    """
    _require_sections(config, source)
    defaults = plain_defaults()
    if _is_for_detectron2(config, source):
        detectron2.require_calls(config, source)
        changes = detectron2.in_our_terms(config, defaults)
        _fill(config, detectron2.own_defaults(defaults))
        draft = Draft(name, config, is_detectron2=True)
        draft.apply(changes)
        return draft

    if OmegaConf.select(config, f"dataloader.train.{TARGET}"):
        raise ConfigError(f"{source}: memdet's models use its own loader. Name detectron2's dataset with --data.")
    refuse_unknown_keys(config, defaults, source)
    _fill(config, defaults)
    _complete_augmentation(config.dataloader.train)
    if not is_record:
        _complete_model(config.model)
    return Draft(name, config, is_detectron2=False)


def _require_sections(config: DictConfig, source: PathOrName) -> None:
    missing = [name for name in SECTIONS if name not in config]
    if missing:
        raise ConfigError(f"{source} does not define {', '.join(missing)}. A config has {', '.join(SECTIONS)}.")


def _is_for_detectron2(config: DictConfig, source: PathOrName) -> bool:
    try:
        model = target_of(config.model)
    except (ImportError, AttributeError, ValueError) as error:
        cause = detectron2_failure(error) or f"`model` cannot be found: {error}"
        raise ConfigError(f"{source}: {cause}") from error
    is_ours = isinstance(model, type) and issubclass(model, DetectionModel)
    return not is_ours


def plain_defaults() -> DictConfig:
    """Return `train` and `dataloader` with every key at its default."""
    common = configs_folder() / "common"
    return as_config({section: load_config(common / file)[section] for section, file in PLAIN_SECTIONS.items()})


def _fill(group: DictConfig, defaults: DictConfig) -> None:
    for key, default in defaults.items():
        if key not in list(group):
            group[key] = default
        elif OmegaConf.is_dict(default) and OmegaConf.is_dict(group[key]):
            _fill(group[key], default)


def _complete_augmentation(loader: DictConfig) -> None:
    """Name every key of one of memdet's augmentations that an override may set, or that the classes decide."""
    given = loader.augmentation
    if not isinstance(given, DictConfig):
        return
    kind = target_of(given) or OmegaConf.get_type(given)
    if not (isinstance(kind, type) and issubclass(kind, BaseAugmentation)):
        return

    if TARGET not in given:  # it was given as an object, which omegaconf has taken apart into its fields
        arguments = {str(name): given[name] for name in given if name not in FILLED_BY_A_JOB}
        loader.augmentation = None  # omegaconf would otherwise insist on the object's type
        loader.augmentation = LazyCall(kind)(**arguments)

    call = loader.augmentation
    for name, default in arguments_of(call).items():
        if name in OPTIONAL_KEYS and name not in call:
            call[name] = default


def _complete_model(model: DictConfig) -> None:
    """An argument that follows the data does so too if the config leaves it out."""
    model_class = target_of(model)
    if built_in_spec(model_class) is None:
        complete_own_model(model)
        return
    for name, default in model_defaults(model_class).items():
        if name not in model:
            model[name] = auto(default)
