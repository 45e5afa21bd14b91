"""InkGPT. Importing it registers its classes with the Auto classes of transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from inkgpt.modeling import (
        InkGPTConfig,
        InkGPTForCausalLM,
        InkGPTForSequenceClassification,
        InkGPTForTokenClassification,
        InkGPTModel,
        optimize_model,
    )

__version__ = "0.1.0"
__all__ = [
    "InkGPTConfig",
    "InkGPTForCausalLM",
    "InkGPTForSequenceClassification",
    "InkGPTForTokenClassification",
    "InkGPTModel",
    "optimize_model",
]

# Registration runs now if transformers is loaded, and otherwise as soon as it is: `inkgpt --help` never pays for it.
register_post_import_hook(lambda _: import_module("inkgpt.modeling"), "transformers")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'inkgpt' has no attribute {name!r}")
    return getattr(import_module("inkgpt.modeling"), name)
