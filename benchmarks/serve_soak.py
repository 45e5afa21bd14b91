"""Whether `inkgpt serve` keeps answering, with level memory, among malformed, oversized and abandoned requests.

Exits with status 1 if a request gets the wrong status, or a reply is left in progress.
"""

import argparse
import http.client
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
from decode_llama_cpp import call
from decode_workloads import MODEL, conversations
from serve import INKGPT, running

KINDS = {"whole": 5, "streamed": 5, "malformed": 3, "too large": 1, "too long": 1, "abandoned": 4, "cut off": 1}
STATUSES = {"whole": 200, "streamed": 200, "malformed": 400, "too large": 413, "too long": 400}
MALFORMED = [b"", b"{", b"[]", b"\xff\xfe", b"[" * 9999, b'{"messages": 1}', b'{"messages": [{"role": "user"}]}']
ROUNDS = 10


def send(port: int, questions: list[str], number: int) -> tuple[str, int | None]:
    picker = random.Random(number)
    (kind,) = picker.choices(list(KINDS), list(KINDS.values()))
    text = {"too large": "x" * 2_000_000, "too long": "word " * 10_000}.get(kind, picker.choice(questions)[:200])
    request = {"messages": [{"role": "user", "content": text}], "max_tokens": picker.randint(1, 12)}
    request |= {"stream": kind == "streamed", "logprobs": picker.random() < 0.2}
    if kind == "abandoned":
        request |= {"max_tokens": 3000, "min_tokens": 3000, "stream": picker.random() < 0.5}
    body = picker.choice(MALFORMED) if kind == "malformed" else json.dumps(request).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
        sent = body[: len(body) // 2] if kind == "cut off" else body
        connection.request("POST", "/v1/chat/completions", sent, {"Content-Length": str(len(body))})
        if kind not in STATUSES:
            time.sleep(picker.random() / 2)
            return kind, None
        response = connection.getresponse()
        response.read()
        return kind, response.status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True, help="holds the files named in decode_workloads.py")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--requests", type=int, default=1000)
    args = parser.parse_args()
    questions = [row[0] for row in conversations("english", args.data_dir)]
    probe = {"messages": [{"role": "user", "content": "Say hello."}], "temperature": 0, "max_tokens": 16}
    outcomes: Counter[tuple[str, int | None]] = Counter()
    with running([*INKGPT, args.model]) as (port, process_id), ThreadPoolExecutor(16) as pool:
        process, size = psutil.Process(process_id), args.requests // ROUNDS
        before = call(port, "/v1/chat/completions", probe)["choices"]
        print(f"at the start: {process.memory_info().rss / 1e6:.0f} MB")
        for done in range(size, args.requests + 1, size):
            outcomes.update(pool.map(partial(send, port, questions), range(done - size, done)))
            time.sleep(1)
            unfinished, memory = call(port, "/health")["unfinished_replies"], process.memory_info().rss
            print(f"{done}: {memory / 1e6:.0f} MB, {process.num_fds()} files, {unfinished} replies left", flush=True)
        unchanged = call(port, "/v1/chat/completions", probe)["choices"] == before
    print(dict(outcomes), f"\nthe same greedy reply as at the start: {unchanged}")
    raise SystemExit(bool(unfinished) or not unchanged or any(got != STATUSES.get(kind) for kind, got in outcomes))


if __name__ == "__main__":
    main()
