"""A reward model or a classifier as a judge. It reads text, so its tokenizer need not be the policy's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from datasets import Dataset
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from inkgpt.modeling.loading import load_model, load_tokenizer
from inkgpt.modeling.scoring import compute_class_logits
from inkgpt.recipes.training.base_model import fingerprint
from inkgpt.recipes.training.batches import micro_batches
from inkgpt.recipes.training.examples import Form, Record, context_limit, encode_reply, form_of

logger = logging.getLogger(__name__)


@dataclass
class RewardModel:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    fingerprint: str
    wanted: tuple[int, ...] = ()  # a classifier's reward is the log-odds of these classes

    @classmethod
    def load(
        cls,
        name: str,
        trust_remote_code: bool = False,
        labels: Sequence[str] | None = None,
        dtype: torch.dtype | str = torch.float32,
    ) -> "RewardModel":
        model = load_model(name, "reward", dtype, trust_remote_code).eval().requires_grad_(False)
        tokenizer = load_tokenizer(name, trust_remote_code)
        wanted = classes_named(labels or ["positive"], model.config, name) if model.config.num_labels > 1 else ()
        return cls(model, tokenizer, fingerprint(model, tokenizer) + "".join(f" {n}" for n in wanted), wanted)

    @property
    def is_ours(self) -> bool:
        return hasattr(self.model.config, "reward_input_form")

    @property
    def form(self) -> Form:
        """How it was trained to read: what it recorded, or else what its tokenizer and head suggest."""
        guess: Form = "chat" if self.tokenizer.chat_template and not self.wanted else "text"
        return getattr(self.model.config, "reward_input_form", guess)

    def form_for(self, prompts: Dataset, policy_tokenizer: PreTrainedTokenizerBase) -> Form:
        """How the policy should be given `prompts`, for this model to judge what it writes."""
        if self.form == "chat" or self.wanted:
            return form_of(prompts, policy_tokenizer)
        if not isinstance(prompts[0]["prompt"], str):
            if not self.is_ours:
                return "chat"
            raise ValueError(
                f"the prompts are conversations, but {self.model.name_or_path} judges plain text. "
                "Give it plain prompts, or train a reward model on conversations."
            )
        if policy_tokenizer.chat_template:
            logger.warning("%s judges plain text, so the policy's chat template is not used.", self.model.name_or_path)
        return "text"

    def encode(self, record: Record, reply: str) -> list[int]:
        limit = context_limit(self.model, self.tokenizer.model_max_length)
        if self.form == "chat" or self.is_ours:
            return encode_reply(self.tokenizer, self.form, record, reply)[-limit:]
        prompt = record["prompt"]
        if isinstance(prompt, str):
            texts = [prompt + reply]
        else:  # a classifier labels the reply; a reward model without a template scores a question and its answer
            texts = [reply] if self.wanted else [prompt[-1]["content"], reply]
        # Trained elsewhere, it expects what its tokenizer adds, such as BERT's [CLS] and [SEP].
        self.tokenizer.truncation_side = "left"
        ids = self.tokenizer.encode(*texts, truncation=True, max_length=limit, split_special_tokens=True)
        return ids or self.tokenizer.encode(" ")

    @torch.no_grad()
    def score(self, records: list[Record], replies: list[str], max_tokens: int) -> list[float]:
        sequences = [self.encode(record, reply) for record, reply in zip(records, replies, strict=True)]
        logits = torch.zeros(len(sequences), self.model.config.num_labels)
        for group in filter(None, micro_batches([len(ids) for ids in sequences], max_tokens, processes=1)):
            logits[group] = compute_class_logits(self.model, [[sequences[index]] for index in group]).cpu()
        if not self.wanted:
            return logits[:, 0].tolist()
        if self.model.config.problem_type == "multi_label_classification":  # each logit is a log-odds already
            return logits[:, self.wanted].amax(1).tolist()
        others = [index for index in range(logits.shape[1]) if index not in self.wanted]
        return (logits[:, self.wanted].logsumexp(1) - logits[:, others].logsumexp(1)).tolist()


def classes_named(labels: Sequence[str], config: PreTrainedConfig, name: str) -> tuple[int, ...]:
    asked = {label.casefold() for label in labels}
    wanted = tuple(index for index, label in sorted(config.id2label.items()) if label.casefold() in asked)
    if not 0 < len(wanted) < config.num_labels:
        known = ", ".join(list(config.id2label.values())[:30])
        raise ValueError(f"{name} is a classifier, with the labels {known}; name some of them with --reward_label")
    return wanted
