"""What ViTDet needs to know about a backbone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.inputs import PIXEL_MEAN, PIXEL_STD
from memdet.models.pretrained.by_name import load_by_name
from memdet.models.pretrained.sources import Pretrained
from memdet.models.recomputing import find_blocks, is_trained


class Backbone(nn.Module, ABC):
    """A network that turns images into feature maps. A subclass needs `strides`, `channels` and `forward`.

    It gives either four maps, at strides 4, 8, 16 and 32, or one at stride 16. Its constructor takes no arguments.
    """

    strides: Sequence[int]  # of its maps, in pixels
    channels: Sequence[int]  # of each map
    traces_any_shape = False  # whether one ONNX graph can serve images of every size, as for plain convolutions
    # What normalises red, green and blue for it, on the scale of 0 to 255.
    pixel_mean: ClassVar[Sequence[float]] = PIXEL_MEAN
    pixel_std: ClassVar[Sequence[float]] = PIXEL_STD

    @abstractmethod
    def forward(self, pixels: Tensor, execution: Execution, seeds: Sequence[int] = ()) -> list[Tensor]:
        """Map normalised images, (B, 3, H, W), to one (B, channels, H / stride, W / stride) map for each stride.

        H and W are multiples of 32. In training, `seeds` has a number for each image, to draw random numbers from.
        """

    def blocks(self) -> list[str]:
        """Name the submodules that are recomputed, frozen and given a learning rate as one, from first to last."""
        return find_blocks(self)

    def recomputable(self) -> list[str]:
        """A frozen block keeps nothing for the backward pass anyway."""
        return [name for name in self.blocks() if is_trained(self.get_submodule(name))]

    def depth_of(self, parameter_name: str) -> int:
        """Return 0 for what precedes the first block, and 1 + its index for a block."""
        return self._depths[parameter_name]

    def no_weight_decay(self) -> set[str]:
        """Name the parameters that do not decay, besides those of the norms."""
        return set()

    def load_pretrained(self, source: Pretrained | None) -> list[str]:
        """Load a file's weights, or for None the backbone's own published ones. Return notes for the user."""
        if source is None:
            return ["The backbone keeps the weights that its constructor gave it."]
        return load_by_name(self, source, source.classes or (), may_reset=True)

    @cached_property
    def _depths(self) -> dict[str, int]:
        """A layer between two blocks, such as one that halves the resolution, counts as part of the second."""
        blocks = self.blocks()
        depths = {}
        blocks_met = 0
        for name, _ in self.named_parameters():
            within = [index for index, block in enumerate(blocks) if name.startswith(f"{block}.")]
            if within:
                blocks_met = within[0] + 1
                depths[name] = blocks_met
            elif blocks_met == 0:
                depths[name] = 0
            else:
                depths[name] = min(blocks_met + 1, len(blocks))
        return depths
