"""The model under evaluation: it scores text and writes replies, whatever its class."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from inkgpt.modeling.inference.engine import Engine, Prompt, checked_device
from inkgpt.modeling.inference.settings import Settings
from inkgpt.modeling.kernels.hardware import pick_device, pick_dtype
from inkgpt.modeling.loading import load_for_inference, load_model, load_tokenizer
from inkgpt.modeling.modeling_inkgpt import InkGPTForCausalLM
from inkgpt.recipes.evaluation.scorer import Request, Scorer, Scores
from inkgpt.tokenizer import encode_prompt, stop_token_ids

logger = logging.getLogger(__name__)

MAX_LENGTH = 2048
BATCH_TOKENS = {"cpu": 1024}
BATCH_TOKENS_ON_ACCELERATORS = 8192
FLOAT32_UP_TO = 50_000_000  # parameters: so small a model is quick either way, and float32 is exact
NEXT_TURN = "\nUser:"


class Subject:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
        max_length: int | None = None,
        batch_tokens: int | None = None,
    ) -> None:
        """An InkGPT model is copied to `dtype` and `device`. Any other is used as and where it is."""
        self.model, self.tokenizer = model.eval(), tokenizer
        # Compiling, left to the engine, would depend on what is cached, and could change a reply between runs.
        self.engine = Engine(model, tokenizer=tokenizer, dtype=dtype, device=device, compile=False)
        self.max_length = min(max_length or MAX_LENGTH, self.engine.context)
        batch_tokens = batch_tokens or BATCH_TOKENS.get(self.engine.precision.device.type, BATCH_TOKENS_ON_ACCELERATORS)
        self.scorer = Scorer(model, self.engine.decoder, batch_tokens)
        self.start_id = encode_prompt(tokenizer, "")[0]  # what a text's first token is predicted from
        self.stop_ids = stop_token_ids(tokenizer, self.engine.generation_config)

    @classmethod
    def load(
        cls,
        name: str | Path,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        trust_remote_code: bool = False,
        **options: Any,
    ) -> "Subject":
        device = checked_device(device or pick_device())
        model = load_model(name, dtype="auto", trust_remote_code=trust_remote_code)
        dtype = dtype or (None if model.num_parameters() > FLOAT32_UP_TO else torch.float32)
        if not isinstance(model, InkGPTForCausalLM):
            del model
            model = load_for_inference(name, device, dtype, trust_remote_code)
            dtype = model.dtype
        dtype = dtype or pick_dtype(device)
        return cls(model, load_tokenizer(name, trust_remote_code), dtype=dtype, device=device, **options)

    def encode(self, text: str) -> list[int]:
        """With no special token, even where the text spells one."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def score(self, requests: Sequence[Request]) -> list[Scores]:
        """A request that is too long loses the start of its context, as in lm-evaluation-harness."""
        if (longest := max((request.scored for request in requests), default=0)) > self.max_length:
            raise ValueError(f"a text to score has {longest} tokens, over the {self.max_length} allowed (--max_length)")
        self.note_cuts([len(request.ids) - 1 for request in requests], self.max_length)
        fitted = [Request(ids[-self.max_length - 1 :], scored) for ids, scored in requests]
        scores = dict(tqdm(self.scorer.score(fitted), "Scoring", len(fitted), leave=False, disable=None))
        if any(math.isnan(sum(found.log_probs)) for found in scores.values()):
            raise ValueError(f"{self.model.name_or_path} gives probabilities that are not numbers (NaN)")
        return [scores[index] for index in range(len(fitted))]

    def continuation(self, context: str, text: str) -> Request:
        """`text` after `context`, split into tokens as lm-evaluation-harness splits them."""
        ids, whole = encode_prompt(self.tokenizer, context.rstrip()), context + text
        added = encode_prompt(self.tokenizer, whole)[len(ids) :] if context.strip() else self.encode(whole)
        added = added or self.encode(text)  # it had merged into the context's last token
        if not added:
            raise ValueError(f"there is no text to score after {context[-60:]!r}")
        return Request(ids + added, len(added))

    def as_input(self, prompt: Prompt) -> Prompt:
        """A chat model gets text as a user's turn, and a base model gets a conversation as a transcript."""
        if self.tokenizer.chat_template:
            return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if isinstance(prompt, str):
            return prompt
        return "".join(f"{turn['role'].capitalize()}: {turn['content']}\n" for turn in prompt) + "Assistant:"

    def reply(self, prompts: Sequence[Prompt], max_new_tokens: int) -> tuple[list[str], list[bool]]:
        """Greedy replies, and whether each ended before the limit."""
        stops = [] if self.tokenizer.chat_template else [NEXT_TURN]
        inputs = [self.as_input(prompt) for prompt in prompts]
        return self.generate(inputs, max_new_tokens=max_new_tokens, stop_strings=stops)

    def generate(self, prompts: Sequence[Prompt], max_new_tokens: int, **fields: Any) -> tuple[list[str], list[bool]]:
        """As `reply`, for prompts as they stand. A checkpoint's own penalties and sampling are not used."""
        settings = Settings.of({"max_new_tokens": max_new_tokens, "eos_token_id": self.stop_ids} | fields, {})
        room = max(self.max_length - max_new_tokens, self.max_length // 4, 1)
        prompt_ids = [encode_prompt(self.tokenizer, prompt) for prompt in prompts]
        self.note_cuts([len(ids) for ids in prompt_ids], room)
        texts = self.engine.start_texts(prompts, settings, [ids[-room:] for ids in prompt_ids])
        replies = [text.reply for text in texts]
        with tqdm(desc="Generating", total=len(replies), leave=False, disable=None) as bar:
            for _ in self.engine.run(replies):
                bar.update(sum(reply.done for reply in replies) - bar.n)
        return [text.settled() for text in texts], [reply.stopped for reply in replies]

    def note_cuts(self, lengths: list[int], limit: int) -> None:
        if cut := sum(length > limit for length in lengths):
            logger.warning(
                "%d of %d prompts lose their start, to fit %d tokens (--max_length).", cut, len(lengths), limit
            )
