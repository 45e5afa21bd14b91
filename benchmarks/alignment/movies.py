"""The sentiment task: its files, made from Pang and Lee's movie sentences, and a judge that training never sees."""

import json
import random
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoTokenizer, PreTrainedModel, pipeline

from inkgpt.modeling import scoring
from inkgpt.modeling.inference import Engine
from inkgpt.modeling.kernels.hardware import pick_device, pick_dtype
from inkgpt.modeling.loading import load_model
from inkgpt.recipes import reward
from inkgpt.recipes.command_line import as_flags
from inkgpt.recipes.training.reward_model import RewardModel

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRAINING_PAIRS, JUDGED_PROMPTS, OPENING_WORDS = 1800, 400, 4
NEW_TOKENS, TEMPERATURE = 24, 0.7


def write_task(data_dir: Path, folder: Path) -> None:
    """Pairs to train on and to hold out. The latter's openings are the prompts: some for RL, and some to judge."""
    draw, sides = random.Random(0), []
    for mood in ("positive", "negative"):
        name = f"en_movie_sentences_{mood}_2500.txt"
        if (path := next(data_dir.rglob(name), None)) is None:
            raise SystemExit(f"{name} is not under {data_dir}")
        lines = [line.strip() for line in path.read_text(encoding="utf-8").splitlines()]
        sides.append(draw.sample(lines, len(lines)))
    pairs = [{"chosen": good, "rejected": bad} for good, bad in zip(*sides, strict=True)]
    held_out = pairs[TRAINING_PAIRS:]
    openings = sorted({" ".join(text.split()[:OPENING_WORDS]) for pair in held_out for text in pair.values()})
    prompts = [{"prompt": opening} for opening in draw.sample(openings, len(openings))]
    files = {"pairs": pairs[:TRAINING_PAIRS], "held_out_pairs": held_out}
    files |= {"judged": prompts[:JUDGED_PROMPTS], "prompts": prompts[JUDGED_PROMPTS:]}
    for name in ("pairs", "held_out_pairs"):
        moods = {"chosen": "positive", "rejected": "negative"}
        rows = [{"text": text, "label": moods[side]} for pair in files[name] for side, text in pair.items()]
        files[name.replace("pairs", "labelled")] = rows
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def prepare(data_dir: Path, folder: Path) -> Path:
    """The task's files, and its reward model. A finished run is not trained again."""
    write_task(data_dir, folder)
    reward.main([*data_flags(folder, "pairs"), f"--output_dir={folder / 'reward'}", "--save_strategy=no"])
    return folder


def data_flags(folder: Path, name: str) -> list[str]:
    files = [f"--dataset_name={folder / name}.jsonl", f"--eval_dataset_name={folder}/held_out_{name}.jsonl"]
    return [f"--model_name_or_path={POLICY}", *files, "--eval_on_start=false"]


def online_flags(folder: Path, seed: int) -> list[str]:
    """The task, and otherwise the defaults."""
    given = {"model_name_or_path": POLICY, "dataset_name": folder / "prompts.jsonl", "seed": seed}
    return as_flags(given | {"reward_model_name_or_path": folder / "reward", "max_completion_length": NEW_TOKENS})


class Judge:
    def __init__(self, folder: Path) -> None:
        self.prompts = [json.loads(line)["prompt"] for line in (folder / "judged.jsonl").read_text().splitlines()]
        self.tokenizer = AutoTokenizer.from_pretrained(POLICY)
        self.device = pick_device()
        self.dtype = pick_dtype(self.device)
        self.classifier = pipeline("text-classification", JUDGE, dtype=self.dtype, device=self.device, batch_size=32)
        self.reference = load_model(POLICY).to(self.device)
        self.reward_model = RewardModel.load(str(folder / "reward"))
        self.reward_model.model.to(self.device)

    @torch.no_grad()
    def __call__(self, policy: str | Path | PreTrainedModel) -> dict[str, float]:
        model = (load_model(policy) if isinstance(policy, str | Path) else policy).to(self.device)
        starts = self.tokenizer(self.prompts)["input_ids"]
        sampling = {"max_new_tokens": NEW_TOKENS, "temperature": TEMPERATURE, "stop_ids": [self.tokenizer.eos_token_id]}
        replies = Engine(model, tokenizer=self.tokenizer, compile=False).generate_ids(starts, seed=1234, **sampling)
        self.texts = self.tokenizer.decode(replies, skip_special_tokens=True)
        ids = [start + reply for start, reply in zip(starts, replies, strict=True)]
        labels = [[-100] * len(start) + reply for start, reply in zip(starts, replies, strict=True)]
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            own, start = (
                sum(
                    scoring.compute_log_probs(scorer, ids[at : at + 32], labels[at : at + 32], TEMPERATURE).sum().item()
                    for at in range(0, len(ids), 32)
                )
                for scorer in (model, self.reference)
            )
            rewards = self.reward_model.score([{"prompt": prompt} for prompt in self.prompts], self.texts, 1024)
        bigrams = [pair for reply in replies for pair in pairwise(reply)]
        return {
            "positive": sum(row["label"] == "POSITIVE" for row in self.classifier(self.texts)) / len(ids),
            "reward": sum(rewards) / len(ids),
            "kl": (own - start) / len(ids),
            "distinct_bigrams": len(set(bigrams)) / len(bigrams),
            "length": sum(map(len, replies)) / len(ids),
        }
