import os
import random
import shutil
import subprocess

import gguf
import pytest
import torch
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from inkgpt.modeling import preset
from inkgpt.recipes import export
from inkgpt.tokenizer import encode_prompt
from inkgpt.tokenizer.bpe import SPLIT_PATTERN, train_bpe
from support.engines import random_model
from support.serving import chat_model, free_port, program
from support.stock_models import SCALED, stock_config, stock_model
from support.tokenizers import CORPUS, tiny_tokenizer, tokenizer_with_template

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on PATH")
CHATS = [
    [{"role": "user", "content": "你好, 12345!"}],
    [{"role": role, "content": f'{role} says "好"'} for role in ("system", "user", "assistant", "user")],
]
WORDS = [*"\n\t 你好，世界。1２é🙂'", "  ", "\r\n", "The", " capital", "'s", "'LL", "2024", "12345", "!?"]


def exported(folder, *parts, kind="f16"):
    for part in parts:
        part.save_pretrained(folder / "source")
    flags = {"model_name_or_path": folder / "source", "format": "gguf", "gguf_type": kind, "output_dir": folder / "out"}
    export.main([f"--{name}={value}" for name, value in flags.items()])
    return folder / "out" / f"model-{kind.lower()}.gguf"


def llama_server(file):
    port = free_port()
    flags = ["--offline", "--host", "127.0.0.1", "--port", port, "-t", 1, "-np", 1, "-c", 128, "--no-warmup"]
    return program(["llama-server", "-m", file, *flags, "-fit", "off", "-fa", "off"], port, "/health")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "f16") for name in ("gpt2", "llama-biased", "llama-linear", "llama3", "qwen2-yarn", "qwen3")),
        ("llama", "Q8_0"),
    ],
)
def test_llama_cpp_gives_the_stock_classes_probabilities(tmp_path, name, kind):
    model = stock_model(name, **({"hidden_act": "silu"} if name == "llama-biased" else {}))
    tokenizer, ids = tiny_tokenizer(), list(range(40, 100))
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    with llama_server(exported(tmp_path, model, tokenizer, kind=kind)) as server:
        ascii_reply = {"n_predict": 1, "logit_bias": [[tokenizer.encode("a")[0], 100]]}  # or the server may fail
        answer = server.post("/completion", json={"prompt": ids, "n_probs": 20} | ascii_reply).json()
    found = {entry["id"]: entry["logprob"] for entry in answer["completion_probabilities"][0]["top_logprobs"]}
    assert len(found) == 20
    assert found == pytest.approx(
        {token: expected[token].item() for token in found}, abs=0.01 if kind == "f16" else 0.1
    )


def with_split(tokenizer, *steps, use_regex):
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    return tokenizer


def trained_here():
    picker = random.Random(0)
    return train_bpe([*CORPUS, *("".join(picker.choices(WORDS, k=30)) for _ in range(50))], 400)


def like_smollm2():
    tokenizer = with_split(tokenizer_with_template("qwen2_5"), pre_tokenizers.Digits(True), use_regex=True)
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def like_llama3():
    split = pre_tokenizers.Split(Regex(SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated")
    tokenizer = with_split(tokenizer_with_template("llama3"), split, use_regex=False)
    tokenizer.backend_tokenizer.model.ignore_merges = True
    return tokenizer


@needs_llama_cpp
@pytest.mark.parametrize("make_tokenizer", [trained_here, like_smollm2, like_llama3])
def test_llama_cpp_gives_the_same_ids_and_stops_at_the_end_of_a_turn(tmp_path, make_tokenizer):
    tokenizer, picker = make_tokenizer(), random.Random(1)
    end_of_turn = tokenizer.convert_tokens_to_ids("<|eot_id|>" if make_tokenizer is like_llama3 else "<|im_end|>")
    with llama_server(exported(tmp_path, random_model(vocab_size=len(tokenizer) + 5), tokenizer)) as server:
        for _ in range(40):
            text = "".join(picker.choices(WORDS, k=12))
            found = server.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
            assert found == encode_prompt(tokenizer, text), text
        for chat in CHATS:
            text = server.post("/apply-template", json={"messages": chat}).json()["prompt"]
            found = server.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
            assert found == encode_prompt(tokenizer, chat)
        request = {"prompt": "Hello", "n_predict": 5, "logit_bias": [[end_of_turn, 100]], "return_tokens": True}
        answer = server.post("/completion", json=request).json()
    assert (answer["tokens"], answer["stop_type"], answer["content"]) == ([end_of_turn], "eos", "")


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama on PATH")
def test_ollama_writes_the_same_prompts_from_the_modelfile(tmp_path):
    model, tokenizer = chat_model()
    default = '{% if messages[0].role != "system" %}<|im_start|>system\n"""Be\u3000好"""<|im_end|>\n{% endif %}'
    tokenizer.chat_template = default + tokenizer.chat_template
    modelfile, port = exported(tmp_path, model, tokenizer).with_name("Modelfile"), free_port()
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    with program(["ollama", "serve"], port, "/api/version", env=env) as server:
        subprocess.run(["ollama", "create", "ours", "-f", modelfile], env=env, check=True)
        for chat in CHATS:
            request = {"model": "ours", "messages": chat, "stream": False, "_debug_render_only": True}
            written = server.post("/api/chat", json=request).json()["_debug_info"]["rendered_template"]
            assert written == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def test_transformers_reads_the_weights_back_and_the_file_names_no_folder(tmp_path):
    model, ids = stock_model("llama"), torch.tensor([[5, 6, 7, 8]])
    file = exported(tmp_path, model, tokenizer_with_template("qwen2_5"))
    back = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    torch.testing.assert_close(back(ids).logits, model(ids).logits, atol=0.02, rtol=0)
    assert sorted(path.name for path in file.parent.iterdir()) == ["Modelfile", file.name]
    assert 'PARAMETER stop "<|im_end|>"' in file.with_name("Modelfile").read_text()
    assert gguf.GGUFReader(file).get_field("general.name").contents() == "source"


def lowercasing():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def overflowing():
    model = random_model()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = 1e5
    return model


@pytest.mark.parametrize(
    ("make_parts", "cause"),
    [
        (lambda: [preset("classic")], "sinusoidal"),
        (lambda: [preset("gpt1")], "norm_position='post'"),
        (lambda: [preset("gpt2", hidden_act="relu")], "gpt2 architecture cannot have hidden_act='relu'"),
        (lambda: [stock_config("qwen3-odd")], "qkv_bias=True"),
        (lambda: [stock_config("qwen2", rope_parameters=SCALED | {"rope_type": "yarn", "beta_fast": 8})], "beta_fast"),
        (lambda: [stock_model("llama", AutoModelForSequenceClassification)], "only language models"),
        (lambda: [preset(), lowercasing()], "normalises text"),
        (lambda: [preset(), with_split(tiny_tokenizer(), pre_tokenizers.Punctuation(), use_regex=True)], "splits text"),
        (lambda: [overflowing(), tiny_tokenizer()], "blk.1.ffn_up.weight .* too large for f16"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_with_the_reason(tmp_path, make_parts, cause):
    with pytest.raises(SystemExit, match=cause):
        exported(tmp_path, *make_parts())
    assert not list(tmp_path.glob("out/*"))


def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(tmp_path, caplog):
    model, tokenizer = chat_model()
    tokenizer.chat_template = "{% for message in messages %}{{ loop.index }}: {{ message.content }}{% endfor %}"
    assert list(exported(tmp_path, model, tokenizer).parent.iterdir()) == [tmp_path / "out" / "model-f16.gguf"]
    assert "does not write every turn in the same way" in caplog.text
