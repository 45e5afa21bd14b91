"""Whether llama.cpp, and Ollama if it is on PATH, treat an exported model as transformers treats the original.

python benchmarks/export_llama_cpp.py runs/sft --data_dir DATA
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from decode_llama_cpp import call, free_port, wait_until_ready
from decode_workloads import conversations
from tokenizer_llama_cpp import AWKWARD

from inkgpt.modeling.inference import Engine
from inkgpt.recipes import export
from inkgpt.tokenizer import Messages, encode_prompt

TEXTS = 200  # of each language
FIRST_TOKENS = 8
NEW_TOKENS = 48


def sample(data_dir: Path, count: int) -> tuple[list[str], list[Messages]]:
    """Texts that mix English, Chinese and digits, and short conversations in both languages."""
    english, chinese = (conversations(source, data_dir)[:TEXTS] for source in ("english", "chinese"))
    pairs = enumerate(zip(english, chinese, strict=True))
    texts = [AWKWARD, *(f"{en[1][:300]}{37**number % 10**9}{zh[1][:300]} {number / 7}" for number, (en, zh) in pairs)]
    short = [[row for row in rows if len("".join(row).encode()) < 200] for rows in (english, chinese)]
    chats: list[Messages] = [[{"role": "user", "content": row[0]}] for rows in short for row in rows[: count // 2]]
    earlier = [{"role": "user", "content": "Hi, 你好"}, {"role": "assistant", "content": "Hello 123!"}]
    chats[0] = [{"role": "system", "content": "Be brief."}, *earlier, *chats[0]]
    chats[-1] = [*earlier, *chats[-1]]
    return texts, chats


@contextmanager
def running(command: list[Any], **environment: str) -> Iterator[subprocess.Popen]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=os.environ | environment, **quiet) as process:
        try:
            yield process
        finally:
            process.terminate()


def against_llama_cpp(file: Path, engine: Engine, texts: list[str], chats: list[Messages], replies: list[Any]) -> str:
    tokenizer, port, threads = engine.tokenizer, free_port(), torch.get_num_threads()
    command = ["llama-server", "--offline", "-m", file, "--port", port, "-t", threads, "-c", 512, "-np", 1]
    with running([*command, "--host", "127.0.0.1"]) as server:
        wait_until_ready(server, port)

        def ids(text: str) -> list[int]:
            return call(port, "/tokenize", {"content": text, "add_special": True})["tokens"]

        same_ids = sum(ids(text) == encode_prompt(tokenizer, text) for text in texts)
        prompts = [ids(call(port, "/apply-template", {"messages": chat})["prompt"]) for chat in chats]
        greedy = {"n_predict": NEW_TOKENS, "temperature": 0, "samplers": ["top_k"], "top_k": 1, "return_tokens": True}
        answers = [call(port, "/completion", {"prompt": prompt} | greedy) for prompt in prompts]
    failed = sum("error" in answer for answer in answers)  # as it does when a reply is not valid UTF-8
    pairs = [(answer.get("tokens", []), reply) for answer, reply in zip(answers, replies, strict=True)]
    ended = [answer for answer in answers if set(answer.get("tokens", ())) & set(engine.defaults["eos_token_id"])]
    stopped = sum(answer["stop_type"] == "eos" and "<|" not in answer["content"] for answer in ended)
    same_prompts = sum(got == encode_prompt(tokenizer, chat) for got, chat in zip(prompts, chats, strict=True))
    return (
        f"same ids {same_ids}/{len(texts)}; of {len(chats)} conversations: same prompt {same_prompts}, "
        f"first token {sum(got[:1] == want[:1] for got, want in pairs)}, "
        f"first {FIRST_TOKENS} {sum(got[:FIRST_TOKENS] == want[:FIRST_TOKENS] for got, want in pairs)}, "
        f"whole reply {sum(got == want for got, want in pairs)}, server errors {failed}; "
        f"stopped at the end of turn {stopped}/{len(ended)}"
    )


def against_ollama(folder: Path, engine: Engine, chats: list[Messages], replies: list[Any]) -> str:
    port, tokenizer = free_port(), engine.tokenizer
    environment = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(folder / "home"), "OLLAMA_NO_CLOUD": "1"}
    (folder / "home").mkdir()
    with running(["ollama", "serve"], **environment) as server:
        while server.poll() is None:
            with suppress(ConnectionError):
                call(port, "/api/version")
                break
            time.sleep(0.1)
        create = ["ollama", "create", "exported", "-f", folder / "Modelfile"]
        subprocess.run(create, env=os.environ | environment, check=True, capture_output=True)
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": NEW_TOKENS}
        request = {"model": "exported", "stream": False, "options": options | {"num_thread": torch.get_num_threads()}}
        answers = [call(port, "/api/chat", request | {"messages": chat}) for chat in chats]
    lengths = [len(encode_prompt(tokenizer, chat)) for chat in chats]
    texts = [tokenizer.decode(reply, skip_special_tokens=True).strip("\N{REPLACEMENT CHARACTER}") for reply in replies]
    same_lengths = sum(answer.get("prompt_eval_count") == n for answer, n in zip(answers, lengths, strict=True))
    same_texts = sum(answer["message"]["content"] == text for answer, text in zip(answers, texts, strict=True))
    stopped = sum(answer.get("done_reason") == "stop" for answer in answers)
    return f"of {len(chats)}: same prompt length {same_lengths}, whole reply {same_texts}, stopped {stopped}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data_dir", type=Path, required=True, help="holds the files named in decode_workloads.py")
    parser.add_argument("--conversations", type=int, default=20)
    args = parser.parse_args()
    texts, chats = sample(args.data_dir, args.conversations)
    engine = Engine(args.model, dtype=torch.float32, compile=False)
    prompts, stop_ids = [encode_prompt(engine.tokenizer, chat) for chat in chats], engine.defaults["eos_token_id"]
    replies = engine.generate_ids(prompts, max_new_tokens=NEW_TOKENS, stop_ids=stop_ids)
    print(f"in float32, {sum(reply[-1] in stop_ids for reply in replies)} replies end within {NEW_TOKENS} tokens")
    for kind in ("f16", "q8_0"):
        with tempfile.TemporaryDirectory() as folder:
            flags = {"model_name_or_path": args.model, "format": "gguf", "gguf_type": kind, "output_dir": folder}
            export.main([f"--{name}={value}" for name, value in flags.items()])
            file = Path(folder, f"model-{kind}.gguf")
            print(f"llama.cpp, {kind}: {against_llama_cpp(file, engine, texts, chats, replies)}", flush=True)
            if kind == "f16" and shutil.which("ollama"):
                print(f"Ollama, {kind}: {against_ollama(Path(folder), engine, chats, replies)}", flush=True)


if __name__ == "__main__":
    main()
