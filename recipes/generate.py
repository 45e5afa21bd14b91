"""Answer or continue prompts."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO

import torch

from inkgpt.modeling.inference.engine import Prompt
from inkgpt.modeling.inference.settings import Settings
from inkgpt.modeling.kernels.hardware import use_all_cores
from inkgpt.modeling.loading import DEFAULT_CHAT_MODEL, checked_name
from inkgpt.recipes.assistant.checks import CheckArguments, Checks
from inkgpt.recipes.assistant.local_model import LocalModel
from inkgpt.recipes.assistant.models import ChatModel, is_endpoint, open_model
from inkgpt.recipes.assistant.strategy_arguments import StrategyArguments
from inkgpt.recipes.assistant.templates import turn
from inkgpt.recipes.command_line import command, flag, parse_arguments

if TYPE_CHECKING:
    from inkgpt.recipes.assistant.strategies import Strategy

logger = logging.getLogger("inkgpt.recipes.generate")

BUNDLED_PROMPTS = 4


@dataclass
class GenerateArguments:
    model_name_or_path: str = flag(DEFAULT_CHAT_MODEL, "A folder, a Hub id, or an endpoint as MODEL@URL.")
    prompt: list[str] | None = flag(None, "One prompt, whose reply is streamed, or several, which give JSON lines.")
    dataset_name: list[str] | None = flag(None, "Files, folders, globs or Hub ids to read the prompts from.")
    dataset_split: str = flag("train", "The split of --dataset_name.")
    columns: list[str] | None = flag(None, "FIELD=COLUMN for columns with other names, such as: prompt=Frage.")
    encoding: str = flag("utf-8", "The encoding of text files that have no byte-order mark, such as gbk.")
    max_samples: int | None = flag(None, "Answer at most this many rows of the data.")
    chat: bool | None = flag(
        None, "Send text as a user's message, or continue it. Left out: chat if there is a template."
    )
    system: str | None = flag(None, "A system message for conversations that have none.")
    output_file: str | None = flag(None, "A new file for the JSON lines. Left out: standard output.")
    quantize: Literal["int8"] | None = flag(None, "Round the weights to 8 bits: leaner, and faster for one prompt.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = flag(
        None, "Left out: 16 bits where the hardware has them."
    )
    device: str | None = flag(None, "Left out: the accelerator if there is one.")
    compile: bool | None = flag(None, "True compiles now, for this and later runs. Left out: if cached or worth it.")
    batch_size: int = flag(64, "The most replies in progress at once.")
    trust_remote_code: bool = flag(False, "Run code that comes with the model.")

    def __post_init__(self) -> None:
        if self.prompt and self.dataset_name:
            raise ValueError("give --prompt or --dataset_name, not both")
        if self.output_file and Path(self.output_file).expanduser().exists():
            raise FileExistsError(f"{self.output_file} exists already; remove it or name another --output_file")


@dataclass
class SamplingArguments:
    """Those left out come from the model's generation config."""

    max_new_tokens: int = flag(256, "The longest reply.")
    min_new_tokens: int | None = flag(None, "No stop token before this many tokens.")
    do_sample: bool | None = flag(None, "Sample, instead of taking the likeliest token. The next four flags imply it.")
    temperature: float | None = flag(None, "0 takes the likeliest token.")
    top_k: int | None = flag(None, "Sample among this many tokens.")
    top_p: float | None = flag(None, "Sample among the likeliest tokens that have this much probability together.")
    min_p: float | None = flag(None, "Leave out tokens less than this times as likely as the likeliest.")
    repetition_penalty: float | None = flag(None, "Above 1, discourages tokens that have appeared.")
    no_repeat_ngram_size: int | None = flag(None, "Never repeat a run of this many tokens.")
    stop_strings: list[str] | None = flag(None, "End a reply just before any of these.")
    num_return_sequences: int = flag(1, "Replies to each prompt.")
    seed: int | None = flag(None, "Makes sampling repeatable.")


