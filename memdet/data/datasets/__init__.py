"""Datasets by path or by name, the choice of their classes, and joining them."""
