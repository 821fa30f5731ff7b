"""One training image with its labels."""

from __future__ import annotations

from dataclasses import dataclass, replace

from memdet.structures.arrays import Array, Size
from memdet.structures.instances import Instances


@dataclass(frozen=True)
class Sample:
    """One augmented training image, on the host. It is not padded: models do that.

    Augmentations work on NumPy arrays, so that loader workers have no need of torch. A model is given tensors.
    """

    image: Array  # (3, height, width) uint8 RGB
    instances: Instances  # float32, in this image's pixels. No box is empty, and any masks are CropMasks.
    seed: int = 0  # every random draw that a model makes for this image comes from here
    file_name: str = ""
    # (M, 4) boxes. What lies mostly inside one, and matches no object, is taught neither as object nor as background.
    ignored: Array = None
    # A height and width that hold all of its step's images. A model that pads at all pads to this, in any pass.
    canvas: Size | None = None

    @property
    def size(self) -> Size:
        """The image's height and width."""
        return self.image.shape[1], self.image.shape[2]

    def to_tensors(self) -> Sample:
        """Return a sample of NumPy arrays as one of tensors."""
        import torch

        image = torch.from_numpy(self.image)
        instances = self.instances.map_arrays(torch.from_numpy)
        ignored = None if self.ignored is None else torch.from_numpy(self.ignored)
        return replace(self, image=image, instances=instances, ignored=ignored)
