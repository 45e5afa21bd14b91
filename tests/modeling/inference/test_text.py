import random
import threading

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from inkgpt.modeling.inference import Engine
from inkgpt.modeling.inference.reply import Reply
from inkgpt.modeling.inference.text import ReplyText
from support.engines import plain_greedy, random_model
from support.stock_models import stock_model
from support.tokenizers import tiny_tokenizer, tokenizer_with_template


def sentencepiece_tokenizer():
    """Like Llama 2's: it drops a text's first space, and spells unknown characters in byte tokens."""
    pieces = ["▁", "a", "b", "好", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def replay(tokenizer, prompt, tokens, stops=()):
    """The settled text after each token, until the reply ends."""
    reply = Reply(tokenizer.encode(prompt), len(tokens), (), random.Random())
    text, history = ReplyText(reply, tokenizer, stops, continues_prompt=True), []
    while not reply.done:
        reply.append(tokens[len(history)])
        history.append(text.settled())
    return history


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, sentencepiece_tokenizer])
def test_text_grows_in_whole_characters_and_ends_before_the_first_stop_string(make_tokenizer):
    tokenizer, picker = make_tokenizer(), random.Random(0)

    def some_text(least, most):
        return "".join(picker.choices("ab \n好墨é🙂", k=picker.randint(least, most)))

    for _ in range(150):
        text, stops = some_text(1, 14), [some_text(2, 2)] * picker.randint(0, 1)
        history = replay(tokenizer, some_text(1, 3), tokenizer.encode(text), stops)
        assert history[-1] == (text.partition(stops[0])[0] if stops else text)
        assert all(history[-1].startswith(earlier) for earlier in history)
        if stops and stops[0] in text:
            assert len(history) <= len(tokenizer.encode("".join(text.partition(stops[0])[:2])))


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, sentencepiece_tokenizer])
def test_a_character_cut_by_the_limit_is_dropped(make_tokenizer):
    tokenizer = make_tokenizer()
    assert replay(tokenizer, "a", tokenizer.encode("墨🙂")[:-1])[-1] == "墨"


def test_texts_and_messages_are_answered_and_streamed():
    tokenizer = tokenizer_with_template("qwen2_5")
    model = random_model(vocab_size=len(tokenizer))
    engine = Engine(model, tokenizer=tokenizer, dtype=torch.float32, compile=False)
    messages = [{"role": "user", "content": "你好，世界。"}]
    ids = [tokenizer.encode("Hello"), tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]]
    expected = [text.rstrip("�") for text in tokenizer.decode(plain_greedy(model, ids, [12, 12]), True)]

    assert all(expected)
    assert engine.generate(["Hello", messages], max_new_tokens=12) == expected
    assert engine.generate(messages, max_new_tokens=12, num_return_sequences=2) == [expected[1]] * 2
    assert engine.generate([]) == []
    streams = [engine.stream(prompt, max_new_tokens=12) for prompt in ("Hello", messages)]
    firsts = [next(stream) for stream in streams]  # both are now in progress
    assert [first + "".join(stream) for first, stream in zip(firsts, streams, strict=True)] == expected


def test_the_checkpoints_settings_apply_and_its_stop_token_is_not_shown():
    tokenizer, model = tiny_tokenizer(), random_model()
    (reply,) = plain_greedy(model, [tokenizer.encode("Hello")], [12])
    model.generation_config.update(eos_token_id=reply[-1])
    engine = Engine(model, tokenizer=tokenizer, dtype=torch.float32, compile=False)
    assert engine.generate("Hello") == [tokenizer.decode(reply[: reply.index(reply[-1])]).rstrip("�")]


def test_leaving_a_stock_models_stream_early_ends_its_thread():
    engine = Engine(stock_model("qwen2"), tokenizer=tiny_tokenizer())
    assert "".join(engine.stream("Hello", max_new_tokens=9)) == engine.generate("Hello", max_new_tokens=9)[0]
    threads, stream = threading.active_count(), engine.stream("Hello", min_new_tokens=100)
    assert next(stream)
    stream.close()
    assert threading.active_count() == threads
