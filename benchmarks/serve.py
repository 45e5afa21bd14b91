"""New tokens a second for one client and for many, from `inkgpt serve` and `transformers serve`.

The official openai client asks Dolly's questions, greedily. A client asks its next as soon as its last is answered.
"""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openai
from decode_llama_cpp import free_port, wait_until_ready
from decode_workloads import MODEL, conversations

INKGPT = [sys.executable, "-m", "inkgpt", "serve", "--model_name_or_path"]
TRANSFORMERS = [str(Path(sys.executable).with_name("transformers")), "serve", "--log-level=error"]
BATCHING = ["--continuous-batching", "--cb-block-size=32", "--cb-num-blocks=512", "--cb-max-batch-tokens=256"]
SERVERS = {
    "inkgpt": INKGPT,
    "inkgpt-single": [*INKGPT[:-1], "--batch_size=1", INKGPT[-1]],
    "transformers": TRANSFORMERS,
    "transformers-batching": [*TRANSFORMERS, *BATCHING],
    "transformers-batching-float32": [*TRANSFORMERS, *BATCHING, "--dtype=float32"],
}


@contextmanager
def running(command: list[str]) -> Iterator[tuple[int, int]]:
    """The server's port and process id."""
    port = free_port()
    with subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"], stdout=subprocess.DEVNULL) as server:
        try:
            wait_until_ready(server, port)
            yield port, server.pid
        finally:
            server.terminate()


async def measure(port: int, args: argparse.Namespace, questions: list[str], clients: int, max_tokens: int) -> str:
    waiting, tokens, waits = list(questions), [], []

    async def ask_in_turn(client: openai.AsyncOpenAI) -> None:
        while waiting:
            messages, asked = [{"role": "user", "content": waiting.pop(0)}], time.perf_counter()
            fields = {"temperature": 0, "max_tokens": max_tokens, "stream_options": {"include_usage": True}}
            first = None
            async for chunk in await client.chat.completions.create(
                model=args.model, messages=messages, stream=True, **fields
            ):
                if first is None and chunk.choices and chunk.choices[0].delta.content:
                    waits.append(first := time.perf_counter() - asked)
                if chunk.usage:
                    tokens.append(chunk.usage.completion_tokens)

    async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
        started = time.perf_counter()
        await asyncio.gather(*(ask_in_turn(client) for _ in range(clients)))
        seconds = time.perf_counter() - started
    return f"{clients} | {len(tokens)} | {sum(tokens)} | {sum(tokens) / seconds:.0f} | {statistics.median(waits):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True, help="holds the files named in decode_workloads.py")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--source", choices=("english", "chinese"), default="english")
    parser.add_argument("--passages", action="store_true", help="also ask the questions that come with a passage")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--requests", type=int, default=48, help="in all, for each number of clients")
    parser.add_argument("--max_tokens", type=int, default=128)
    parser.add_argument("--seed", type=int, default=1, help="picks the questions")
    args = parser.parse_args()
    asked = [row[0] for row in conversations(args.source, args.data_dir) if args.passages or "\n\n" not in row[0]]
    questions = random.Random(args.seed).sample(asked, args.requests + 2)
    print("| server | clients | requests | new tokens | tokens/s | median s to first text |\n" + "|---" * 6 + "|")
    for name in args.servers:
        with running([*SERVERS[name], args.model]) as (port, _):
            asyncio.run(measure(port, args, questions[:2], 2, 4))
            for clients in args.clients:
                row = asyncio.run(measure(port, args, questions[2:], clients, args.max_tokens))
                print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
