"""Scoring, prediction, reports and export."""