@command
def main(argv: Sequence[str] | None = None) -> None:
    groups = GenerateArguments, SamplingArguments, StrategyArguments, CheckArguments
    args, sampling, prompting, checking = parse_arguments(*groups, argv=argv)
    fields = asdict(sampling)
    Settings.of(fields, {})  # refuses bad values before the model is loaded
    if not is_endpoint(args.model_name_or_path):
        checked_name(args.model_name_or_path)  # before a guard is downloaded
    given = args.prompt or read_prompts(args)
    use_all_cores()
    strategy = None
    if prompting.strategy or is_endpoint(args.model_name_or_path):
        if args.chat is False:
            raise ValueError("a strategy or an endpoint needs a conversation, and --chat is false")
        strategy = prompting.load(args.encoding, args.trust_remote_code)
    checks = Checks.load(checking, args.trust_remote_code)
    model = open_model(
        args.model_name_or_path,
        quantize=args.quantize,
        dtype=args.dtype and getattr(torch, args.dtype),
        device=args.device,
        compile=args.compile,
        batch_size=args.batch_size,
        trust_remote_code=args.trust_remote_code,
    )
    chat = True
    if isinstance(model, LocalModel):
        logger.info("%s on %s", args.model_name_or_path, model.engine.precision)
        chat = bool(model.engine.tokenizer.chat_template or args.system) if args.chat is None else args.chat
    prompts = [as_prompt(checks.history(prompt), chat, args.system) for prompt in given]
    is_typed = args.prompt and len(prompts) == sampling.num_return_sequences == 1 and not args.output_file

    if is_typed and isinstance(model, LocalModel) and not strategy and checks == Checks():
        for piece in model.engine.stream(prompts[0], **fields):
            print(piece, end="", flush=True)
        print()
        return

    def replies_to(passed: list[Prompt]) -> Iterator[str]:
        if strategy:
            return answers(strategy, model, passed, fields, args.batch_size)
        assert isinstance(model, LocalModel)
        return model.engine.generate_lazily(passed, **fields)

    started = time.perf_counter()
    rows = checked_rows(given, prompts, replies_to, checks, sampling.num_return_sequences)
    if is_typed:
        row = next(rows)
        print(row["completion"], *row.get("claims", ()), sep="\n")
        return
    with new_file(Path(args.output_file).expanduser()) if args.output_file else nullcontext(sys.stdout) as output:
        for row in rows:
            print(json.dumps(row, ensure_ascii=False, default=asdict), file=output, flush=True)
    logger.info(
        "Wrote %d replies in %.1f s.", len(given) * sampling.num_return_sequences, time.perf_counter() - started
    )


def answers(
    strategy: "Strategy", model: ChatModel, prompts: list[Prompt], fields: dict[str, Any], batch_size: int
) -> Iterator[str]:
    repeated = [prompt for prompt in prompts for _ in range(fields["num_return_sequences"])]
    for start in range(0, len(repeated), batch_size):
        own = {"num_return_sequences": 1, "seed": None if fields["seed"] is None else fields["seed"] + start}
        yield from (
            answer.text for answer in strategy.answer(model, repeated[start : start + batch_size], **fields | own)
        )


def checked_rows(
    given: list[Prompt],
    prompts: list[Prompt],
    replies_to: Callable[[list[Prompt]], Iterator[str]],
    checks: Checks,
    replies_each: int,
) -> Iterator[dict[str, Any]]:
    """The model never sees a refused prompt, and the user never sees a refused reply."""
    refusals = [checks.refusal(checks.history(prompt)) for prompt in given]
    replies = replies_to([prompt for prompt, refusal in zip(prompts, refusals, strict=True) if not refusal])
    for prompt, refusal_of_prompt in zip(given, refusals, strict=True):
        for _ in range(replies_each):
            reply = refusal_of_prompt or next(replies)
            refusal = refusal_of_prompt or checks.refusal(prompt, reply)
            text = refusal or reply
            completion = text if isinstance(prompt, str) else [turn("assistant", text)]
            row: dict[str, Any] = {"prompt": prompt, "completion": completion}
            row |= {"refused": bool(refusal)} if checks.guard else {}
            yield row | ({"claims": [] if refusal else checks.claims(reply, prompt)} if checks.fact_checker else {})


def read_prompts(args: GenerateArguments) -> list[Prompt]:
    from inkgpt.recipes.data import load_records  # a second of imports that a typed prompt does not need

    limit = args.max_samples or (None if args.dataset_name else BUNDLED_PROMPTS)
    records = load_records(
        args.dataset_name,
        "prompt",
        split=args.dataset_split,
        columns=args.columns,
        encoding=args.encoding,
        max_samples=limit,
    )
    return list(records["prompt"])


def as_prompt(prompt: Prompt, chat: bool, system: str | None) -> Prompt:
    if isinstance(prompt, str) and not chat:
        if system:
            raise ValueError("--system needs a conversation, and --chat is false")
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


@contextmanager
def new_file(path: Path) -> Iterator[TextIO]:
    """A run that fails before its first reply leaves no file, which would stand in the way of the next run."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("x", encoding="utf-8")
    try:
        with file:
            yield file
    finally:
        if not path.stat().st_size:
            path.unlink()


if __name__ == "__main__":
    main()
