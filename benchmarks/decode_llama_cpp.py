"""llama.cpp as a contender: the same weights as a Q8_0 file, behind its own server on the loopback interface."""

import http.client
import json
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch


def write_gguf(name: str, path: Path) -> None:
    from inkgpt.modeling.checkpoints import gguf_model
    from inkgpt.modeling.loading import load_model, load_tokenizer

    tokenizer = load_tokenizer(name)
    # Only ids go in and out, and the server fails on a reply that is not valid UTF-8, so every token is spelt in ASCII.
    tokens = tokenizer.get_vocab().items()
    in_ascii = {token if tokenizer.decode(index).isascii() else f"[{index}]": index for token, index in tokens}
    tokenizer.get_vocab = lambda: in_ascii
    gguf_model.write_gguf(load_model(name), tokenizer, path, "q8_0")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def peak_resident(process: int | str) -> int:
    """In bytes, on Linux. `getrusage` would also count the memory of the parent at the fork."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def call(port: int, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return json.load(connection.getresponse())


def wait_until_ready(server: subprocess.Popen, port: int) -> None:
    while server.poll() is None:
        with suppress(ConnectionError):
            if call(port, "/health").get("status") == "ok":
                return
        time.sleep(0.05)
    raise SystemExit(f"{server.args[0]} has stopped")


@contextmanager
def llama_cpp(job: dict[str, Any], flags: list[str]) -> Iterator[Any]:
    slots = len(job["batches"][0]["prompts"])
    longest = max(max(map(len, batch["prompts"])) + max(batch["lengths"]) for batch in job["batches"])
    port = free_port()
    settings = {
        "--model": Path(job["folder"], "model.gguf"),
        "--host": "127.0.0.1",
        "--port": port,
        "--threads": torch.get_num_threads(),
        "--parallel": slots,
        "--ctx-size": slots * max(longest + 8, 256),
        "--n-gpu-layers": 0 if job["device"] == "cpu" else 999,
        "--cache-ram": 0,  # or it spends time saving each finished conversation
    }
    command = ["llama-server", "--offline", *flags, *(str(part) for pair in settings.items() for part in pair)]

    def complete(prompt: list[int], length: int) -> list[int]:
        greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "ignore_eos": True}
        answer = call(port, "/completion", {"prompt": prompt, "n_predict": length, "return_tokens": True} | greedy)
        if "error" in answer:
            raise SystemExit(f"llama-server: {answer['error']}")
        return answer["tokens"]

    job["launched"] = time.time()  # its start-up does not include this process's Python imports
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server, ThreadPoolExecutor(slots) as pool:
        try:
            wait_until_ready(server, port)
            yield lambda prompts, lengths: list(pool.map(complete, prompts, lengths))
            job["server_peak"] = peak_resident(server.pid)
        finally:
            server.terminate()
