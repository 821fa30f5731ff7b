"""Predicting, choosing and limiting memory."""
