"""YOLO: one text file for each image, and a file that names the classes."""
