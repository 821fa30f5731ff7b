"""Lazy configs, overrides and presets."""

from memdet.config.defaults import auto
from memdet.config.files import load_config
from memdet.config.lazy import LazyCall, instantiate
from memdet.config.presets import PRESETS, load_preset
from memdet.models.registry import register_model

__all__ = ["PRESETS", "LazyCall", "auto", "instantiate", "load_config", "load_preset", "register_model"]
