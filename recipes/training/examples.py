"""Records become examples: token ids that fit the model, with everything cut or lost accounted for."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import pyarrow.compute as pc
from datasets import Dataset, Features, List, Value
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from inkgpt.modeling.scoring import count_labels, get_common_prefix_length, get_packed_length
from inkgpt.recipes.data import Splits, report_skipped
from inkgpt.recipes.training.batches import Example
from inkgpt.tokenizer import IGNORE_INDEX, encode_chat, encode_prompt

logger = logging.getLogger(__name__)

Form = Literal["chat", "text"]
Record = dict[str, Any]
SIDES = ("chosen", "rejected")
IDS = List(Value("int32"))
# Beside its ids, an example has its size, its size before any cut, and where it came from.
BOOKKEEPING = {"tokens": Value("int32"), "uncut": Value("int32"), "origin": Value("string"), "problem": Value("string")}


class Unusable(Exception):
    """The message says why the record cannot be trained on."""


@dataclass
class Encoder:
    """A function from one record to one example, and the columns that it gives."""

    encode: Callable[[Record], Example]
    columns: dict[str, Any]
    limit_flag: str = "--max_length"

    def __call__(self, record: Record) -> Example:
        blank = dict.fromkeys([*self.columns, *BOOKKEEPING]) | {"origin": record.get("origin", "")}
        try:
            return blank | self.encode(record)
        except Unusable as problem:
            return blank | {"problem": str(problem)}
        except ValueError as error:
            raise ValueError(f"{blank['origin']}: {error}") from error


def encode_splits(splits: Splits, encoder: Encoder, max_skipped_fraction: float) -> Splits:
    features = Features(encoder.columns | BOOKKEEPING)

    def encode(records: Dataset) -> Dataset:
        return records.map(encoder, remove_columns=records.column_names, features=features, desc="Tokenizing")

    parts = [encode(part) for part in (splits.train, splits.eval) if part is not None]
    unusual = pc.field("problem").is_valid() | (pc.field("uncut") > pc.field("tokens"))
    notes = [row for part in parts for row in part.data.table.select(list(BOOKKEEPING)).filter(unusual).to_pylist()]
    lost = [f"{row['origin']}: {row['problem']}" for row in notes if row["problem"]]
    total = sum(map(len, parts))
    report_skipped(lost, total, max_skipped_fraction)
    if cut := [f"{row['origin']} ({row['uncut']} tokens)" for row in notes if not row["problem"]]:
        listed = "; ".join(cut[:5]) + ("; ..." if len(cut) > 5 else "")
        logger.warning("Cut %d of %d rows to fit %s: %s", len(cut), total, encoder.limit_flag, listed)
    if lost:
        parts = [part.filter(lambda problem: problem is None, input_columns="problem") for part in parts]
    if not len(parts[0]):
        raise ValueError(f"no training row is left; raise {encoder.limit_flag}")
    held_out = parts[1] if len(parts) > 1 and len(parts[1]) else None
    return replace(splits, train=parts[0], eval=held_out, skipped=[*splits.skipped, *lost])


def context_limit(model: PreTrainedModel, asked: int | None) -> int:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**30
    return min(asked or context, context)


def form_of(records: Dataset, tokenizer: PreTrainedTokenizerBase) -> Form:
    """Strings are turns of a conversation to a chat model, unless most have no prompt to make a turn of."""
    if not isinstance(records[0]["prompt"], str):
        return "chat"
    as_chat = tokenizer.chat_template and 2 * sum(map(bool, records["prompt"])) >= len(records)
    logger.info("The strings are taken as %s.", "turns of a conversation" if as_chat else "plain text")
    return "chat" if as_chat else "text"


def as_turns(content: str | list[Record], role: str) -> list[Record]:
    return [{"role": role, "content": content.strip()}] if isinstance(content, str) else content


def encode_reply(tokenizer: PreTrainedTokenizerBase, form: Form, record: Record, reply: Any) -> list[int]:
    """A prompt and its reply as a reward model reads them, both in its training and in PPO."""
    if form == "text":
        return encode_prompt(tokenizer, record["prompt"] + reply)
    messages = as_turns(record["prompt"], "user") + as_turns(reply, "assistant")
    return encode_chat(tokenizer, messages, record.get("tools"))["input_ids"]


def conversation_example(tokenizer: PreTrainedTokenizerBase, max_length: int, record: Record) -> Example:
    encoded = encode_chat(tokenizer, record["messages"], record.get("tools"))
    ids, labels = encoded["input_ids"], encoded["labels"]
    labelled = [place for place, label in enumerate(labels) if place and label != IGNORE_INDEX]
    kept = [place for place in labelled if place < max_length]
    if not kept:
        raise Unusable(f"no answer begins within the first {max_length} tokens (--max_length)")
    end = kept[-1] + 1  # nothing after the last label affects the loss
    return {"input_ids": ids[:end], "labels": labels[:end], "tokens": end, "uncut": labelled[-1] + 1}


def pair_example(tokenizer: PreTrainedTokenizerBase, form: Form, max_length: int, record: Record) -> Example:
    require_question(form, record)
    return cut_pair([encode_reply(tokenizer, form, record, record[side]) for side in SIDES], max_length)[0]


def labelled_pair_example(tokenizer: PreTrainedTokenizerBase, form: Form, max_length: int, record: Record) -> Example:
    require_question(form, record)
    pair, labels = zip(*(labelled_reply(tokenizer, form, record, record[side]) for side in SIDES), strict=True)
    example, kept = cut_pair(pair, max_length)
    if not all(count_labels(row[kept]) for row in labels):
        raise Unusable(f"a reply has no token within {max_length} (--max_length)")
    return example | {f"{side}_labels": row[kept] for side, row in zip(SIDES, labels, strict=True)}


def require_question(form: Form, record: Record) -> None:
    if form == "chat" and not record["prompt"]:
        raise Unusable("the prompt is empty")


def labelled_reply(tokenizer: PreTrainedTokenizerBase, form: Form, record: Record, reply: Any) -> tuple[list[int], ...]:
    """The ids of a prompt and its reply, and labels on the reply alone."""
    if form == "chat":
        prompt = as_turns(record["prompt"], "user")
        ids, labels = encode_chat(tokenizer, prompt + as_turns(reply, "assistant"), record.get("tools")).values()
    else:
        prompt = record["prompt"]
        ids = labels = encode_reply(tokenizer, form, record, reply)
    before = encode_prompt(tokenizer, prompt, record.get("tools"))
    if not prompt and ids[0] != before[0]:  # something must come before the first token, to predict it from
        ids = labels = before + ids
    start = get_common_prefix_length([before, ids])
    return ids, [IGNORE_INDEX] * start + labels[start:]


def cut_pair(pair: Sequence[list[int]], max_length: int) -> tuple[Example, slice]:
    """Too long a pair loses the start of its prompt first, so that the place where the replies part survives."""
    excess = max(map(len, pair)) - max_length
    start = max(0, min(excess, get_common_prefix_length(pair) - max_length // 4))
    kept = slice(start, start + max_length)
    chosen, rejected = (ids[kept] for ids in pair)
    if chosen == rejected:
        raise Unusable("the two replies have the same tokens")
    sizes = {"tokens": get_packed_length([chosen, rejected]), "uncut": get_packed_length(pair)}
    return {"chosen_ids": chosen, "rejected_ids": rejected} | sizes, kept


def conversations(tokenizer: PreTrainedTokenizerBase, max_length: int) -> Encoder:
    return Encoder(partial(conversation_example, tokenizer, max_length), {"input_ids": IDS, "labels": IDS})


def pairs(tokenizer: PreTrainedTokenizerBase, form: Form, max_length: int) -> Encoder:
    return Encoder(partial(pair_example, tokenizer, form, max_length), {"chosen_ids": IDS, "rejected_ids": IDS})


def labelled_pairs(tokenizer: PreTrainedTokenizerBase, form: Form, max_length: int) -> Encoder:
    columns = {f"{side}_{part}": IDS for side in SIDES for part in ("ids", "labels")}
    return Encoder(partial(labelled_pair_example, tokenizer, form, max_length), columns)


def prompt_example(tokenizer: PreTrainedTokenizerBase, form: Form, max_length: int, record: Record) -> Example:
    """Too long a text keeps its end, and too long a conversation loses its oldest exchanges."""
    prompt = record["prompt"] if form == "text" else as_turns(record["prompt"], "user")
    ids = encode_prompt(tokenizer, prompt, record.get("tools"))
    uncut = len(ids)
    if isinstance(prompt, str) and uncut > max_length:
        ids = ids[-max_length:]
        prompt = tokenizer.decode(ids)
    while len(ids) > max_length:
        asked = [place for place, turn in enumerate(prompt) if turn["role"] == "user"]
        if len(asked) < 2:
            raise Unusable(f"the last question alone takes {len(ids)} tokens, over {max_length} (--max_prompt_length)")
        prompt = prompt[: asked[0]] + prompt[asked[1] :]
        ids = encode_prompt(tokenizer, prompt, record.get("tools"))
    # As text, because the reward model may tokenize otherwise.
    stored = json.dumps({"prompt": prompt, "tools": record.get("tools"), "answer": record.get("answer")})
    return {"prompt_ids": ids, "record": stored, "tokens": len(ids), "uncut": uncut}


def prompts(tokenizer: PreTrainedTokenizerBase, form: Form, max_length: int) -> Encoder:
    columns = {"prompt_ids": IDS, "record": Value("string")}
    return Encoder(partial(prompt_example, tokenizer, form, max_length), columns, "--max_prompt_length")
