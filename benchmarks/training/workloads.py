"""The training jobs that are measured, and the files that product and peers both start from."""

import json
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from inkgpt.modeling import InkGPTForCausalLM, preset
from inkgpt.modeling.checkpoints import to_stock
from inkgpt.modeling.loading import load_tokenizer
from inkgpt.modeling.scoring import get_packed_length, get_shared_prefix_length
from inkgpt.recipes.data import load_records
from inkgpt.recipes.training import examples
from inkgpt.recipes.training.arguments import ModelArguments
from inkgpt.recipes.training.base_model import BaseModel

SMOLLM2, GPT2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "distilbert/distilgpt2"
DOLLY, HH, CHINESE = "en_dolly_6000.jsonl.gz", "en_hh_harmless_base_test.jsonl.gz", "zh_openassistant.json.gz"
MOVIES = "en_movie_sentences_positive_2500.txt"
SYSTEM_PROMPT = "Answer briefly and plainly, and say so when the text does not hold the answer."
ONLINE = ("ppo", "grpo")
GENERATIONS = 4  # GRPO's replies to each of the batch's prompts
MAX_LENGTH = 1024
SPARE = 3  # rows drawn for each that is used
WARM_UP = 2  # steps counted as start-up: the optimizer's state is made in the first, and memory peaks in the second


@dataclass(frozen=True)
class Workload:
    recipe: str
    model: str
    data: str
    lora: bool = False
    batch: int = 8
    steps: int = 10
    whole: bool = False  # time the whole command, from its start to the saved model and checkpoint
    lengths: tuple[int, int] = (1, MAX_LENGTH)  # only rows of this many tokens are taken
    system_words: int = 0  # every row gets the same system prompt, of this length


WORKLOADS = {
    "sft": Workload("sft", SMOLLM2, DOLLY),
    "sft-lora": Workload("sft", SMOLLM2, DOLLY, lora=True),
    "sft-gpt2": Workload("sft", GPT2, DOLLY),
    "sft-gpt2-lora": Workload("sft", GPT2, DOLLY, lora=True),
    "reward": Workload("reward", SMOLLM2, HH, steps=7),
    "ppo": Workload("ppo", DISTILGPT2, MOVIES, batch=16, steps=4),
    "dpo": Workload("dpo", SMOLLM2, HH, batch=4, steps=5),
    "dpo-short": Workload("dpo", SMOLLM2, "en_instruction_chosen_rejected.json"),
    "grpo": Workload("grpo", DISTILGPT2, MOVIES, batch=8, steps=4),
    "sft-chinese": Workload("sft", SMOLLM2, CHINESE, batch=4, steps=6),
    "sft-short": Workload("sft", SMOLLM2, DOLLY, lengths=(15, 30)),
    "sft-long": Workload("sft", SMOLLM2, DOLLY, batch=2, steps=5, lengths=(900, MAX_LENGTH)),
    "sft-system": Workload("sft", SMOLLM2, DOLLY, steps=6, system_words=150),
    "sft-5m": Workload("sft", "5m", DOLLY),
    "sft-command": Workload("sft", SMOLLM2, DOLLY, steps=14, whole=True),
}


