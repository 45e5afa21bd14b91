"""Fast text generation."""

from inkgpt.modeling.inference.engine import Engine

__all__ = ["Engine"]
