"""How many planted near-duplicates `inkgpt prepare_corpus` removes, and how fast, beside datatrove.

python benchmarks/corpus_duplicates.py english.txt chinese.txt

Each file holds documents between <|endoftext|> lines. One edited copy of each is added. Both sides run in this process,
on one core, and are timed by its CPU time, without imports. Needs `pip install datatrove orjson "xxhash<4"`.
"""

import argparse
import contextlib
import io
import json
import random
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from datatrove.pipeline import dedup
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.logging import logger
from datatrove.utils.word_tokenizers import WordTokenizer

from inkgpt.recipes import prepare_corpus
from inkgpt.recipes.data import load_records

WORD = re.compile(r"[\u4e00-\u9fff]|[^\s\u4e00-\u9fff]+")
WORD_WITH_SPACE = re.compile(rf"(?:{WORD.pattern})\s*")
Edit = Callable[[list[str], list[str], random.Random], list[str]]


def replacing(share: float) -> Edit:
    def edit(words: list[str], others: list[str], chance: random.Random) -> list[str]:
        places = set(chance.sample(range(len(words)), max(1, round(share * len(words)))))
        return [chance.choice(others) if place in places else word for place, word in enumerate(words)]

    return edit


EDITS: dict[str, Edit] = {
    "1% of words replaced": replacing(0.01),
    "3% of words replaced": replacing(0.03),
    "5% of words replaced": replacing(0.05),
    "last 10% cut": lambda words, others, chance: words[: len(words) * 9 // 10],
    "10% of other text added": lambda words, others, chance: others[: len(words) // 10] + words,
    "case and spacing changed": lambda words, others, chance: [f"{word.upper()} " for word in words],
}


def plant(documents: list[str]) -> list[tuple[str, str]]:
    """Each document with "original", then each copy with the name of its edit."""
    chance, names, copies = random.Random(0), list(EDITS), []
    for index, document in enumerate(documents):
        words, others = WORD_WITH_SPACE.findall(document), WORD_WITH_SPACE.findall(chance.choice(documents))
        name = names[index % len(names)]
        copies.append((name, "".join(EDITS[name](words, others, chance))))
    return [("original", document) for document in documents] + copies


def ours(folder: Path) -> set[int]:
    """The indices of the documents that are removed."""
    with contextlib.redirect_stdout(io.StringIO()):
        flags = ["--dataset_name", str(folder / "input"), "--output_dir", str(folder / "ours"), "--num_proc", "1"]
        prepare_corpus.main(flags)
    log = (folder / "ours" / "removed.log").read_text(encoding="utf-8")
    return {int(line) - 1 for line in re.findall(r'^\w+\t"[^"]*, line (\d+)"', log, re.MULTILINE)}


class Characters(WordTokenizer):
    """In place of datatrove's own, which are slower, and each for one language."""

    def word_tokenize(self, text: str) -> list[str]:
        return WORD.findall(text)

    sent_tokenize = span_tokenize = None


def datatrove(config: dedup.MinhashConfig) -> Callable[[Path], set[int]]:
    """Its four MinHash stages and nothing else: no cleaning and no filters."""

    def run(folder: Path) -> set[int]:
        signatures, buckets, removals, output = (str(folder / str(config) / name) for name in "abcd")
        reader = JsonlReader(str(folder / "input"))
        dedup.MinhashDedupSignature(signatures, config, Characters()).run(reader.run())
        for bucket in range(config.num_buckets):
            dedup.MinhashDedupBuckets(signatures, buckets, config=config).run(None, bucket, config.num_buckets)
        dedup.MinhashDedupCluster(buckets, removals, config).run()
        kept = JsonlWriter(output, compression=None).run(dedup.MinhashDedupFilter(removals).run(reader.run()))
        indices = {int(document.id.rpartition("/")[2]) for document in kept}
        return set(range((folder / "input" / "planted.jsonl").read_bytes().count(b"\n"))) - indices

    return run


def measure(source: str) -> None:
    planted = plant(list(dict.fromkeys(load_records(source, "text")["text"])))
    megabytes = sum(len(text.encode()) for _, text in planted) / 1e6
    contenders = {
        "InkGPT": ours,
        "datatrove, defaults": datatrove(dedup.MinhashConfig()),
        "datatrove, 3-grams, 20 x 6": datatrove(dedup.MinhashConfig(3, 20, 6)),
    }
    print(f"\n{Path(source).name}: {len(planted):,} documents, {megabytes:.1f} MB. Share removed:")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch)).joinpath("input").mkdir()
        lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for _, text in planted)
        (folder / "input" / "planted.jsonl").write_text(lines, encoding="utf-8")
        for name, contender in contenders.items():
            start = time.process_time()
            removed = contender(folder)
            print(f"{name}: {megabytes / (time.process_time() - start):.1f} MB/s")
            # Either of a pair may be the one that goes.
            half = len(planted) // 2
            for edit in [*EDITS, "all"]:
                pairs = [index for index in range(half) if edit in ("all", planted[half + index][0])]
                caught = sum(index in removed or half + index in removed for index in pairs)
                print(f"  {edit}: {caught / len(pairs):.1%}")
            print(f"  both of a pair: {sum(index in removed and half + index in removed for index in range(half))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+")
    logger.disable("datatrove")
    for source in parser.parse_args().sources:
        measure(source)


if __name__ == "__main__":
    main()
