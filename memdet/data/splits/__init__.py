"""Which images train, validate and test, so that the scores are honest."""