def prepare(workload: Workload, data_dir: Path, folder: Path, seed: int) -> None:
    """Write stock-class weights, the records, and their token ids for the peers."""
    name = workload.model
    if name == "5m":
        name, tokenizer = str(folder / "random"), load_tokenizer(SMOLLM2)
        shape = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
        InkGPTForCausalLM(preset("tiny", vocab_size=len(tokenizer), **shape)).save_pretrained(name)
        tokenizer.save_pretrained(name)
    heads = ["reward"] * (workload.recipe in ("reward", *ONLINE)) + ["causal_lm"] * (workload.recipe != "reward")
    for head in heads:
        base = BaseModel.of(ModelArguments(name), head, seed=0)
        if workload.recipe not in ONLINE:
            base.use_chat()
        to_stock(base.load()).save_pretrained(folder / head)
        base.tokenizer.save_pretrained(folder / head)

    kind, encoder = {
        "sft": ("chat", examples.conversations(base.tokenizer, 10**6)),
        "reward": ("preference", examples.pairs(base.tokenizer, "chat", 10**6)),
        "dpo": ("preference", examples.labelled_pairs(base.tokenizer, "chat", 10**6)),
        **dict.fromkeys(ONLINE, ("prompt", examples.prompts(base.tokenizer, "text", 10**6))),
    }[workload.recipe]
    source = next(data_dir.rglob(workload.data), None)
    if source is None:
        raise SystemExit(f"{workload.data} is not under {data_dir}")
    records, rows, wanted = [], [], workload.batch * workload.steps
    for record in load_records(str(source), kind).shuffle(seed=seed):
        if workload.recipe in ONLINE:
            record = {"prompt": " ".join(record["prompt"].split()[:8])}
        if workload.system_words:
            system = " ".join(islice(cycle(SYSTEM_PROMPT.split()), workload.system_words))
            record["messages"].insert(0, {"role": "system", "content": system})
        row = encoder(record)
        if row["tokens"] and workload.lengths[0] <= row["tokens"] <= workload.lengths[1] and record not in records:
            records.append(record)
            rows.append({column: row[column] for column in encoder.columns if column != "record"})
        if len(rows) == (1 + SPARE) * wanted:
            break
    if len(rows) < wanted:
        raise SystemExit(f"{source} has {len(rows)} rows that suit this workload, and {wanted} are needed")
    # The second step gets the longest of the spare rows, so that the contenders' heaps do most of their growing before
    # they are timed. The timed rows stay as they were drawn.
    spare = sorted(range(wanted, len(rows)), key=lambda index: -max(map(len, rows[index].values())))
    for items in (records, rows):
        for place, index in enumerate([] if workload.whole else spare[: workload.batch // 2], start=workload.batch):
            items[place] = items[index]
        del items[wanted:]
    (folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    (folder / "rows.json").write_text(json.dumps(rows), encoding="utf-8")


def work_by_step(workload: Workload, folder: Path) -> list[tuple[int, float]]:
    """For each step, its real tokens (episodes, in RL), and the operations that their projections need."""
    rows = json.loads((folder / "rows.json").read_text(encoding="utf-8"))
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder / ("reward" if workload.recipe == "reward" else "causal_lm"))
        blocks = AutoModelForCausalLM.from_config(config).base_model.num_parameters(exclude_embeddings=True)
    head = config.vocab_size * config.hidden_size
    work = []
    for at in range(0, len(rows), workload.batch):
        batch = rows[at : at + workload.batch]
        tokens = sum(len(ids) for row in batch for column, ids in row.items() if column.endswith("_ids"))
        labels = sum(label != -100 for row in batch for column in row if "labels" in column for label in row[column])
        if workload.recipe == "ppo":  # 4 epochs of policy and critic, and forward passes of all four models
            labels = 32 * len(batch)
            work.append((len(batch), (tokens + labels) * blocks * (4 * 12 + 10) + labels * head * (4 * 6 + 6)))
        elif workload.recipe == "grpo":  # one pass of the policy, and forward passes of it, its reference and the judge
            labels = 32 * len(batch)
            operations = (tokens + labels) * blocks * 12 + labels * head * 10
            work.append((GENERATIONS * len(batch), GENERATIONS * operations))
        else:
            passes = (4 if workload.lora else 6) + 2 * (workload.recipe == "dpo")
            families = [[ids for column, ids in row.items() if column.endswith("_ids")] for row in batch]
            distinct = sum(map(get_packed_length, families)) - (len(batch) - 1) * get_shared_prefix_length(families)
            work.append((tokens, passes * (distinct * blocks + labels * head)))
    return work
