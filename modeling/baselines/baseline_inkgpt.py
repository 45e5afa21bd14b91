"""What makes a classic model a causal language model of transformers. This file is copied into every saved one."""

import inspect
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple


@strict
class BaselineConfig(PreTrainedConfig):
    vocab_size: int = 4096
    num_hidden_layers: int = 1
    max_position_embeddings: int = 1024  # not a limit of the models: it sizes the windows of scoring and generation
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        """Save the model's code too, so that it loads where InkGPT is not installed."""
        folder, own_file, name = Path(save_directory), Path(inspect.getfile(type(self))), type(self).__name__
        folder.mkdir(parents=True, exist_ok=True)
        for source in (Path(__file__), own_file):
            shutil.copyfile(source, folder / source.name)
        classes = {"AutoConfig": name, "AutoModelForCausalLM": name.replace("Config", "ForCausalLM")}
        self.auto_map = {auto: f"{own_file.stem}.{own}" for auto, own in classes.items()}
        super().save_pretrained(save_directory, **kwargs)


class BaselineForCausalLM(PreTrainedModel, GenerationMixin):
    """A subclass gives `states` and `predict`. There is no cache: each new token reads the whole text again."""

    def states(self, input_ids: Tensor) -> Tensor:
        """[batch, length, ...]: what the model knows after each token. Any padding is on the right."""
        raise NotImplementedError

    def predict(self, states: Tensor) -> Tensor:
        """[tokens, ...] → logits [tokens, vocabulary]"""
        raise NotImplementedError

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        output_hidden_states: bool | None = None,
        read_out: Callable[[nn.Module, Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`read_out(lm_head, the real tokens' states as one row)` replaces the logits."""
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        order = (~real).byte().argsort(stable=True)  # each row's real tokens, and then its padding
        rows = torch.arange(len(input_ids), device=input_ids.device)[:, None]
        states = self.states(input_ids[rows, order])
        if not real.all():
            states = states[rows, order.argsort()]
        if read_out is not None:
            return CausalLMOutputWithPast(logits=read_out(self.get_output_embeddings(), states[real][None]))
        kept = states[:, -logits_to_keep:]
        logits = self.predict(kept.flatten(0, 1)).unflatten(0, kept.shape[:2])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, hidden_states=(states,) if output_hidden_states else None)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": attention_mask, "logits_to_keep": 1}
