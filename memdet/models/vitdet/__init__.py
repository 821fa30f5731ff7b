"""ViTDet (Li et al. 2022): a plain vision transformer under the heads of Mask R-CNN or Cascade Mask R-CNN.

The parameters have detectron2's names, so its checkpoints load as they are. Start reading at `model.py`. An image
passes through these modules in turn:

    vit.py        the transformer, whose attention is in attention.py
    pyramid.py    five feature maps, made from the transformer's one
    rpn.py        the region proposal network, which proposes boxes that may hold an object
    pooler.py     a small feature map of fixed size for each proposed box, or region of interest (RoI)
    roi_heads.py  a class, a refined box and a mask for each RoI, from the networks in heads.py
    oriented.py   for oriented boxes, how each object lies in its upright box

Shapes are written with these letters:

    B  images in the batch       A  anchors of an image      N  labelled objects of an image, with padding
    C  channels                  P  proposals of an image    K  classes, without the background
    D  channels of one head      R  RoIs                     H, W  height and width

Reading a value from a GPU makes Python wait for it. So the heads keep fixed shapes, and where detectron2 drops a row,
they keep it and mark it as not valid.
"""

from memdet.models.vitdet.export import ViTDetExporter  # importing it registers it
from memdet.models.vitdet.model import ViTDet
from memdet.models.vitdet.spec import ViTDetSpec

__all__ = ["ViTDet", "ViTDetExporter", "ViTDetSpec"]
