"""Lazy configs, overrides and presets."""
