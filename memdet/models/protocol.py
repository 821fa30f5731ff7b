"""What the rest of memdet knows about a model.

`Trainable` is what the training step and the planner need. `DetectionModel` adds what it takes to predict, and to store
and open a run. memdet's own families and users' models derive from it alike.
"""

import inspect
import math
from abc import ABC, ABCMeta, abstractmethod
from collections.abc import Collection, Hashable, Mapping, MutableMapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from memdet.errors import InputError
from memdet.execution import DeviceProfile, Execution
from memdet.models.inputs import normalised_batch, padded_sample
from memdet.models.pretrained.by_name import load_by_name
from memdet.models.pretrained.sources import Pretrained
from memdet.models.recomputing import CurrentPass, batch_norms, outside_pass
from memdet.models.spec import Spec
from memdet.structures import Instances, Sample
from memdet.units import round_up

DETECTION_MARGIN = 1.25  # detections allowed per object of the densest image
# What memdet needs to know of every model, with the values that hold where a config is silent.
COMMON_ARGUMENTS = {"num_classes": 80, "image_size": 640, "max_detections": 100}
NORMS = (nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._BatchNorm)


@dataclass(frozen=True)
class DataProfile:
    """What a model may want to know of the training data."""

    most_objects: int  # in one image
    object_sides: Collection[float] = ()  # the root of each object's area, over its image's longer side


class Trainable(nn.Module, ABC):
    """What the training step and the planner need. The caller opens autocast; the model moves inputs to its device."""

    # What to advise when no memory setting is enough.
    training_levers = "lower train.image_size, raise train.freeze_blocks, or take a smaller preset"
    evaluation_levers = "Lower model.max_detections or train.image_size, or take a smaller preset"

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def has_outside_code(self) -> bool:
        """Whether some of its code is not memdet's, and so may read values, draw random numbers or use BatchNorm."""
        return True

    @abstractmethod
    def recomputable(self) -> list[str]:
        """Name the parts that `Execution.recompute` can hold, in the order in which to give them up."""

    @abstractmethod
    def batch_key(self, sample: Any) -> Hashable:
        """Samples with equal keys can share a forward pass without changing each other's result."""

    @abstractmethod
    def normalisers(self, samples: Sequence[Any]) -> list[float]:
        """Return these samples' share of what the losses are divided by. Shares add up over a step and over GPUs."""

    @abstractmethod
    def losses(self, samples: Sequence[Any], normalisers: Sequence[float], execution: Execution) -> dict[str, Tensor]:
        """Return the share of the step's weighted losses that is due to these samples, which have one `batch_key`."""

    def pass_losses(
        self, samples: Sequence[Any], normalisers: Sequence[float], execution: Execution
    ) -> dict[str, Tensor]:
        """The training step calls `losses` through this, which does whatever has to surround it."""
        return self.losses(samples, normalisers, execution)

    def running_statistics(self) -> list[Tensor]:
        """Return the tensors that a forward pass changes in place. A step that is redone gets them back."""
        return []

    def static_module(self) -> nn.Module | None:
        """Return the module whose weights are used within `Execution.static`, and nowhere else, if there is one."""
        return None

    def half_modules(self) -> list[nn.Module]:
        """Return modules whose own weights are only ever used in half precision, so that they can be cast together."""
        return []

    def checked_target(self, target: DeviceProfile) -> DeviceProfile:
        """Try the target's kernels on this model's device, and return it with a fallback where one fails."""
        return target


def autocast_layers(model: nn.Module, but: Collection[nn.Module] = ()) -> list[nn.Module]:
    """Return the model's linear layers and convolutions, whose weights autocast casts, but for those within `but`."""
    excluded = {inner for module in but for inner in module.modules()}
    kinds = nn.Linear, nn.Conv2d, nn.ConvTranspose2d
    return [module for module in model.modules() if isinstance(module, kinds) and module not in excluded]


