"""The containers that pass between the data, the models and the scores.

Nothing here imports torch until a tensor is asked for, because loader workers and `memdet check` run without it.
"""

from memdet.structures.affine import Affine
from memdet.structures.arrays import Array, Size
from memdet.structures.crops import MaskCrop
from memdet.structures.instances import Instances
from memdet.structures.masks import BoxMasks, CropMasks, EncodedMasks, ImageMasks, Masks
from memdet.structures.sample import Sample

__all__ = [
    "Affine",
    "Array",
    "BoxMasks",
    "CropMasks",
    "EncodedMasks",
    "ImageMasks",
    "Instances",
    "MaskCrop",
    "Masks",
    "Sample",
    "Size",
]
