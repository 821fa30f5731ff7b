"""Predicting a run's memory, and holding the run under a limit.

`trace/` records what a piece of PyTorch code allocates and launches, without doing its arithmetic. `footprint.py`
replays such recordings through `allocator.py`, a model of PyTorch's CUDA allocator, to find the peaks.
"""
