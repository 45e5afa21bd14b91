"""A reward or class head for a causal model that transformers has no classifier for, such as Granite or Cohere."""

import functools
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

MODULE = "modeling_classifier"
SOURCE = '''import torch
from {config.__module__} import {config.__name__}
from {base.__module__} import {base.__name__}
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput


class {name}(GenericForSequenceClassification, {base.__name__}):
    config_class = {config.__name__}

    def _initialize_weights(self, module, is_custom_code=False):
        """The layers are stock ones. As custom code, some would not get their non-persistent buffers filled."""
        super()._initialize_weights(module, False)

    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        """Scores each row at its last unmasked token."""
        kwargs |= dict(use_cache=False, return_dict=True)
        hidden = self.model(input_ids=input_ids, attention_mask=attention_mask, **kwargs).last_hidden_state
        last = -1 if attention_mask is None else attention_mask.cumsum(-1).argmax(-1)
        logits = self.score(hidden[torch.arange(len(hidden), device=hidden.device), last])
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits)
'''


def needs_generic_classifier(config: PreTrainedConfig) -> bool:
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return is_causal and type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


@functools.cache
def create_classifier_class(config_class: type) -> Any:
    """It saves its own source, so that the Auto class loads the directory under `trust_remote_code=True`."""
    causal_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    base = next(parent for parent in causal_class.__mro__ if parent.__name__.endswith("PreTrainedModel"))
    name = f"{base.__name__.removesuffix('PreTrainedModel')}ForSequenceClassification"
    source, namespace = SOURCE.format(name=name, base=base, config=config_class), {"__name__": base.__module__}
    exec(source, namespace)

    def save_pretrained(self: Any, save_directory: str | Path, **kwargs: Any) -> None:
        self.config.auto_map = {"AutoModelForSequenceClassification": f"{MODULE}.{name}"}
        PreTrainedModel.save_pretrained(self, save_directory, **kwargs)
        Path(save_directory, f"{MODULE}.py").write_text(source, encoding="utf-8")

    classifier: Any = namespace[name]
    classifier.save_pretrained = save_pretrained
    classifier.key_mapping = {rf"^{causal_class.base_model_prefix}\.": "model."}  # from the language model's names
    return classifier
