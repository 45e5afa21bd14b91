import json

import pytest
from datasets import Dataset

from inkgpt.recipes.data import Splits, load_records
from inkgpt.recipes.training import examples
from inkgpt.tokenizer import ensure_chat_template
from support.recipes import write_rows
from support.tokenizers import tiny_tokenizer, tokenizer_with_template


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny_tokenizer()
    ensure_chat_template(tokenizer)
    return tokenizer


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def encode(encoder, rows, max_skipped_fraction=0.5):
    records = Dataset.from_list([row | {"origin": f"chat.jsonl, line {n}"} for n, row in enumerate(rows, start=1)])
    return examples.encode_splits(Splits(records, None, "", "", [], []), encoder, max_skipped_fraction)


def test_rows_that_are_cut_or_lose_every_label_are_named(tokenizer, caplog):
    rows = [{"messages": turns(*pair)} for pair in [("Hi", "Hello"), ("x" * 99, "lost"), ("Hi", "y" * 99)]]
    splits = encode(examples.conversations(tokenizer, 40), rows)
    assert list(splits.train["origin"]) == ["chat.jsonl, line 1", "chat.jsonl, line 3"]
    assert splits.train[1]["tokens"] == 40
    assert "line 2: no answer begins within the first 40 tokens" in caplog.text
    assert "Cut 1 of 3 rows to fit --max_length: chat.jsonl, line 3" in caplog.text


def test_no_label_left_is_an_error(tokenizer):
    with pytest.raises(ValueError, match="--max_length"):
        encode(examples.conversations(tokenizer, 3), [{"messages": turns("Hi", "Hello")}], max_skipped_fraction=1)


@pytest.mark.parametrize("prompt", ["", "x" * 5, "x" * 200])
@pytest.mark.parametrize("common", ["", "z" * 200])
@pytest.mark.parametrize("tail", ["", "y" * 200])
def test_where_a_pair_parts_survives_any_cut(tokenizer, prompt, common, tail):
    record = {"prompt": prompt, "chosen": f"{common}A{tail}", "rejected": f"{common}B{tail}"}
    example = examples.pairs(tokenizer, "text", 32)(record)
    assert max(len(example["chosen_ids"]), len(example["rejected_ids"])) <= 32
    assert "A" in tokenizer.decode(example["chosen_ids"])
    assert "B" in tokenizer.decode(example["rejected_ids"])


def test_a_long_prompt_loses_whole_exchanges_and_keeps_its_system_turn(tokenizer):
    system = [{"role": "system", "content": "Be brief"}]
    example = examples.prompts(tokenizer, "chat", 60)({"prompt": system + turns("x" * 50, "y" * 50, "Why")})
    kept = system + turns("Why")
    assert json.loads(example["record"])["prompt"] == kept
    assert example["prompt_ids"] == tokenizer.apply_chat_template(kept, add_generation_prompt=True)["input_ids"]


def test_strings_are_turns_only_to_a_chat_model_and_only_with_a_prompt(tokenizer):
    with_prompt, without = (Dataset.from_dict({"prompt": [prompt]}) for prompt in ("Why?", ""))
    assert examples.form_of(with_prompt, tokenizer) == "chat"
    assert examples.form_of(without, tokenizer) == examples.form_of(with_prompt, tiny_tokenizer()) == "text"


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1"])
def test_tools_from_a_file_reach_the_template_as_objects(tmp_path, template):
    def conversation(arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        return [{"role": "user", "content": "Add"}, {"role": "assistant", "content": "", "tool_calls": [call]}]

    tokenizer, tools = tokenizer_with_template(template), [{"type": "function", "function": {"name": "add"}}]
    path = write_rows(tmp_path / "calls.jsonl", [{"messages": conversation('{"a": 0.3}'), "tools": tools}])
    ids = examples.conversations(tokenizer, 4096)(load_records(str(path), "chat")[0])["input_ids"]
    assert (
        tokenizer.decode(ids) == tokenizer.apply_chat_template(conversation({"a": 0.3}), tools, tokenize=False).rstrip()
    )


def test_one_empty_prompt_is_skipped_and_does_not_change_the_form(tokenizer):
    rows = [{"prompt": prompt, "chosen": "Yes", "rejected": "No"} for prompt in ("Why?", "", "How?")]
    form = examples.form_of(Dataset.from_list(rows), tokenizer)
    assert encode(examples.pairs(tokenizer, form, 99), rows).skipped == ["chat.jsonl, line 2: the prompt is empty"]
