"""What the generation benchmark asks for: real prompts, and reply lengths that are fixed beforehand."""

import gzip
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen3Config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 8192}
TINY_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": True}
STOCK = ("inkgpt", "inkgpt-eager", "generate")
INT8 = ("inkgpt-int8", "inkgpt-int8-eager", "llama.cpp-q8")
BATCHED = (*STOCK, "generate_batch", "llama.cpp-q8")


@dataclass(frozen=True)
class Workload:
    contenders: tuple[str, ...]
    source: str = "english"
    batch_size: int = 1
    batches: int = 3
    new_tokens: int | None = 96  # None: as long as the data's own replies, between 8 and 192 tokens
    prompt_tokens: int | None = None  # for prose; None: a conversation under the chat template
    tiny: bool = False  # 5M random parameters in Qwen3's shape
    whole_command: bool = False  # time the whole process, with no warm-up and empty compiler caches


WORKLOADS = {
    "single": Workload(STOCK),
    "int8": Workload(INT8),
    "batch": Workload(BATCHED, batch_size=16, batches=1, new_tokens=None),
    "own-class": Workload(("inkgpt-class-generate", "generate")),
    "own-class-batch": Workload(("inkgpt-class-generate", "generate"), batch_size=16, batches=1, new_tokens=48),
    "own-class-pipeline": Workload(("inkgpt-class-pipeline", "pipeline")),
    "chinese": Workload(STOCK, "chinese"),
    "chinese-int8": Workload(INT8, "chinese"),
    "chinese-batch": Workload(BATCHED, "chinese", batch_size=16, batches=1, new_tokens=None),
    "multi-turn": Workload(STOCK, "multi-turn"),
    "multi-turn-batch": Workload(BATCHED, "multi-turn", batch_size=16, batches=1, new_tokens=None),
    "short": Workload(STOCK, "prose", batches=16, new_tokens=10, prompt_tokens=10),
    "long": Workload(STOCK, "prose", batches=2, prompt_tokens=1000),
    "long-int8": Workload(INT8, "prose", batches=2, prompt_tokens=1000),
    "long-batch": Workload(BATCHED, "prose", batch_size=4, batches=1, prompt_tokens=1000),
    "tiny": Workload(STOCK, batches=16, tiny=True),
    "tiny-batch": Workload((*STOCK, "generate_batch"), batch_size=16, batches=4, new_tokens=None, tiny=True),
    "command": Workload(("inkgpt-default", "generate"), batches=18, new_tokens=128, whole_command=True),
}


def conversations(source: str, data_dir: Path) -> list[list[str]]:
    """Each as the texts of its turns, the user's first and the assistant's last."""
    if source == "chinese":
        rows = json.loads(gzip.decompress((data_dir / "sft/zh_openassistant.json.gz").read_bytes()))
        return [[row["instruction"], row["output"]] for row in rows]
    name = "sft/en_dolly_6000.jsonl.gz" if source == "english" else "preference/en_hh_harmless_base_test.jsonl.gz"
    rows = [json.loads(line) for line in gzip.decompress((data_dir / name).read_bytes()).splitlines()]
    if source == "english":
        return [[f"{row['instruction']}\n\n{row['context']}".strip(), row["response"]] for row in rows]
    turns = (row["chosen"].replace("\n\nAssistant: ", "\n\nHuman: ").split("\n\nHuman: ")[1:] for row in rows)
    return [texts for texts in turns if len(texts) >= 4 and len(texts) % 2 == 0]


def requests(workload: Workload, data_dir: Path, tokenizer: Any, count: int, seed: int) -> list[tuple[list[int], int]]:
    """Prompt ids, and the length of the reply."""
    picker = random.Random(seed)
    if workload.prompt_tokens and workload.new_tokens:
        text = gzip.decompress((data_dir / "pretrain/en_wikitext2_valid.txt.gz").read_bytes()).decode()
        size = 10 * workload.prompt_tokens
        passages = (text[start : start + size] for start in picker.sample(range(len(text) - size), count))
        return [(tokenizer.encode(passage)[: workload.prompt_tokens], workload.new_tokens) for passage in passages]
    found = []
    for *turns, reply in picker.sample(conversations(workload.source, data_dir), count):
        messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        found.append((ids, workload.new_tokens or min(max(len(tokenizer.encode(reply)), 8), 192)))
    return found


def prepare(workload: Workload, data_dir: Path, folder: Path, seed: int, random_weights: bool) -> dict[str, Any]:
    tokenizer, source = AutoTokenizer.from_pretrained(MODEL), MODEL
    config = Qwen3Config(**TINY, **TINY_HEADS) if workload.tiny else AutoConfig.from_pretrained(MODEL)
    needs_weights = workload.tiny or random_weights
    with torch.device("cpu" if needs_weights else "meta"):
        model = AutoModelForCausalLM.from_config(config)
    if needs_weights:
        source = str(folder / "model")
        model.save_pretrained(source)
        tokenizer.save_pretrained(source)

    size = workload.batch_size
    found = requests(workload, data_dir, tokenizer, size * (workload.batches + 1), seed)
    prompts = [[token % config.vocab_size for token in ids] for ids, _ in found]
    lengths = [length for _, length in found]
    batches = [
        {"prompts": prompts[at : at + size], "lengths": lengths[at : at + size]} for at in range(0, len(found), size)
    ]
    warm_up = {"prompts": [ids[:64] for ids in batches[0]["prompts"]], "lengths": [8] * size}
    return {
        "model": source,
        "folder": str(folder),
        "warm_up": None if workload.whole_command else warm_up,
        "batches": batches[1:],
        "block_parameters": sum(weight.numel() for weight in model.model.layers.parameters()),
        "head_parameters": model.lm_head.weight.numel(),
    }
