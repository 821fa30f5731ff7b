"""ViTDet (Li et al. 2022), with Mask R-CNN or Cascade heads. Its parameters have detectron2's names."""

from memdet.models.vitdet.model import ViTDet
from memdet.models.vitdet.spec import ViTDetSpec

__all__ = ["ViTDet", "ViTDetSpec"]
