"""Choosing the fastest settings with which a job fits a card, and saying what they will cost.

`driver.py` is the way in. `costs.py` traces the job's real training step, `search.py` finds settings that fit,
`fastest.py` chooses among them by the time that `timer.py` predicts, and `plan.py` describes the result.
"""
