"""The InkGPT decoder and its three heads. This file is copied into every saved model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, initialization
from transformers.cache_utils import Cache, DynamicCache
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
    TokenClassifierOutput,
)
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from .configuration_inkgpt import InkGPTConfig
from .layers_inkgpt import (
    InkGPTAttention,
    InkGPTDecoderLayer,
    InkGPTRotaryEmbedding,
    InkGPTSinusoidalEmbedding,
    autocast,
    make_norm,
)

# Without this, `**kwargs` would swallow the cache's former name and the cache would be silently ignored.
accept_past_key_values = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
MASK_BUILDERS = {"full_attention": create_causal_mask, "sliding_attention": create_sliding_window_causal_mask}


class InkGPTPreTrainedModel(PreTrainedModel):
    config: InkGPTConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["InkGPTDecoderLayer"]
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True
    _can_record_outputs = {"hidden_states": InkGPTDecoderLayer, "attentions": InkGPTAttention}

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, InkGPTRotaryEmbedding):  # not saved, so `from_pretrained` leaves it empty
            initialization.copy_(module.inv_freq, module.compute_frequencies()[0])


class InkGPTModel(InkGPTPreTrainedModel):
    def __init__(self, config: InkGPTConfig) -> None:
        super().__init__(config)
        positions = config.position_embedding_type
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_positions: nn.Module | None = None
        if positions == "learned":
            self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        elif positions == "sinusoidal":
            self.embed_positions = InkGPTSinusoidalEmbedding(config)
        self.rotary_emb = InkGPTRotaryEmbedding(config) if positions == "rotary" else None
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.layers = nn.ModuleList(InkGPTDecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = make_norm(config) if config.norm_position == "pre" else nn.Identity()
        self.gradient_checkpointing = False
        self.post_init()

    @accept_past_key_values
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Positions follow the mask unless given; where given ones restart at 0, a new document begins."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        embeds = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)

        length = embeds.shape[1]
        padding = attention_mask if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2 else None
        if position_ids is None:
            position_ids = torch.arange(length, device=embeds.device)[None] + cached_length(cache)
            if padding is not None:
                position_ids = (padding.long().cumsum(-1) - 1).clamp(min=0)[:, position_ids[0]]

        same_document = None
        builds_dense_mask = self.config._attn_implementation in ("sdpa", "eager") and attention_mask is padding
        if length > 1 and builds_dense_mask and not torch.compiler.is_compiling():
            real = torch.ones_like(embeds[..., 0], dtype=torch.bool) if padding is None else padding[:, -length:].bool()
            starts = real & (position_ids == 0)  # [batch, length]
            if (starts & (real.cumsum(-1) > 1)).any():
                same_document = within_documents(starts, cache)

        masks: Any = attention_mask  # `generate` prepares a dict by layer type for a static cache
        if not isinstance(masks, dict):
            kinds = {self.get_layer_type(layer) for layer in self.layers}
            arguments = (self.config, embeds, attention_mask, cache)
            masks = {kind: MASK_BUILDERS[kind](*arguments, and_mask_function=same_document) for kind in kinds}

        hidden = embeds
        if self.embed_positions is not None:
            hidden = hidden + self.embed_positions(position_ids).to(hidden.dtype)
        rotation = None
        if self.rotary_emb is not None:
            rotation = tuple(autocast(table.to(hidden.dtype)) for table in self.rotary_emb(position_ids))
        hidden = self.dropout(hidden)
        for layer in self.layers:
            mask = masks[self.get_layer_type(layer)]
            hidden = layer(hidden, rotation=rotation, attention_mask=mask, cache=cache, **kwargs)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden), cache=cache)

    def get_layer_type(self, layer: Any) -> str:
        return "full_attention" if layer.self_attn.sliding_window is None else "sliding_attention"


def cached_length(cache: Cache | None) -> int:
    return 0 if cache is None else cache.get_seq_length()


def within_documents(starts: Tensor, cache: Cache | None) -> Callable[..., Tensor]:
    """A mask function that keeps each query from looking behind the start of its own document."""

    def allowed(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        past = cached_length(cache)
        first = ((torch.arange(starts.shape[1], device=starts.device) + past) * starts).cummax(-1).values
        return key >= first[row, query - past]

    return allowed


class InkGPTForCausalLM(InkGPTPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    _tp_plan = {"lm_head": "colwise_gather_output"}
    _fsdp_plan = {"lm_head": "keep_full_weight"}

    def __init__(self, config: InkGPTConfig) -> None:
        super().__init__(config)
        self.model = InkGPTModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @accept_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        outputs = self.model(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache=use_cache, **kwargs
        )
        hidden = slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep)
        logits = self.lm_head(hidden)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )


def in_float32(head: nn.Linear, hidden: Tensor) -> Tensor:
    """A head's few outputs cost nothing in float32, and bfloat16 would round close scores into ties."""
    with torch.autocast(hidden.device.type, enabled=False):
        return head(hidden.to(head.weight.dtype))


class InkGPTForSequenceClassification(InkGPTPreTrainedModel):
    """The reward head: `num_labels` scores for each sequence, read at its last real token."""

    def __init__(self, config: InkGPTConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = InkGPTModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    @accept_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = False,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
        outputs = self.model(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache=use_cache, **kwargs
        )
        hidden = outputs.last_hidden_state
        real = self.real_tokens(input_ids, attention_mask, hidden)
        pooled = hidden[torch.arange(len(hidden), device=hidden.device), real.cumsum(-1).argmax(-1)]
        logits = in_float32(self.score, pooled) - self.score_offset
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )

    @property
    def score_offset(self) -> float:
        return self.config.score_offset

    def real_tokens(self, input_ids: Tensor | None, attention_mask: Tensor | None, hidden: Tensor) -> Tensor:
        """The mask decides. Without one, the pad id does, unless it also ends turns and so may be real."""
        if attention_mask is not None and attention_mask.ndim == 2:
            return attention_mask[:, -hidden.shape[1] :].long()
        pad, eos = self.config.pad_token_id, self.config.eos_token_id
        if input_ids is None or pad is None or pad in (eos if isinstance(eos, list) else [eos]):
            return torch.ones_like(hidden[..., 0], dtype=torch.long)
        return (input_ids != pad).long()


class InkGPTForTokenClassification(InkGPTPreTrainedModel):
    """The value head: `num_labels` outputs for each token, with no dropout of its own."""

    def __init__(self, config: InkGPTConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = InkGPTModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = False,
        **kwargs: Any,
    ) -> TokenClassifierOutput:
        outputs = self.model(
            input_ids, attention_mask, position_ids, inputs_embeds=inputs_embeds, use_cache=use_cache, **kwargs
        )
        logits = in_float32(self.score, outputs.last_hidden_state)
        loss = None if labels is None else self.loss_function(logits, labels, self.config)
        return TokenClassifierOutput(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, attentions=outputs.attentions
        )
