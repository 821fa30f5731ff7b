"""The XML of Pascal VOC, labelImg and roLabelImg: one file for each image."""
