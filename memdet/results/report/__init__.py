"""TensorBoard events, pictures and report.html."""

from memdet.results.report.reporter import Reporter

__all__ = ["Reporter"]
