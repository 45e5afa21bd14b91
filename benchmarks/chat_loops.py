"""How often replies loop, decoded greedily and with the default sampling of `chat` and `serve`."""

import argparse
import random
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from decode_workloads import MODEL, conversations

from inkgpt.modeling.inference import Engine
from inkgpt.recipes.assistant.responder import DefaultSampling
from inkgpt.tokenizer import encode_prompt

RUN, TIMES = 12, 3  # a reply loops if it has one run of this many tokens this many times


def loops(reply: list[int]) -> bool:
    runs = Counter(tuple(reply[start : start + RUN]) for start in range(len(reply) - RUN + 1))
    return max(runs.values(), default=0) >= TIMES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True, help="holds the files named in decode_workloads.py")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--questions", type=int, default=24, help="in each language")
    args = parser.parse_args()
    engine = Engine(args.model)
    for source in ("english", "chinese"):
        short = [row[0] for row in conversations(source, args.data_dir) if len(row[0].encode()) < 150]
        questions = random.Random(1).sample(short, args.questions)
        prompts = [encode_prompt(engine.tokenizer, [{"role": "user", "content": text}]) for text in questions]
        for name, fields in {"greedy": {}, "default": asdict(DefaultSampling())}.items():
            fields |= {"max_new_tokens": 200, "stop_ids": engine.defaults["eos_token_id"], "seed": 1}
            looping = sum(map(loops, engine.generate_ids(prompts, **fields)))
            print(f"{source}, {name}: {looping} of {len(prompts)} replies loop", flush=True)


if __name__ == "__main__":
    main()
