"""PPO's defaults in Chinese: a `classify` model rewards continuing Lu Xun's openings in the style of Wikipedia."""

import argparse
import json
import random
import re
from pathlib import Path

from inkgpt.recipes import classify, ppo
from inkgpt.recipes.data import load_records

SOURCES = {"lu_xun": "zh_lu_xun.txt.gz", "wikipedia": "zh_wikipedia_simplified_cmrc2018.txt.gz"}
SENTENCES, PROMPTS, OPENING = 1000, 1000, 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--model_name_or_path", required=True, help="a base model that knows Chinese")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/chinese-style"))
    args = parser.parse_args()

    folder = args.output_dir
    (folder / "styles").mkdir(parents=True, exist_ok=True)
    for label, name in SOURCES.items():
        text = " ".join(load_records(next(args.data_dir.rglob(name)), "text")["text"])
        sentences = sorted(set(re.findall(r"(?<=。)[^。\s]{15,60}。", text)))
        random.Random(0).shuffle(sentences)
        (folder / "styles" / f"{label}.txt").write_text("\n".join(sentences[:SENTENCES]), encoding="utf-8")
        if label == "lu_xun":
            openings = (sentence[:OPENING] for sentence in sentences[SENTENCES:][:PROMPTS])
            (folder / "prompts.txt").write_text("\n".join(openings), encoding="utf-8")

    start = f"--model_name_or_path={args.model_name_or_path}"
    classify.main([start, f"--dataset_name={folder / 'styles'}", f"--output_dir={folder / 'classify'}"])
    reward = [f"--reward_model_name_or_path={folder / 'classify'}", "--reward_label=wikipedia"]
    task = [f"--dataset_name={folder / 'prompts.txt'}", "--max_completion_length=24", "--max_steps=200"]
    ppo.main([start, *reward, *task, f"--output_dir={folder / 'ppo'}"])
    for stage in ("classify", "ppo"):
        figures = json.loads((folder / stage / "all_results.json").read_text())
        print(stage, {name: round(value, 3) for name, value in figures.items() if "eval_" in name})


if __name__ == "__main__":
    main()
