"""The one way in to generation, for the command line, for RL rollouts and for Python."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from inkgpt.modeling.baselines import BaselineConfig
from inkgpt.modeling.inference.batching import Batch
from inkgpt.modeling.inference.compiled import CompiledSteps
from inkgpt.modeling.inference.cuda_graphs import GraphedSteps
from inkgpt.modeling.inference.decoder import Decoder
from inkgpt.modeling.inference.projection import Precision
from inkgpt.modeling.inference.reply import Reply
from inkgpt.modeling.inference.settings import Settings, checkpoint_defaults
from inkgpt.modeling.inference.stock import run_stock
from inkgpt.modeling.inference.text import ReplyText
from inkgpt.modeling.kernels.hardware import pick_device, pick_dtype, prepare_device
from inkgpt.modeling.loading import load_for_inference, load_model, load_tokenizer
from inkgpt.modeling.modeling_inkgpt import InkGPTForCausalLM
from inkgpt.tokenizer import Messages, encode_prompt, stop_token_ids

logger = logging.getLogger(__name__)

Prompt = str | Messages  # text to continue, or messages to answer
BATCHES_AT_A_TIME = 16  # enough to keep the slots full and to find prompts of like length


class Engine:
    """Generates from a folder, a Hub id or a live model, which it leaves unchanged. Use it from one thread at a time.

    `compile=None` uses compiled code if it is on disk or once the work repays it. True and False fix the choice,
    and with it the last bits of the arithmetic.
    """

    def __init__(
        self,
        model: str | Path | nn.Module,
        quantize: str | None = None,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        compile: bool | None = None,
        batch_size: int = 64,
        trust_remote_code: bool = False,
    ) -> None:
        if quantize not in (None, "int8"):
            raise ValueError(f"quantize is {quantize!r}; it must be 'int8' or left out")
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}; it must be at least 1")
        live = isinstance(model, nn.Module)
        device = checked_device(device or getattr(model, "device", None) or pick_device())
        source: Any
        if isinstance(model, nn.Module):
            source = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
        else:
            source = load_model(model, dtype="auto", trust_remote_code=trust_remote_code)
        self.precision = Precision(device, dtype or pick_dtype(device), int8=quantize == "int8")
        self.name, self.generation_config = source.name_or_path, source.generation_config
        self.given_tokenizer, self.trust_remote_code = tokenizer, trust_remote_code
        self.context = getattr(source.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        self.vocab_size = source.config.get_text_config().vocab_size
        self.batch_size, self.steps = batch_size, CompiledSteps(compile)

        self.decoder: Decoder | None = None
        self.idle_graphs: GraphedSteps | None = None  # kept between jobs, with their KV cache
        if isinstance(source, InkGPTForCausalLM):
            self.decoder = Decoder(source, self.precision)
        elif quantize:
            raise ValueError(f"int8 needs a model that InkGPT can import, and this is a {type(source).__name__}")
        elif not live:
            if not isinstance(source.config, BaselineConfig):
                logger.info("%s runs as its stock class, %s, whose `generate` is slower.", model, type(source).__name__)
            del source
            source = load_for_inference(str(model), device, dtype, trust_remote_code)
            self.precision = Precision(device, source.dtype)
        self.model = source if live or self.decoder is None else None

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.given_tokenizer is not None:
            return self.given_tokenizer
        if not self.name:
            raise ValueError("this model was not loaded from a folder, so the engine needs `tokenizer=`")
        return load_tokenizer(self.name, self.trust_remote_code)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        stop_ids = stop_token_ids(self.tokenizer, self.generation_config)
        return checkpoint_defaults(self.generation_config) | {"eos_token_id": stop_ids}

    def refresh(self) -> None:
        """Read the live model's current weights, adapters merged. Compiled code is kept."""
        if self.model is not None and self.idle_graphs is not None and not self.idle_graphs.decoder.packed:
            self.idle_graphs.decoder.copy_weights(self.model)
        elif self.model is not None and self.decoder is not None:
            self.decoder = self.idle_graphs = None  # frees the old copy first
            self.decoder = Decoder(self.model, self.precision)

    def generate(self, prompts: str | Sequence[Prompt], **fields: Any) -> list[str]:
        """The new text for each prompt, `num_return_sequences` times in a row. `fields` are those of `Settings`."""
        return list(self.generate_lazily(prompts, **fields))

    def generate_lazily(self, prompts: str | Sequence[Prompt], **fields: Any) -> Iterator[str]:
        """Like `generate`, for long jobs: checks every prompt now, and gives the texts a few batches at a time."""
        settings = Settings.of(fields, self.defaults)
        texts = self.start_texts([prompts] if is_one_prompt(prompts) else prompts, settings)
        size = BATCHES_AT_A_TIME * self.batch_size

        def finished(group: list[ReplyText]) -> list[str]:
            self.complete([text.reply for text in group])
            return [text.settled() for text in group]

        return chain.from_iterable(finished(texts[start : start + size]) for start in range(0, len(texts), size))

    def stream(self, prompt: Prompt, **fields: Any) -> Iterator[str]:
        """The text that `generate` would give, in pieces of whole characters."""
        settings = Settings.of(fields, self.defaults)
        if settings.num_return_sequences > 1:
            raise ValueError("a stream carries one reply, so num_return_sequences must be 1")
        (text,) = self.start_texts([prompt], settings)

        def pieces() -> Iterator[str]:
            sent = 0
            for _ in self.run([text.reply]):
                if piece := text.settled()[sent:]:
                    sent += len(piece)
                    yield piece

        return pieces()

    def generate_ids(
        self,
        prompt_ids: Sequence[Sequence[int]],
        *,
        max_new_tokens: int | Sequence[int],
        temperature: float = 0.0,
        stop_ids: Sequence[int] = (),
        seed: int | None = None,
        **fields: Any,
    ) -> list[list[int]]:
        """Each reply's ids, with its stop token if one came. Nothing is inherited from the checkpoint's settings."""
        asked = {"max_new_tokens": max_new_tokens, "temperature": temperature, "eos_token_id": stop_ids, "seed": seed}
        settings = Settings.of(asked | fields, {})
        if settings.stop_strings:
            raise ValueError("stop_strings need text: use `generate`, or give stop_ids")
        replies = self.start_replies(prompt_ids, settings)
        self.complete(replies)
        return [reply.tokens for reply in replies]

    def next_tokens(self, prompts: Sequence[Prompt], count: int = 20) -> list[dict[int, float]]:
        """For each prompt, the log-probabilities of the `count` likeliest tokens to come next, by id."""
        ids = [encode_prompt(self.tokenizer, prompt) for prompt in prompts]
        replies = self.start_replies(ids, Settings(max_new_tokens=1))
        for reply in replies:
            reply.top_logprobs = count
        self.complete(replies)
        return [dict(reply.logprobs[0].likeliest) for reply in replies]

    def start_texts(
        self, prompts: Sequence[Any], settings: Settings, ids: Sequence[Sequence[int]] | None = None
    ) -> list[ReplyText]:
        """`ids` are the prompts' own, if the caller has them already."""
        replies = self.start_replies(ids or [encode_prompt(self.tokenizer, prompt) for prompt in prompts], settings)
        plain = [isinstance(prompt, str) for prompt in prompts for _ in range(settings.num_return_sequences)]
        return [
            ReplyText(reply, self.tokenizer, settings.stop_strings, continues_prompt)
            for reply, continues_prompt in zip(replies, plain, strict=True)
        ]

    def start_replies(self, prompts: Sequence[Sequence[int]], settings: Settings) -> list[Reply]:
        limits = settings.max_new_tokens
        limits = [limits] * len(prompts) if isinstance(limits, int) else limits
        if len(limits) != len(prompts):
            raise ValueError(f"max_new_tokens has {len(limits)} entries for {len(prompts)} prompts")
        for name in ("suppress_tokens", "logit_bias"):
            if not all(0 <= token < self.vocab_size for token in getattr(settings, name)):
                raise ValueError(f"{name} has an id outside the model's vocabulary of {self.vocab_size}")
        stop_ids = {token for token in settings.eos_token_id if 0 <= token < self.vocab_size}
        seed = settings.seed
        if seed is None and not settings.greedy:
            seed = int(torch.randint(2**62, ()))  # so that `torch.manual_seed` governs it

        replies: list[Reply] = []
        for number, (ids, limit) in enumerate(zip(prompts, limits, strict=True), start=1):
            if not 0 < len(ids) < self.context:
                raise ValueError(f"prompt {number} has {len(ids)} tokens; this model takes 1 to {self.context - 1}")
            if not 0 <= min(ids) <= max(ids) < self.vocab_size:
                raise ValueError(f"prompt {number} has an id outside the model's vocabulary of {self.vocab_size}")
            for _ in range(settings.num_return_sequences):
                random = Random(f"{seed} {len(replies)}")
                replies.append(Reply(list(ids), min(limit, self.context - len(ids)), stop_ids, random, settings))
        return replies

    def complete(self, replies: list[Reply]) -> None:
        for _ in self.run(replies):
            pass

    def run(self, replies: list[Reply], arrivals: Callable[[], list[Reply]] | None = None) -> Iterator[None]:
        """Complete the replies, yielding whenever some have grown.

        `arrivals` is asked between steps for more replies, which join the batch. A stock class takes none.
        """
        if self.decoder is None:
            yield from run_stock(self.model, replies, self.batch_size, self.context, self.precision.dtype)
        elif replies:
            slots = self.batch_size if arrivals else min(self.batch_size, len(replies))
            longest = self.context if arrivals else max(len(reply) + reply.limit for reply in replies)
            graphs, self.idle_graphs = self.idle_graphs, None  # a job that starts meanwhile gets its own
            batch = Batch(self.decoder, self.steps, slots, longest, graphs)
            batch.add(replies)
            while batch.advance():
                yield
                if arrivals:
                    batch.add(arrivals())
            self.idle_graphs = batch.graphs if batch.decoder is self.decoder else None
            yield


def checked_device(name: torch.device | str) -> torch.device:
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built for the device
        raise ValueError(f"the device {name} is not available here; the default is {pick_device()}") from error
    prepare_device(device)
    return device


def is_one_prompt(prompts: str | Sequence[Prompt]) -> bool:
    return isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Mapping))
