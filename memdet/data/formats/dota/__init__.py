"""DOTA: one text file for each image, with four corners in pixels and a class in each row."""
