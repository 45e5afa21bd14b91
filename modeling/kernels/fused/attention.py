"""The middle of the attention branch: from queries, keys and values side by side to what the queries find."""

from dataclasses import dataclass

import torch
from torch import Tensor

from inkgpt.modeling.kernels.cpu.blockwise_attention import Span, attend, attend_backward
from inkgpt.modeling.kernels.cpu.elementwise_fusion import fusable
from inkgpt.modeling.kernels.fused.norm import Norm
from inkgpt.modeling.kernels.fused.saved_tensors import Tape
from inkgpt.modeling.layers_inkgpt import Rotation, rotate


@dataclass
class Attention:
    heads: tuple[int, int, int]  # of queries, keys and values
    norms: tuple[Norm, Norm] | None  # of queries and keys
    rotation: Rotation | None  # [tokens, 1, head_dim]
    spans: list[Span]
    scale: float

    def forward(self, wide: Tensor, tape: Tape) -> Tensor:
        query, key, value = wide.view(len(wide), sum(self.heads), -1).split_with_sizes(self.heads, dim=1)
        if self.norms:
            query, key = self.norms[0].forward(query, tape), self.norms[1].forward(key, tape)
        if self.rotation:
            query, key = turn(query, key, *self.rotation)
        found = attend(query, key, value, self.spans, self.scale, tape.kept if tape.goes_back else None).flatten(1)
        tape.kept.append(found)
        return found

    def backward(self, grad: Tensor, tape: Tape) -> tuple[Tensor, Tensor]:
        """The output again, and the input's gradient."""
        found = tape.kept.pop()
        query, key, value = attend_backward(grad.view(len(grad), self.heads[0], -1), self.spans, self.scale, tape.kept)
        if self.rotation:
            cos, sin = self.rotation
            query, key = turn(query, key, cos, -sin)
        if self.norms:
            key, query = self.norms[1].backward(key, tape)[1], self.norms[0].backward(query, tape)[1]
        return found, torch.cat((query, key, value), dim=1).flatten(1)


@fusable
def turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rotate(query, (cos, sin)), rotate(key, (cos, sin))
