"""One contender of the generation benchmark, in a process of its own: `decode_contenders.py NAME JOB_FILE`.

A contender is a context manager that gives a function from prompts and reply lengths to the replies' ids.
Decoding is greedy, and stop tokens are ignored, so that every contender does the same work.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from decode_llama_cpp import llama_cpp, peak_resident

Job = dict[str, Any]
Generate = Callable[[list[list[int]], list[int]], list[list[int]]]


@contextmanager
def engine(job: Job, **options: Any) -> Iterator[Generate]:
    from inkgpt.modeling.inference import Engine

    ours = Engine(job["model"], device=job["device"], dtype=getattr(torch, job["dtype"]), **options)
    yield lambda prompts, lengths: ours.generate_ids(prompts, max_new_tokens=lengths)


def load(job: Job, own_class: bool = False, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM

    load_model = AutoModelForCausalLM.from_pretrained
    if own_class:
        from inkgpt.modeling.loading import load_model
    model = load_model(job["model"], dtype=getattr(torch, job["dtype"]), **options).to(job["device"])
    model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False)
    return model


@contextmanager
def generate(job: Job, static: bool = False, **options: Any) -> Iterator[Generate]:
    from transformers import CompileConfig

    model, settings = load(job, **options), {}
    if static:
        compiled = CompileConfig()
        compiled._compile_all_devices = True  # or it compiles on accelerators only
        longest = max(max(map(len, batch["prompts"])) + max(batch["lengths"]) for batch in job["batches"])
        settings = {"cache_implementation": "static", "compile_config": compiled, "max_cache_len": max(longest, 72)}

    def run(prompts: list[list[int]], lengths: list[int]) -> list[list[int]]:
        width, tensor = max(map(len, prompts)), partial(torch.tensor, device=model.device)
        ids = tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        with torch.inference_mode(not static):
            rows = model.generate(ids, attention_mask=mask, max_new_tokens=max(lengths), **settings)
        return [row[:length] for row, length in zip(rows[:, width:].tolist(), lengths, strict=True)]

    yield run


@contextmanager
def pipeline(job: Job, own_class: bool = False) -> Iterator[Generate]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    pipe = transformers.pipeline("text-generation", load(job, own_class), tokenizer=tokenizer, device=job["device"])

    def one(prompt: list[int], length: int) -> list[int]:
        settings = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False}
        return pipe(tokenizer.decode(prompt), return_tensors=True, **settings)[0]["generated_token_ids"][-length:]

    yield lambda prompts, lengths: list(map(one, prompts, lengths))


@contextmanager
def generate_batch(job: Job, page_size: int = 32, max_batch_tokens: int = 256) -> Iterator[Generate]:
    """Through its manager, which takes a length for each request and stays alive between batches."""
    from transformers import ContinuousBatchingConfig

    tokens = max(sum(map(len, batch["prompts"])) + sum(batch["lengths"]) for batch in job["batches"])
    pages = 2 * tokens // page_size + 64
    config = ContinuousBatchingConfig(page_size=page_size, num_blocks=pages, max_batch_tokens=max_batch_tokens)
    with load(job).continuous_batching_context_manager(continuous_batching_config=config) as manager:

        def run(prompts: list[list[int]], lengths: list[int]) -> list[list[int]]:
            names = [manager.add_request(ids, max_new_tokens=n) for ids, n in zip(prompts, lengths, strict=True)]
            results = {result.request_id: result for result in (manager.get_result(timeout=600) for _ in names)}
            return [results[name].generated_tokens for name in names]

        yield run


Q8_CACHE = ["--flash-attn", "on", "--cache-type-k", "q8_0", "--cache-type-v", "q8_0"]
CONTENDERS = {
    "inkgpt": partial(engine, compile=True),
    "inkgpt-eager": partial(engine, compile=False),
    "inkgpt-default": engine,
    "inkgpt-int8": partial(engine, quantize="int8", compile=True),
    "inkgpt-int8-eager": partial(engine, quantize="int8", compile=False),
    "inkgpt-class-generate": partial(generate, own_class=True),
    "inkgpt-class-pipeline": partial(pipeline, own_class=True),
    "generate": generate,
    "generate-eager-attention": partial(generate, attn_implementation="eager"),
    "generate-compiled": partial(generate, static=True),
    "pipeline": pipeline,
    "generate_batch": generate_batch,
    "generate_batch-large-pages": partial(generate_batch, page_size=256, max_batch_tokens=1024),
    "llama.cpp-q8": partial(llama_cpp, flags=Q8_CACHE),
    "llama.cpp-q8-default": partial(llama_cpp, flags=[]),
    "llama.cpp-q8-f32-cache": partial(llama_cpp, flags=["--cache-type-k", "f32", "--cache-type-v", "f32"]),
    "llama.cpp-q8-no-blas": partial(llama_cpp, flags=[*Q8_CACHE, "--ubatch-size", "31"]),
    "llama.cpp-q8-no-flash": partial(llama_cpp, flags=["--flash-attn", "off"]),
    "llama.cpp-q8-unified": partial(llama_cpp, flags=[*Q8_CACHE, "--kv-unified"]),
}


def main(name: str, job_file: str) -> None:
    job = json.loads(Path(job_file).read_text())
    with CONTENDERS[name](job) as run:
        if job["warm_up"]:
            run(**job["warm_up"])
        ready = time.time()
        replies = [run(**batch) for batch in job["batches"]]
        seconds = time.time() - ready
    if [list(map(len, rows)) for rows in replies] != [batch["lengths"] for batch in job["batches"]]:
        raise SystemExit("the replies are not of the lengths asked for")
    peak = job.get("server_peak") or peak_memory(torch.device(job["device"]))
    print(json.dumps({"launched": job.get("launched"), "ready": ready, "seconds": seconds, "peak": peak}))


def peak_memory(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_resident("self")


if __name__ == "__main__":
    main(*sys.argv[1:])
