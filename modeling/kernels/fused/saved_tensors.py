"""What the parts of a block hand from the forward pass to the backward pass."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Tape:
    """Each part appends to `kept` on the way forward, and on the way back pops the same and notes its gradients."""

    kept: list[Any] = field(default_factory=list)
    goes_back: bool = True
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)  # by parameter
