"""The switches of the InkGPT decoder. This file is copied into every saved model."""

import shutil
from pathlib import Path
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

AUTO_MAP = {
    "AutoConfig": "configuration_inkgpt.InkGPTConfig",
    "AutoModel": "modeling_inkgpt.InkGPTModel",
    "AutoModelForCausalLM": "modeling_inkgpt.InkGPTForCausalLM",
    "AutoModelForSequenceClassification": "modeling_inkgpt.InkGPTForSequenceClassification",
    "AutoModelForTokenClassification": "modeling_inkgpt.InkGPTForTokenClassification",
}
SWITCHES = {
    "position_embedding_type": ("rotary", "learned", "sinusoidal"),
    "norm_type": ("rms", "layer"),
    "norm_position": ("pre", "post"),
}
# The other kinds change their frequencies with the length of the input, so cached keys would go stale.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@strict
class InkGPTConfig(PreTrainedConfig):
    """The default switches give Qwen3's block, and the default sizes a few million parameters."""

    model_type = "inkgpt"
    keys_to_ignore_at_inference = ["cache"]
    base_model_tp_plan = {
        "layers.*.self_attn.q_proj": "colwise",
        "layers.*.self_attn.k_proj": "colwise",
        "layers.*.self_attn.v_proj": "colwise",
        "layers.*.self_attn.q_norm": "replicated_with_grad_allreduce",
        "layers.*.self_attn.k_norm": "replicated_with_grad_allreduce",
        "layers.*.self_attn.o_proj": "rowwise",
        "layers.*.mlp.gate_proj": "colwise",
        "layers.*.mlp.up_proj": "colwise",
        "layers.*.mlp.down_proj": "rowwise",
    }

    vocab_size: int = 8192
    hidden_size: int = 256
    intermediate_size: int = 768
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    num_key_value_heads: int = 0  # 0: one for each query head
    head_dim: int = 0  # 0: hidden_size / num_attention_heads
    max_position_embeddings: int = 1024

    position_embedding_type: str = "rotary"
    rope_parameters: Any = None  # as in Llama; None: plain rotary with base 10,000
    norm_type: str = "rms"
    norm_position: str = "pre"  # "post" normalises after each residual sum, and has no final norm
    norm_eps: float = 1e-6
    qk_norm: bool = True
    hidden_act: str = "silu"
    gated_mlp: bool = True
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    # A token attends to this many tokens, itself included: in all layers, or in those that `layer_types` marks as
    # sliding_attention. That is an optional keyword and no field, since transformers iterates over it if it exists.
    sliding_window: int | None = None
    tie_word_embeddings: bool = True
    score_offset: float | int = 0.0  # subtracted from a reward model's scores, to centre them

    embedding_dropout: float | int = 0.0
    attention_dropout: float | int = 0.0
    residual_dropout: float | int = 0.0
    initializer_range: float = 0.02
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if kwargs.get("layer_types") is None:
            kwargs.pop("layer_types", None)
        super().__post_init__(**kwargs)

    def validate_switches(self) -> None:
        for name, choices in SWITCHES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}; it must be one of {', '.join(choices)}")
        if (rope_type := (self.rope_parameters or {}).get("rope_type", "default")) not in ROPE_TYPES:
            raise ValueError(f"rope_type is {rope_type!r}; it must be one of {', '.join(ROPE_TYPES)}")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.sliding_window is not None and self.sliding_window < 1:
            raise ValueError(f"sliding_window must be at least 1, got {self.sliding_window}")
        if unknown := set(layer_types := getattr(self, "layer_types", ())) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"layer_types must be full_attention or sliding_attention, got {min(unknown)!r}")
        if "sliding_attention" in layer_types and self.sliding_window is None:
            raise ValueError("layer_types has sliding_attention layers, so sliding_window must be set")

    def get_sliding_window(self, layer_index: int) -> int | None:
        is_full = hasattr(self, "layer_types") and self.layer_types[layer_index] == "full_attention"
        return None if is_full else self.sliding_window

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        """Save the model's code too, so that any copy or checkpoint loads where InkGPT is not installed."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        for source in Path(__file__).parent.glob("*_inkgpt.py"):
            shutil.copyfile(source, folder / source.name)
        self.auto_map = dict(AUTO_MAP)
        super().save_pretrained(save_directory, **kwargs)
