"""The feed-forward language model of Bengio et al. (2003), and recurrent ones. Copied into every saved model."""

from collections import OrderedDict

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import initialization

from .baseline_inkgpt import BaselineConfig, BaselineForCausalLM

RECURRENT_LAYERS = {"rnn": nn.RNN, "lstm": nn.LSTM, "gru": nn.GRU}
ARCHITECTURES = ("feedforward", *RECURRENT_LAYERS)


@strict
class NeuralConfig(BaselineConfig):
    model_type = "inkgpt_neural"

    architecture: str = "lstm"
    hidden_size: int = 128  # of a token's vector
    intermediate_size: int = 256  # of the recurrent state, or of the feed-forward layer
    context_tokens: int = 4  # that the feed-forward model sees
    tie_word_embeddings: bool = True

    def validate_choice(self) -> None:
        if self.architecture not in ARCHITECTURES:
            raise ValueError(f"architecture is {self.architecture!r}; it must be one of {', '.join(ARCHITECTURES)}")

    @classmethod
    def like_gpt(cls, architecture: str, depth: int) -> "NeuralConfig":
        """With the token table of a GPT of this depth, and at most about as many other parameters."""
        width = 64 * depth
        inner, layers = (2 * width, max(1, depth // 2)) if architecture in RECURRENT_LAYERS else (2 * depth * width, 1)
        return cls(architecture=architecture, hidden_size=width, intermediate_size=inner, num_hidden_layers=layers)


class FeedForward(nn.Module):
    """The vectors of the last few tokens side by side, through one tanh layer."""

    def __init__(self, config: NeuralConfig) -> None:
        super().__init__()
        self.span = config.context_tokens
        self.layer = nn.Linear(self.span * config.hidden_size, config.intermediate_size)

    def forward(self, vectors: Tensor) -> Tensor:
        padded, length = nn.functional.pad(vectors, (0, 0, self.span - 1, 0)), vectors.shape[1]
        return self.layer(torch.cat([padded[:, start : start + length] for start in range(self.span)], -1)).tanh()


class Recurrent(nn.Module):
    def __init__(self, config: NeuralConfig) -> None:
        super().__init__()
        sizes = config.hidden_size, config.intermediate_size, config.num_hidden_layers
        self.layers = RECURRENT_LAYERS[config.architecture](*sizes, batch_first=True)

    def forward(self, vectors: Tensor) -> Tensor:
        if not vectors.is_cpu or any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
            return self.layers(vectors)[0]
        with torch.autocast("cpu", enabled=False):  # oneDNN has no bfloat16 LSTM for this CPU
            return self.layers(vectors.to(self.layers.weight_ih_l0.dtype))[0]


class NeuralForCausalLM(BaselineForCausalLM):
    """The table, last norm and tied head are the GPT's, so that a comparison shows what lies between them."""

    config: NeuralConfig
    base_model_prefix = "model"
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: NeuralConfig) -> None:
        super().__init__(config)
        parts: OrderedDict[str, nn.Module] = OrderedDict(
            embed_tokens=nn.Embedding(config.vocab_size, config.hidden_size),
            core=Recurrent(config) if config.architecture in RECURRENT_LAYERS else FeedForward(config),
            out_proj=nn.Linear(config.intermediate_size, config.hidden_size),
            norm=nn.LayerNorm(config.hidden_size, bias=False),
        )
        self.model = nn.Sequential(parts)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.RNNBase):  # as torch does; transformers knows only the LSTM
            for weight in module.parameters():
                initialization.uniform_(weight, -(module.hidden_size**-0.5), module.hidden_size**-0.5)

    def states(self, input_ids: Tensor) -> Tensor:
        return self.model(input_ids)

    def predict(self, states: Tensor) -> Tensor:
        return self.lm_head(states)
