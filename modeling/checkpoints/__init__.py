"""To and from the stock transformers classes."""

from inkgpt.modeling.checkpoints.families import NotConvertible, config_from_stock, config_to_stock
from inkgpt.modeling.checkpoints.weights import from_stock, to_stock

__all__ = ["NotConvertible", "config_from_stock", "config_to_stock", "from_stock", "to_stock"]
