"""Datasets: reading, checking, augmenting and batching."""
