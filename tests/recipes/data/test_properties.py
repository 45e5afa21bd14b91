import json
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from inkgpt.recipes.data import DataArguments, load_records, load_splits, text_files
from inkgpt.recipes.data.columns import FIELD_NAMES, Columns
from inkgpt.recipes.data.layouts import to_records
from inkgpt.recipes.data.messages import UnusableRow
from support.conversations import assistant, user

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck)

AWKWARD = ["null", "007", "1e5", ",", ";", '"', "\\", "\n", "\t", "}", "]", "猫", "🙂", "\u2028", "\x85", "<|im_end|>"]
pieces = st.sampled_from(AWKWARD) | st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")
texts = st.lists(pieces, min_size=1, max_size=6).map("".join).filter(str.strip)
exchanges = st.lists(st.tuples(texts, texts), min_size=1, max_size=4)


def conversation(exchanges):
    return [message for question, answer in exchanges for message in (user(question), assistant(answer))]


@quick
@given(exchanges, st.sampled_from(["rows.jsonl", "rows.csv", "rows.tsv"]), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_any_text_survives_any_container(write, exchanges, name, encoding):
    path = write(name, [{"question": question, "answer": answer} for question, answer in exchanges])
    path.write_bytes(path.read_bytes().decode().encode(encoding))
    assert list(load_records(path, "chat")["messages"]) == [conversation([exchange]) for exchange in exchanges]


@quick
@given(exchanges, st.integers(1, 40), st.booleans(), st.sampled_from([None, 2]))
def test_json_reads_the_same_wherever_the_chunks_end(write, exchanges, chunk_bytes, escaped, indent):
    rows = [{"q": question, "n": [-1.5e10, None, False], "a": answer} for question, answer in exchanges]
    text = json.dumps(rows, ensure_ascii=escaped, indent=indent).replace("\n", "\r\n")
    with patch.object(text_files, "CHUNK_BYTES", chunk_bytes):
        train = load_splits(DataArguments(write("rows.json", text)), "chat").train
    assert list(train["messages"]) == [conversation([exchange]) for exchange in exchanges]
    lines = [number for number, line in enumerate(text.split("\n"), 1) if line == "  {\r"] or [1] * len(rows)
    assert list(train["origin"]) == [f"rows.json, line {line}" for line in lines]


@quick
@given(exchanges)
def test_chat_layouts_agree(write, exchanges):
    messages = conversation(exchanges)
    *history, (question, answer) = exchanges
    rows = [
        {"messages": messages},
        {"conversations": [{"from": ["human", "gpt"][i % 2], "value": m["content"]} for i, m in enumerate(messages)]},
        {"history": history, "instruction": question, "input": "", "output": answer},
        {"prompt": messages[:-1], "completion": messages[-1:]},
        {"messages": [*messages[:-1], messages[-1] | {"reasoning_content": answer}]},  # changes how all are stored
    ]
    assert list(load_records(write("rows.jsonl", rows), "chat")["messages"]) == [messages] * 4 + [rows[4]["messages"]]


@quick
@given(st.lists(st.tuples(texts.map(str.strip), texts.map(str.strip)), min_size=1, max_size=3), texts.map(str.strip))
def test_preference_layouts_agree(write, exchanges, ending):
    *prompt, chosen = conversation(exchanges)
    rejected = assistant(chosen["content"] + ending)  # the shared start of the replies must not pass for prompt
    transcript = "".join(f"\n\nHuman: {question}\n\nAssistant: {answer}" for question, answer in exchanges)
    rows = [
        {"chosen": transcript, "rejected": transcript + ending},
        {"chosen": [*prompt, chosen], "rejected": [*prompt, rejected]},
        {"prompt": prompt, "responses": [chosen["content"], rejected["content"]]},
    ]
    expected = {"prompt": prompt, "chosen": [chosen], "rejected": [rejected]}
    assert list(load_records(write("rows.jsonl", rows), "preference")) == [expected] * 3


KEYS = ["role", "content", "from", "value", "type", "text", "tool_calls", "function", "name", "arguments", "score"]
WORDS = ["", "x", "user", "assistant", "function_call", "text", "[]", "[1]", "\n\nHuman: a\n\nAssistant:"]
values = st.recursive(
    st.sampled_from([None, True, 0, 1.5, *WORDS, user("q"), assistant("a"), [user("q"), assistant("a")]]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("kind", ["text", "chat", "preference", "prompt"])
@settings(quick, max_examples=200)
@given(row=st.dictionaries(st.sampled_from(list(FIELD_NAMES)), values, min_size=2, max_size=5))
def test_any_row_gives_sound_records_or_a_reason(kind, row):
    records = []
    with suppress(ValueError, UnusableRow):
        records = to_records(Columns(kind).fields(row), kind, lambda note: None)
    for record in records:
        messages = [message for value in record.values() if not isinstance(value, str) for message in value]
        assert all(isinstance(message["content"], str) for message in messages)
        if kind == "chat":
            assert record["messages"][-1]["role"] == "assistant"
        if kind == "preference":
            assert record["chosen"] != record["rejected"]
            assert type(record["prompt"]) is type(record["chosen"]) is type(record["rejected"])
