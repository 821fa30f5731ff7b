"""Predicting how long a step takes on a card, from the trace that also predicts its memory.

`cards.py` knows how fast each card is. `pricing.py` gives the time of each traced kernel on one of them, with the
`constants.py` that were fitted to published measurements. `clocks.py` plays the kernels against the host that launches
them, and `estimate.py` turns that into a `TimeEstimate`. Nothing here imports torch.
"""
