"""The jobs that are measured on a GPU, and their inputs: random weights of real shapes, and text."""

import json
import random
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

MAX_LENGTH = 1024
DOLLY = "en_dolly_6000.jsonl.gz"
GROUPED = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
SHAPES = {
    "qwen3-0.6b": GROUPED | {"model_type": "qwen3", "vocab_size": 151_936, "tie_word_embeddings": True}
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "llama-8b": GROUPED | {"model_type": "llama", "vocab_size": 128_256}
    | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "gemma3-1b": {"model_type": "gemma3_text", "vocab_size": 262_144, "head_dim": 256, "sliding_window": 512}
    | {"hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26}
    | {"num_attention_heads": 4, "num_key_value_heads": 1},
    "gpt2": {"model_type": "gpt2", "vocab_size": 50_304, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}  # fmt: skip
TINY_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 512}
TINY_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}


@dataclass(frozen=True)
class Workload:
    recipe: str
    shape: str
    batch_size: int
    timed_steps: int  # one pass over the rows, after passes that warm up
    contenders: tuple[str, ...] = ("inkgpt", "trl")
    flags: tuple[str, ...] = ()  # InkGPT's
    peer_micro_batch_size: int | None = None  # where the whole batch does not fit in 80 GB

    @property
    def uses_lora(self) -> bool:
        return "--use_peft" in self.flags


ALL_THREE = ("inkgpt", "inkgpt-uncompiled", "trl")
LEAN = ("--use_peft", "--activation_checkpointing", "--max_tokens_per_micro_batch=512")
WORKLOADS = {
    "sft-8": Workload("sft", "qwen3-0.6b", 8, 60, ALL_THREE),
    "sft-64": Workload("sft", "qwen3-0.6b", 64, 15, ALL_THREE),
    "reward": Workload("reward", "qwen3-0.6b", 8, 40),
    "dpo": Workload("dpo", "qwen3-0.6b", 8, 30),
    "gemma": Workload("sft", "gemma3-1b", 16, 20),
    "lora-8": Workload("sft", "llama-8b", 8, 20, flags=("--use_peft",)),
    "lora-64": Workload("sft", "llama-8b", 64, 4, flags=("--use_peft",), peer_micro_batch_size=16),
    "lora-memory": Workload("sft", "llama-8b", 8, 2, ("inkgpt-uncompiled",), LEAN),
    "qlora-memory": Workload("sft", "llama-8b", 8, 2, ("inkgpt-uncompiled",), (*LEAN, "--load_in_4bit")),
    "pretrain": Workload("pretrain", "gpt2", 256, 3, flags=("--optimizer=muon",), peer_micro_batch_size=64),
}


def read_conversations(data_dir: Path | None, row_count: int) -> list[list[dict[str, str]]]:
    """Dolly if `data_dir` has it, and otherwise the bundled samples, repeated to log-normal lengths."""
    from inkgpt.recipes import data

    if source := data_dir and next(data_dir.rglob(DOLLY), None):
        return data.load_records(str(source), "chat").shuffle(seed=0)["messages"][:row_count]
    print(f"{DOLLY} was not found, so the rows are synthetic.")
    samples = data.load_records(str(Path(data.__file__).parent / "samples" / "train.jsonl"), "chat")["messages"]
    draw, words = random.Random(0), [word for row in samples for turn in row for word in turn["content"].split()]

    def draw_turn(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(words, k=1 + int(draw.lognormvariate(3.6, 1.0))))}

    return [[draw_turn("user"), draw_turn("assistant")] for _ in range(row_count)]


def write_model(name: str, tokenizer, directory: Path, device: torch.device, is_tiny: bool, **overrides) -> None:
    shape = SHAPES[name] | ((TINY_SHAPE | ({} if name == "gpt2" else TINY_GROUPED)) if is_tiny else {}) | overrides
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape, **ids), dtype=torch.bfloat16)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def write_data(conversations: list, tokenizer, directory: Path, max_length: int) -> None:
    """For each recipe, RECIPE.jsonl for InkGPT and the same rows' token ids for the peer, in RECIPE.json."""
    from inkgpt.recipes.training import examples

    pairs = [  # the rejected reply is the next row's
        {"prompt": row[:-1], "chosen": row[-1:], "rejected": following[-1:]}
        for row, following in pairwise(conversations)
    ]
    sources = {
        "sft": ([{"messages": row} for row in conversations], examples.conversations(tokenizer, 10**6)),
        "dpo": (pairs, examples.labelled_pairs(tokenizer, "chat", 10**6)),
    }
    for recipe, (records, encoder) in sources.items():
        distinct = {json.dumps(record): encoder(record) for record in records}
        kept = {line: row for line, row in distinct.items() if not row["problem"] and row["tokens"] <= max_length}
        rows = [{column: row[column] for column in encoder.columns} for row in kept.values()]
        for name in [recipe, "reward"] if recipe == "dpo" else [recipe]:
            (directory / f"{name}.jsonl").write_text("\n".join(kept), encoding="utf-8")
            (directory / f"{name}.json").write_text(json.dumps(rows), encoding="utf-8")

    # Documents of about 1,000 tokens, as on the web.
    texts = [turn["content"] for row in conversations for turn in row]
    documents = ["\n".join(texts[start : start + 12]) for start in range(0, len(texts), 12)]
    (directory / "pretrain.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in documents), encoding="utf-8")
    ids = [token for row in tokenizer(documents, verbose=False).input_ids for token in (tokenizer.bos_token_id, *row)]
    windows = [{"input_ids": ids[start : start + max_length]} for start in range(0, len(ids) - max_length, max_length)]
    (directory / "pretrain.json").write_text(json.dumps(windows), encoding="utf-8")


def count_timed_tokens(workload: Workload, directory: Path) -> int:
    """Real tokens. Both sides of a pair count in full, also where their prompt is computed once."""
    rows = json.loads((directory / f"{workload.recipe}.json").read_text(encoding="utf-8"))
    timed = rows[: workload.timed_steps * workload.batch_size]
    if workload.recipe == "pretrain":  # its corpus is read again and again
        return workload.timed_steps * workload.batch_size * len(rows[0]["input_ids"])
    return sum(len(ids) for row in timed for column, ids in row.items() if column.endswith("_ids"))
