"""From prompts to checked pieces of replies. The server, the page and the terminal all answer through this."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import torch

from inkgpt.modeling.inference.engine import Engine, Prompt
from inkgpt.modeling.inference.scheduler import QueueFull, Scheduler
from inkgpt.modeling.inference.settings import SAMPLING_FIELDS, Settings
from inkgpt.modeling.inference.text import ReplyText
from inkgpt.modeling.kernels.hardware import use_all_cores
from inkgpt.modeling.loading import DEFAULT_CHAT_MODEL, checked_name
from inkgpt.recipes.assistant.checks import Checks
from inkgpt.recipes.assistant.history import trimmed
from inkgpt.recipes.assistant.models import is_endpoint
from inkgpt.recipes.assistant.pieces import Cutter, Piece
from inkgpt.recipes.command_line import flag
from inkgpt.tokenizer import Messages, Tools, encode_prompt

logger = logging.getLogger(__name__)


class PromptTooLong(ValueError):
    pass


@dataclass
class ResponderArguments:
    model_name_or_path: str = flag(DEFAULT_CHAT_MODEL, "A folder or a Hub id.")
    system: str | None = flag(None, "A system message for conversations that have none.")
    max_length: int = flag(4096, "The most tokens in a prompt and its reply, if the model's context is not shorter.")
    batch_size: int = flag(32, "The most replies in progress at once.")
    max_waiting: int = flag(128, "The most replies that may wait for a place in the batch.")
    quantize: Literal["int8"] | None = flag(None, "Round the weights to 8 bits: leaner, and slower for batches.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = flag(
        None, "Left out: 16 bits where the hardware has them."
    )
    device: str | None = flag(None, "Left out: the accelerator if there is one.")
    compile: bool = flag(True, "Compile the decode step at the first start, for this and later runs.")
    trust_remote_code: bool = flag(False, "Run code that comes with the model.")

    def __post_init__(self) -> None:
        for name, least in {"max_length": 4, "batch_size": 1, "max_waiting": 0}.items():
            if getattr(self, name) < least:
                raise ValueError(f"--{name} is {getattr(self, name)}; it must be at least {least}")


@dataclass
class DefaultSampling:
    max_new_tokens: int = flag(512, "The longest reply, unless a request names another limit.")
    temperature: float = flag(0.7, "0 takes the likeliest token, with which small models often loop.")
    top_p: float = flag(0.9, "Sample among the likeliest tokens that have this much probability together.")
    repetition_penalty: float = flag(1.15, "Above 1, discourages tokens that have appeared.")

    def __post_init__(self) -> None:
        Settings.of(asdict(self), {})

    def under(self, asked: dict[str, Any]) -> dict[str, Any]:
        """A request that names a way to sample gets just that, so that `temperature=0` is plain greedy decoding."""
        return ({"max_new_tokens": self.max_new_tokens} if asked.keys() & SAMPLING_FIELDS else asdict(self)) | asked


@dataclass
class Question:
    prompts: Sequence[Prompt | list[int]]
    fields: dict[str, Any] = field(default_factory=dict)  # of `Settings`
    tools: Tools = None
    top_logprobs: int | None = None
    streamed: bool = False
    # Filled in as it is answered.
    prompt_tokens: int = 0
    reply_tokens: int = 0


class Responder:
    def __init__(self, scheduler: Scheduler, sampling: DefaultSampling, checks: Checks, system: str | None = None):
        self.scheduler, self.engine, self.tokenizer = scheduler, scheduler.engine, scheduler.engine.tokenizer
        self.sampling, self.checks, self.system = sampling, checks, system
        # One thread, because whether control tokens in text are split is a state of the tokenizer.
        self.encoder = ThreadPoolExecutor(1, "encoder")
        self.open_questions = 0

    async def answer(self, question: Question) -> AsyncGenerator[list[Piece], None]:
        """Yields an empty list once the question is accepted, and then pieces. Closing it cancels the rest."""
        with self.counting():
            started = await asyncio.wrap_future(self.encoder.submit(self.start, question))
            prompts: dict[Cutter, Prompt] = {}
            pieces, cutters = [], []
            for prompt, own_cutters in started:
                if self.checks.guard and (refusal := await asyncio.to_thread(self.checks.refusal, prompt)):
                    pieces += [Piece(cutter.index, refusal, [], "content_filter") for cutter in own_cutters]
                else:
                    cutters += own_cutters
                    prompts |= dict.fromkeys(own_cutters, prompt)
            if not cutters:
                yield []
                yield pieces
                return
            # The guard sees a whole reply before any of it is let out, and tool calls are parsed from a whole one.
            streamed = question.streamed and not self.checks.guard and not question.tools
            with self.scheduler.submit([cutter.reply for cutter in cutters], streamed) as job:
                yield []
                async for _ in job.progress():
                    for cutter in cutters:
                        if not cutter.finished and ((piece := cutter.cut()).text or piece.tokens or cutter.finished):
                            pieces.append(await self.checked(prompts[cutter], cutter, piece))
                    question.reply_tokens = sum(len(reply.tokens) for reply in job.replies)
                    if pieces:
                        yield pieces
                    pieces = []

    @contextmanager
    def counting(self) -> Iterator[None]:
        """The scheduler's limit does not cover the questions that are being encoded or checked."""
        if self.open_questions >= self.scheduler.limit:
            raise QueueFull(f"the queue is full, at {self.open_questions} requests; try again soon")
        self.open_questions += 1
        try:
            yield
        finally:
            self.open_questions -= 1

    def start(self, question: Question) -> list[tuple[Prompt, list[Cutter]]]:
        """Each prompt as the guard should see it, with its replies."""
        fields = {"num_return_sequences": 1} | self.sampling.under(question.fields)
        settings, count = Settings.of(fields, self.engine.defaults), fields["num_return_sequences"]
        prompts, ids = zip(*(self.encode(prompt, question.tools) for prompt in question.prompts), strict=True)
        question.prompt_tokens = sum(map(len, ids))
        texts: list[ReplyText] = self.engine.start_texts(prompts, settings, ids)
        for text in texts:
            text.reply.top_logprobs = question.top_logprobs
        cutters = [Cutter(index, text) for index, text in enumerate(texts)]
        return [(prompt, cutters[place * count : (place + 1) * count]) for place, prompt in enumerate(prompts)]

    def encode(self, given: Any, tools: Tools) -> tuple[Prompt, list[int]]:
        if isinstance(given, list) and given and isinstance(given[0], int):
            if not 0 <= min(given) <= max(given) < self.engine.vocab_size:
                raise ValueError(f"the prompt has an id outside the model's vocabulary of {self.engine.vocab_size}")
            prompt, ids = self.tokenizer.decode(given), given
        else:
            prompt = self.checks.history(given)
            ids = encode_prompt(self.tokenizer, prompt if isinstance(prompt, str) else self.with_system(prompt), tools)
        if len(ids) >= self.engine.context:
            raise PromptTooLong(f"the prompt has {len(ids):,} tokens, and the limit is {self.engine.context - 1:,}")
        return prompt, ids

    def with_system(self, messages: Messages) -> Messages:
        has_none = self.system and messages[0]["role"] != "system"
        return [{"role": "system", "content": self.system}, *messages] if has_none else messages

    async def checked(self, prompt: Prompt, cutter: Cutter, piece: Piece) -> Piece:
        if self.checks.guard and (refusal := await asyncio.to_thread(self.checks.refusal, prompt, cutter.sent)):
            return Piece(piece.index, refusal, [], "content_filter")
        if self.checks.fact_checker and piece.finish_reason:
            piece.claims = await asyncio.to_thread(self.checks.claims, cutter.sent, prompt)
        return piece

    async def shortened(self, messages: Messages) -> Messages:
        """The recent turns that leave room for a reply: its limit, or a third of the context if that is less."""
        room = self.engine.context - min(self.sampling.max_new_tokens, self.engine.context // 3)

        def fits(turns: Messages) -> bool:
            return len(encode_prompt(self.tokenizer, self.with_system(turns))) <= room

        return await asyncio.wrap_future(self.encoder.submit(trimmed, messages, fits))


def check_local(name: str) -> None:
    """Before a guard is downloaded. An endpoint's name is not repeated, since it may have a key in it."""
    if is_endpoint(name):
        raise ValueError("`serve` and `chat` run a folder or a Hub id; for an endpoint, use `inkgpt generate`")
    checked_name(name)


def load_engine(args: ResponderArguments) -> Engine:
    use_all_cores()
    engine = Engine(
        args.model_name_or_path,
        args.quantize,
        dtype=args.dtype and getattr(torch, args.dtype),
        device=args.device,
        compile=args.compile,
        batch_size=args.batch_size,
        trust_remote_code=args.trust_remote_code,
    )
    engine.context = min(engine.context, args.max_length)
    logger.info("%s on %s, with a context of %d tokens", args.model_name_or_path, engine.precision, engine.context)
    return engine


@contextmanager
def open_responder(args: ResponderArguments, sampling: DefaultSampling, checks: Checks) -> Iterator[Responder]:
    with Scheduler(lambda: load_engine(args), args.max_waiting) as scheduler:
        yield Responder(scheduler, sampling, checks, args.system)