class _RecordsArguments(ABCMeta):
    """Notes what a model is built with, so that its constructor has nothing to pass on or to store."""

    def __call__(cls, *positional: Any, **keywords: Any) -> Any:
        model_class: Any = cls
        model = model_class.__new__(model_class)
        signature = inspect.signature(model.__init__)
        rest = next((name for name, each in signature.parameters.items() if each.kind is each.VAR_KEYWORD), None)

        # A constructor need not take those of the common arguments that it has no use for.
        arguments: dict[str, Any] = dict(COMMON_ARGUMENTS)
        for name in COMMON_ARGUMENTS:
            if name in keywords and name not in signature.parameters and rest is None:
                arguments[name] = keywords.pop(name)
        try:
            bound = signature.bind(*positional, **keywords)
        except TypeError as error:
            raise TypeError(f"{cls.__name__}() {error}") from None
        bound.apply_defaults()
        arguments |= bound.arguments
        if rest is not None:
            arguments |= arguments.pop(rest)

        vars(model)["_arguments"] = arguments  # nn.Module takes no attribute before its own constructor has run
        model.__init__(*positional, **keywords)
        return model


class DetectionModel(Trainable, metaclass=_RecordsArguments):
    """The base class of a detector. A subclass needs `losses` and `detect`, and every other member has a default.

    Its constructor takes plain data: numbers, text, switches and lists. Of `num_classes`, `image_size` and
    `max_detections`, it is given those that it names. docs/own-models.md has examples.
    """

    # Set by each of memdet's own families, and inherited by a subclass of one.
    family: ClassVar[str] = ""  # its name in `memdet.models.FAMILIES`
    spec_type: ClassVar[type[Spec] | None] = None  # the types and defaults of its arguments
    has_vit: ClassVar[bool] = True  # if not, the argument `depth` says nothing of the backbone and its frozen blocks

    # The arguments that a resumed run may change, since the weights keep their meaning.
    free_on_resume: ClassVar[Set[str]] = frozenset({"image_size", "max_detections", "coco_weights", "backbone_weights"})
    size_multiple: ClassVar[int] = 32  # by default, both sides of every image are a multiple of this
    # Whether prediction blurs an image before shrinking it, as training does. Others' weights may turn this off.
    antialias: bool = True

    _arguments: dict[str, Any]

    def __init__(self, **arguments: Any) -> None:
        """What a subclass passes on here, as it need not, goes into `arguments`."""
        super().__init__()
        self._arguments |= arguments
        self._frozen_norms: tuple[str, ...] = ()
        self._current_pass = CurrentPass()

    # What a subclass must write.

    @abstractmethod
    def losses(
        self, samples: Sequence[Sample], normalisers: Sequence[float], execution: Execution
    ) -> dict[str, Tensor]:
        """Return the losses of one pass, by name. They are added up, and so are the passes of a step.

        So sum each loss over these samples, and divide it by one of the `normalisers`, which are totals over the whole
        step. By default there is one, the step's number of images. The samples are on the host.
        """

    @abstractmethod
    def detect(self, images: Sequence[Tensor], execution: Execution) -> list[Instances]:
        """Find the objects in resized (3, height, width) uint8 RGB images. The result may stay on the device."""

    # Its arguments.

    @property
    def arguments(self) -> dict[str, Any]:
        """What the model was built with. That includes `num_classes`, `image_size` and `max_detections`."""
        return dict(self._arguments)

    @property
    def predicts_masks(self) -> bool:
        """Whether samples should come with masks, and `detect` returns some."""
        return bool(self.arguments.get("masks"))

    @property
    def has_outside_code(self) -> bool:
        return not (self.family and type(self).__module__.startswith("memdet."))

    @classmethod
    def adapt_to(cls, data: DataProfile, arguments: MutableMapping[str, Any], chosen: Set[str]) -> list[str]:
        """Change the `arguments` that follow from the data, but not those `chosen` by the user, and return notes."""
        if "max_detections" in chosen or data.most_objects <= arguments.get("max_detections", math.inf):
            return []
        arguments["max_detections"] = math.ceil(DETECTION_MARGIN * data.most_objects)
        return [
            f"The densest image or tile has {data.most_objects} objects, so up to {arguments['max_detections']} are "
            "detected and scored in each (model.max_detections)."
        ]

    def warnings_for(self, most_objects: int) -> list[str]:
        """Say what this model cannot do on data whose densest image has so many objects."""
        return []

    # Its inputs.

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width to which an image is resized for `detect`."""
        scale = self.arguments["image_size"] / max(height, width)
        rows = max(round(height * scale / self.size_multiple), 1)
        columns = max(round(width * scale / self.size_multiple), 1)
        return rows * self.size_multiple, columns * self.size_multiple

    def largest_input(self) -> tuple[int, int]:
        """Return the height and width of the costliest image that `input_size` can give."""
        return self.input_size(1, 1)

    def batch_key(self, sample: Sample) -> Hashable:
        """Samples with equal keys share a pass. By default the key is a size, to which their images are then padded."""
        return self._padded_sample_size(sample)

    def pixels(self, images: Sequence[Tensor]) -> Tensor:
        """Return uint8 images as one batch on the model's device, (B, 3, H, W), with ImageNet's normalisation."""
        height = max(image.shape[1] for image in images)
        width = max(image.shape[2] for image in images)
        return normalised_batch(images, (height, width), next(self.parameters()))

    def _padded_sample_size(self, sample: Sample) -> tuple[int, int]:
        height, width = sample.canvas or sample.size
        return round_up(height, self.size_multiple), round_up(width, self.size_multiple)

    # Training.

    def normalisers(self, samples: Sequence[Sample]) -> list[float]:
        return [len(samples)]

    def recomputable(self) -> list[str]:
        """Name the parts that a plan may recompute in backward, in the order in which to give them up.

        A part is a submodule, by the name that `named_modules` gives it, or a name that is passed to `Execution.run`.
        """
        return []

    def pass_losses(
        self, samples: Sequence[Sample], normalisers: Sequence[float], execution: Execution
    ) -> dict[str, Tensor]:
        if not self.has_outside_code:
            return self.losses(samples, normalisers, execution)
        if type(self).batch_key is DetectionModel.batch_key:
            samples = [padded_sample(sample, self._padded_sample_size(sample)) for sample in samples]
        with outside_pass(self, self._current_pass, execution, samples[0].seed) as repeating:
            losses = self.losses(samples, normalisers, repeating)
        return self._as_scalars(losses)

    def _as_scalars(self, losses: Any) -> dict[str, Tensor]:
        """Refuse what a user's `losses` may get wrong, before it becomes an obscure error in the step."""
        expected = f"{type(self).__name__}.losses must return a dict of tensors that each hold one number"
        if not isinstance(losses, Mapping) or not losses:
            raise InputError(f'{expected}, such as {{"loss_box": loss}}. It returned {losses!r:.80}.')
        for name, loss in losses.items():
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise InputError(f"{expected}, and its '{name}' is {loss!r:.80}.")
        return {name: loss.reshape(()) for name, loss in losses.items()}

    def depth_of(self, parameter_name: str) -> int | None:
        """Return 0 for the backbone's first layers, 1 + its index for one of its blocks, and None for all that follows.

        `train.freeze_blocks` and the backbone's learning rates go by this.
        """
        return None

    def no_weight_decay(self) -> set[str]:
        """Name the parameters that do not decay: the norms', to which a family adds its positions and tokens."""
        names = set()
        for prefix, module in self.named_modules():
            if isinstance(module, NORMS):
                names |= {name for name, _ in module.named_parameters(prefix)}
        return names

    def freeze_norms(self, names: Sequence[str]) -> None:
        """Let these BatchNorm layers use their stored statistics in training too. Their weights still learn."""
        self._frozen_norms = tuple(names)
        self.train(self.training)

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        for name in self._frozen_norms:
            self.get_submodule(name).eval()
        return self

    def running_statistics(self) -> list[Tensor]:
        if not self.has_outside_code:
            return []
        statistics: list[Tensor] = []
        for norm in batch_norms(self):
            if norm.training:
                statistics += norm.buffers()
        return statistics

    def load_pretrained(self, source: str | Pretrained, classes: Sequence[str], may_reset: bool = True) -> list[str]:
        """Load `coco`, `backbone`, a Hub id, a file or a folder, and return notes for the user.

        With `may_reset`, as for fine-tuning, what the weights lack keeps its fresh values. Without, that is an error.
        By default, each tensor is taken from the one of the same name and shape.
        """
        return load_by_name(self, source, classes, may_reset)
