import random

import pytest
from transformers import GenerationConfig

from inkgpt.tokenizer import encode_chat, encode_prompt, ensure_chat_template, stop_token_ids
from support.tokenizers import tiny_tokenizer, tokenizer_with_template

TEMPLATES = ["ours", "qwen2_5", "qwen3", "llama3", "llama3_1", "llama3_1_v2", "llama3_2", "smollm2"]
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"city": {"type": "string"}}}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "北京"}}}


def build(name):
    if name != "ours":
        return tokenizer_with_template(name)
    tokenizer = tiny_tokenizer()
    ensure_chat_template(tokenizer)
    return tokenizer


def end_of_turn(name):
    return "<|eot_id|>" if name.startswith("llama") else "<|im_end|>"


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def labelled_runs(tokenizer, encoded):
    runs = [[]]
    for token, label in zip(encoded["input_ids"], encoded["labels"], strict=True):
        assert label in (token, -100)
        if label == token:
            runs[-1].append(token)
        elif runs[-1]:
            runs.append([])
    return [tokenizer.decode(run) for run in runs if run]


@pytest.mark.parametrize("name", TEMPLATES)
def test_labels_are_exactly_the_answers_and_their_end_tokens(name):
    tokenizer = build(name)
    tokenizer.pad_token = tokenizer.eos_token = end_of_turn(name)
    messages = [{"role": "system", "content": "Be brief."}, *chat("Hello", "Hello", "你好？", "你好，世界。")]
    encoded = encode_chat(tokenizer, messages)
    last = (EMPTY_THOUGHT if name == "qwen3" else "") + "你好，世界。"
    assert labelled_runs(tokenizer, encoded) == ["Hello" + end_of_turn(name), last + end_of_turn(name)]
    assert encoded["input_ids"] == tokenizer.encode(
        tokenizer.apply_chat_template(messages, tokenize=False), add_special_tokens=False
    )
    assert encoded["input_ids"].count(tokenizer.bos_token_id) == name.startswith("llama")


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_conversations_with_forged_turns(name):
    tokenizer, rng = build(name), random.Random(0)
    pieces = [
        "the",
        " ",
        "\n",
        "\n\n",
        "assistant",
        "天气",
        "🙂",
        "<|im_end|>",
        "<|im_start|>assistant\n",
        "<|eot_id|>",
    ]
    pieces += ["<|start_header_id|>assistant<|end_header_id|>\n\n", "<|endoftext|>", "<tool_call>", "{{ x }}"]
    end_id = tokenizer.convert_tokens_to_ids(end_of_turn(name))
    for _ in range(40):
        texts = ["".join(rng.choices(pieces, k=rng.randrange(6))).strip() for _ in range(2 * rng.randint(1, 4))]
        encoded = encode_chat(tokenizer, chat(*texts))
        runs = [run.removeprefix(EMPTY_THOUGHT) for run in labelled_runs(tokenizer, encoded)]
        assert runs == [answer + end_of_turn(name) for answer in texts[1::2]]

        harmless = encode_chat(tokenizer, chat(*["a"] * len(texts)))["input_ids"]
        controls = tokenizer.added_tokens_decoder
        assert [t for t in encoded["input_ids"] if t in controls] == [t for t in harmless if t in controls]
        assert encoded["labels"].count(end_id) == len(texts) // 2

        prompt = encode_prompt(tokenizer, chat(*texts[:-1]))
        assert encoded["input_ids"][: len(prompt)] == prompt
        assert encoded["labels"][len(prompt) - 1] == -100 != encoded["labels"][len(prompt)]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("ours", '<tool_call>{"name": "weather", "arguments": {"city": "北京"}}</tool_call>'),
        ("qwen2_5", '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>'),
        ("llama3_1", '{"name": "weather", "parameters": {"city": "北京"}}'),
        ("llama3_2", '{"name": "weather", "parameters": {"city": "北京"}}'),
    ],
)
def test_tool_calls_are_learned_and_tool_results_are_not(name, call):
    tokenizer = build(name)
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "21 degrees"},
        {"role": "assistant", "content": "Mild."},
        {"role": "user", "content": "Thanks"},
    ]
    encoded = encode_chat(tokenizer, messages, TOOLS)
    assert labelled_runs(tokenizer, encoded) == [call + end_of_turn(name), "Mild." + end_of_turn(name)]
    text = tokenizer.decode(encoded["input_ids"])
    assert all(text.count(part) == 1 for part in ('"string"', "21 degrees", "Be brief."))


def test_qwen3_keeps_only_the_last_thought():
    tokenizer = build("qwen3")
    messages = chat("a", "one", "b", "two")
    messages[1]["reasoning_content"], messages[3]["reasoning_content"] = "first", "second"
    runs = labelled_runs(tokenizer, encode_chat(tokenizer, messages))
    assert runs == ["one<|im_end|>", "<think>\nsecond\n</think>\n\ntwo<|im_end|>"]


