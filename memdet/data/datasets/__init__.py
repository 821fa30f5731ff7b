"""Datasets by path or by name, and the choice of their classes."""
