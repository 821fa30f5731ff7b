"""What the rest of memdet knows about a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, MutableMapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from memdet.execution import DeviceProfile, Execution
from memdet.models.pretrained.sources import Pretrained
from memdet.structures import Instances

DETECTION_MARGIN = 1.25  # detections allowed per object of the densest image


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
    exact = {inner for module in but for inner in module.modules()}
    kinds = nn.Linear, nn.Conv2d, nn.ConvTranspose2d
    return [module for module in model.modules() if isinstance(module, kinds) and module not in exact]


class DetectionModel(Trainable):
    """A model of one of memdet's own families."""

    family: ClassVar[str]  # its name in `memdet.models.FAMILIES`
    has_vit: ClassVar[bool] = True  # if not, `depth` says nothing of the backbone and its frozen blocks
    # The arguments that a resumed run may change, since the weights keep their meaning.
    free_on_resume: ClassVar[Set[str]] = frozenset({"image_size", "max_detections", "coco_weights", "backbone_weights"})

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

    @property
    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """Plain data from which `memdet.models.build_model` makes this model again.

        Every family has `num_classes`, `image_size` and `max_detections`; one that can predict masks has `masks`.
        """

    @property
    @abstractmethod
    def predicts_masks(self) -> bool: ...

    @abstractmethod
    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width to which an image is resized for `detect`."""

    @abstractmethod
    def largest_input(self) -> tuple[int, int]:
        """Return the height and width of the costliest image that `input_size` can give."""

    @abstractmethod
    def detect(self, images: Sequence[Tensor], execution: Execution) -> list[Instances]:
        """Find the objects in resized (3, height, width) uint8 RGB images. The result stays on the model's device."""

    @abstractmethod
    def depth_of(self, parameter_name: str) -> int | None:
        """Return 0 for the embeddings, 1 + its index for a ViT block, and None for what follows the blocks."""

    def no_weight_decay(self) -> set[str]:
        """Name the parameters that do not decay: the norms', to which a family adds its positions and tokens."""
        norms = {name: module for name, module in self.named_modules() if isinstance(module, nn.LayerNorm)}
        return {name for prefix, norm in norms.items() for name, _ in norm.named_parameters(prefix)}

    def warnings_for(self, most_objects: int) -> list[str]:
        """Say what this model cannot do on data whose densest image has so many objects."""
        return []

    @abstractmethod
    def load_pretrained(self, source: str | Pretrained, classes: Sequence[str], may_reset: bool = True) -> list[str]:
        """Load `coco`, `backbone`, a Hub id, a file or a folder, and return notes for the user.

        Class layers that know all of `classes` are kept. With `may_reset`, as for fine-tuning, what the weights lack
        starts from random values; without, that is an error.
        """