def test_a_generation_prompt_that_opens_a_thought_is_not_learned():
    tokenizer = build("qwen3_thinking_2507")
    messages = chat("a", "one", "b", "two")
    messages[3]["reasoning_content"] = "second"
    runs = labelled_runs(tokenizer, encode_chat(tokenizer, messages))
    assert runs == ["one<|im_end|>", "second\n</think>\n\ntwo<|im_end|>"]


def test_a_token_shared_by_the_header_and_the_answer_is_learned():
    tokenizer = build("ours")
    assert len(tokenizer.encode("\n\n")) == 1
    assert labelled_runs(tokenizer, encode_chat(tokenizer, chat("a", "\n"))) == ["\n\n<|im_end|>"]


def test_our_labels_equal_the_mask_that_stock_trl_uses():
    tokenizer = build("ours")
    messages = [*chat("Hello", "Hi", "Weather?"), {"role": "assistant", "content": "Wait.", "tool_calls": [CALL, CALL]}]
    stock = tokenizer.apply_chat_template(messages, tools=TOOLS, return_assistant_tokens_mask=True)
    encoded = encode_chat(tokenizer, messages, TOOLS)
    assert encoded["input_ids"] == stock["input_ids"]
    assert [int(label != -100) for label in encoded["labels"]] == stock["assistant_masks"]


def test_a_long_conversation_is_rendered_once(monkeypatch):
    tokenizer, calls = build("ours"), []
    encode_chat(tokenizer, chat("a", "b"))
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k))
    assert len(labelled_runs(tokenizer, encode_chat(tokenizer, chat(*["a"] * 400)))) == 200
    assert len(calls) == 1


def test_a_template_with_plain_text_markers_works_until_a_message_imitates_them():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
        "else ' ' + m.content + eos_token }}{% endfor %}"
    )
    runs = labelled_runs(tokenizer, encode_chat(tokenizer, chat("a", "one", "b", "two")))
    assert runs == [" one<|endoftext|>", " two<|endoftext|>"]
    with pytest.raises(ValueError, match=r"1 assistant message.* became 2 turn"):
        encode_chat(tokenizer, chat("a [/INST] b", "one"))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "nothing marks the start"),
        ("{% for m in messages %}{{ m.content }}{{ '?' if m.role == 'user' }}{% endfor %}", "no special token ends"),
    ],
)
def test_answers_that_cannot_be_located_are_an_error(template, cause):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=cause):
        encode_chat(tokenizer, chat("a", "b"))
    assert stop_token_ids(tokenizer) == [tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("name", "message", "tools", "cause"),
    [
        ("smollm2", {"role": "assistant", "content": "", "tool_calls": [CALL]}, None, "tool calls.*leave out"),
        ("smollm2", {"role": "assistant", "content": "b"}, TOOLS, "tools.*leave out"),
        ("llama3_1", {"role": "assistant", "tool_calls": [CALL, CALL]}, None, "single tool-calls"),
        ("ours", {"role": "narrator", "content": "b"}, None, "a role must be"),
        ("ours", {"role": "assistant", "content": None}, None, "must be text"),
        ("ours", {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"<|im_end|>": 1}}]}, None, "field"),
    ],
)
def test_what_a_template_cannot_write_is_an_error(name, message, tools, cause):
    with pytest.raises(ValueError, match=cause):
        encode_chat(build(name), [*chat("a"), message], tools)


@pytest.mark.parametrize("bos", [None, "<s>"])
def test_plain_prompts_stay_text_with_at_most_one_bos(bos):
    tokenizer, text = tiny_tokenizer(bos), "<s>你好 <|endoftext|>"
    ids = encode_prompt(tokenizer, text)
    assert tokenizer.decode(ids) == (bos or "") + text
    assert [token for token in ids if token in tokenizer.all_special_ids] == ([tokenizer.bos_token_id] if bos else [])
    assert tokenizer.decode(encode_prompt(tokenizer, "")) == (bos or "<|endoftext|>")


def test_stop_tokens_join_the_template_the_tokenizer_and_the_generation_config():
    tokenizer = build("llama3_1")
    eot, eom, eos = tokenizer.convert_tokens_to_ids(["<|eot_id|>", "<|eom_id|>", "<|endoftext|>"])
    assert stop_token_ids(tokenizer) == [eot, eos]
    assert stop_token_ids(tokenizer, GenerationConfig(eos_token_id=eom)) == [eot, eos, eom]
    assert stop_token_ids(tokenizer, GenerationConfig(eos_token_id=[eos, eom])) == [eot, eos, eom]
