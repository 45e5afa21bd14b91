"""What the engine's speed costs: its greedy text beside the stock class's, and its perplexity at each precision."""

import argparse
import gzip
import math
from pathlib import Path

import torch
from decode_workloads import conversations
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from inkgpt.modeling.inference import Engine
from inkgpt.modeling.inference.cache import KVCache, Prefill
from inkgpt.modeling.kernels.hardware import pick_device
from inkgpt.modeling.loading import load_tokenizer

WINDOW = 1024


@torch.inference_mode()
def perplexity(engine: Engine, ids: list[int]) -> float:
    """Over windows that do not overlap, through the engine's own weights and kernels."""
    decoder, precision, losses = engine.decoder, engine.precision, []
    decoder.pack(True)
    cache = KVCache(decoder.config, 1, WINDOW, precision.attention_dtype, precision.device)
    for start in range(0, len(ids) - WINDOW + 1, WINDOW):
        window = ids[start : start + WINDOW]
        logits = decoder.logits(decoder.read([Prefill(window[:-1], 0, 0, 0, precision)], cache))
        losses.append(F.cross_entropy(logits, torch.tensor(window[1:], device=precision.device)).item())
    return math.exp(sum(losses) / len(losses))


def compare_greedy(name: str, prompts: list[list[int]], device: torch.device, length: int = 48) -> None:
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    stock.generation_config.update(eos_token_id=None, do_sample=False)
    rows = (stock.generate(torch.tensor([ids], device=device), max_new_tokens=length) for ids in prompts)
    expected = [row[0, -length:].tolist() for row in rows]
    for compile in (False, True):
        for batch_size in (1, len(prompts)):
            engine = Engine(name, dtype=torch.float32, device=device, compile=compile, batch_size=batch_size)
            got = engine.generate_ids(prompts, max_new_tokens=length)
            same = sum(ours == theirs for ours, theirs in zip(got, expected, strict=True))
            print(
                f"float32, {compile=}, {batch_size=}: {same} of {len(prompts)} greedy replies equal the stock class's"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", type=torch.device, default=pick_device())
    parser.add_argument("--windows", type=int, default=24, help="of WikiText-2's test set, spread evenly; 0 skips it")
    parser.add_argument("--prompts", type=int, default=3, help="each of English and Chinese; 0 skips them")
    args = parser.parse_args()

    tokenizer = load_tokenizer(args.model)
    if args.prompts:
        rows = [
            row for source in ("english", "chinese") for row in conversations(source, args.data_dir)[: args.prompts]
        ]
        compare_greedy(args.model, [tokenizer.encode(prompt)[:256] for prompt, _ in rows], args.device)
    if args.windows:
        text = gzip.decompress((args.data_dir / "pretrain/en_wikitext2_test.txt.gz").read_bytes()).decode()
        whole = tokenizer.encode(text, verbose=False)
        starts = range(0, len(whole) - WINDOW, max(WINDOW, len(whole) // args.windows))[: args.windows]
        ids = [token for start in starts for token in whole[start : start + WINDOW]]
        reference = 0.0
        for options in ({"dtype": torch.float32}, {}, {"quantize": "int8"}):
            engine = Engine(args.model, device=args.device, **options)
            value = perplexity(engine, ids)
            reference = reference or value
            print(f"{engine.precision}: perplexity {value:.3f} ({value / reference - 1:+.2%}) on {len(ids):,} tokens")


if __name__ == "__main__":
    main()
