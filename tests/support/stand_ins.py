"""Small files and models under the names that the docs use."""

import csv
import json
import shutil
from importlib.resources import files

import yaml
from openpyxl import Workbook
from transformers import AutoModelForSequenceClassification

from inkgpt.__main__ import main
from inkgpt.modeling.loading import DEFAULT_BASE, DEFAULT_CHAT_MODEL
from inkgpt.recipes.assistant.fact_check import DEFAULT_ENTAILMENT_MODEL
from inkgpt.recipes.assistant.guard import DEFAULT_GUARD
from inkgpt.recipes.assistant.revision_folder import PAIRS, SFT_DATA
from inkgpt.recipes.scratch import read_stages
from inkgpt.tokenizer import ensure_chat_template
from support.recipes import WORDS, preference_rows, run_recipe, write_rows
from support.stock_models import stock_model
from support.tokenizers import tiny_tokenizer

CONTEXT = 2048  # a prompt with examples is long, in tokens of little more than a byte
HUB_MODELS = (DEFAULT_BASE, DEFAULT_CHAT_MODEL, DEFAULT_GUARD, DEFAULT_ENTAILMENT_MODEL)
ONE_STEP = {"max_steps": 1, "bf16": False, "use_cpu": True}
SHORT_WINDOWS = {"max_length": 32, "per_device_train_batch_size": 2, "bf16": False, "num_samples": 0}
PROSE = (
    *("books.txt", "lu_xun.txt", "wikipedia.txt", "held_out.txt"),
    *(f"{folder}/a.txt" for folder in ("my_text", "books", "corpus", "english", "中文", "manuals")),
)


def write_stand_ins(folder):
    """A folder named like a Hub id is read in its place, so no default has to be patched."""

    def path(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    write_data(path)
    write_settings(path)
    write_models(path)
    return folder


def write_data(path):
    def write_table(name, rows, encoding="utf-8", **dialect):
        with path(name).open("w", encoding=encoding, newline="") as file:
            csv.writer(file, **dialect).writerows(rows)

    samples = files("inkgpt.recipes.data").joinpath("samples/train.jsonl").read_text(encoding="utf-8")
    prose = [row["chosen"] for row in map(json.loads, samples.splitlines())]
    for start, name in enumerate(PROSE):
        path(name).write_text("\n<|endoftext|>\n".join((prose * 2)[10 * start :][:60]), encoding="utf-8")

    pairs = preference_rows(24)
    chats = [{"messages": row["prompt"] + row["chosen"]} for row in pairs]
    sums = [(f"{n} plus one?", str(n + 1)) for n in range(24)]
    solved = [{"question": question, "answer": answer} for question, answer in sums]
    for rows, names in (
        (pairs, ["pairs.jsonl", "runs/chat/votes.jsonl", f"runs/constitutional/{PAIRS}"]),
        (chats, ["chats.jsonl", "dolly.jsonl", "mine/a.jsonl", f"runs/constitutional/{SFT_DATA}"]),
        (solved, ["solved.jsonl", "gsm8k_test.jsonl", "owner/dataset/train.jsonl"]),
        (
            [{"text": "One plus one is two, and the capital of France is Paris"}],
            ["lambada.jsonl", "lambada_test.jsonl"],
        ),
    ):
        for name in names:
            write_rows(path(name), rows)
    path("openassistant_zh.json").write_text(json.dumps(chats), encoding="utf-8")
    for name in ("prompts.txt", "questions.txt"):
        path(name).write_text("\n".join(question for question, _ in sums), encoding="utf-8")
    path("questions-words.txt").write_text(": words\nthe a is and\n", encoding="utf-8")

    write_table("sums.csv", [("question", "answer"), *sums])
    write_table("问答.csv", [("问题", "答案"), *sums], "gbk")
    write_table("quiz.csv", [("question", "A", "B", "answer"), *((*row, "0", "A") for row in sums[:4])])
    write_table("pairs.tsv", [(f"Number {n}.", f"第{n}号。") for n in range(12)], delimiter="\t")
    reviews = [(f"{WORDS[n % 10]} {n}", ("safe", "unsafe")[n % 2]) for n in range(24)]
    write_table("reviews.csv", [("text", "label"), *reviews])
    write_workbook(path("faq.xlsx"), [("Frage", "Antwort"), *sums])
    path("my_rewards.py").write_text("def brevity(completion_ids):\n    return [-len(ids) for ids in completion_ids]\n")


def write_workbook(path, rows):
    workbook = Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)


def write_settings(path):
    stages = {name: flags | ONE_STEP for name, flags in read_stages("cpu").items()}
    stages["train_tokenizer"] = {"vocab_size": 400}
    stages["pretrain"] |= {"preset": None, "depth": 1, "num_samples": 0}
    stages["ppo"] |= {"max_completion_length": 4, "max_eval_prompts": 2, "per_device_train_batch_size": 2}
    for name, settings in {"stages": stages, "ladder": SHORT_WINDOWS, "step": SHORT_WINDOWS | ONE_STEP}.items():
        path(f"tiny-{name}.yaml").write_text(yaml.safe_dump(settings))


def write_models(path):
    def save(name, tokenizer, **options):
        stock_model("llama", max_position_embeddings=CONTEXT, **options).save_pretrained(path(name))
        tokenizer.save_pretrained(path(name))

    def classifier(*labels):
        return {"auto_class": AutoModelForSequenceClassification, "id2label": dict(enumerate(labels))}

    plain, chat = tiny_tokenizer(), tiny_tokenizer()
    ensure_chat_template(chat)
    plain.save_pretrained(path("tok-4096"))
    save(DEFAULT_BASE, plain)
    save(DEFAULT_CHAT_MODEL, chat)
    save(DEFAULT_ENTAILMENT_MODEL, plain, **classifier("entailment", "neutral", "contradiction"))
    for name in ("runs/classify", DEFAULT_GUARD):  # a chat model of random weights gives no verdict, and is refused
        save(name, plain, **classifier("safe", "unsafe"))

    main(["convert", f"--model_name_or_path={path(DEFAULT_BASE)}", f"--output_dir={path('runs/pretrain')}"])
    run_recipe("sft", path(DEFAULT_BASE), path("pairs.jsonl"), path("runs/sft"), max_steps=1)
    run_recipe("reward", path("runs/sft"), path("pairs.jsonl"), path("runs/reward"), max_steps=1)
    shutil.copytree(path("runs/sft"), path("runs/ppo"))
