"""Show what the Transformer bought: the classic models, on the same text and with the same tokenizer as a GPT."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from inkgpt.modeling.baselines import SMOOTHINGS, NgramConfig
from inkgpt.modeling.presets import of_depth
from inkgpt.recipes.classics import contextual_vectors, language_models, report, translator, word_vectors
from inkgpt.recipes.classics.arguments import LANGUAGE_MODELS, NETWORKS, WORD_VECTORS, BaselineArguments
from inkgpt.recipes.classics.parallel_text import read_pairs, split_pairs
from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.data.texts import load_texts
from inkgpt.recipes.extras import require_extra
from inkgpt.recipes.publishing.conversion import check_unused
from inkgpt.recipes.training.base_model import fingerprint
from inkgpt.recipes.training.pretraining.arguments import CorpusArguments, StartArguments
from inkgpt.recipes.training.pretraining.corpus import load_corpus
from inkgpt.recipes.training.pretraining.start import CLASSIC_WINDOW, base_tokenizer

logger = logging.getLogger("inkgpt.recipes.baselines")  # __name__ is "__main__" under a launcher

MARKER = ".baselines"  # makes a folder ours to write in again, and holds a hash of its models' text and tokenizer
WORDS_MARKER = ".baselines-words"  # holds a hash of the word vectors' text


@command
def main(argv: Sequence[str] | None = None) -> None:
    data, args = parse_arguments(CorpusArguments, BaselineArguments, argv=argv)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError("baselines runs on one process; on several, launch `pretrain --architecture NAME`")
    if args.among(WORD_VECTORS):
        require_extra("baselines", "gensim")
    if args.parallel_file:
        require_extra("baselines", "sacrebleu", "jiwer", "rouge_score")
    # A fault in these must not wait for the end of training.
    for sentence in args.sentences or []:
        contextual_vectors.Marked.parse(sentence)
    analogies = word_vectors.read_analogies(args.analogy_file, data.encoding) if args.analogy_file else []
    folder = Path(args.output_dir).expanduser()
    if args.parallel_file:
        parallel = read_pairs(args.parallel_file, args.parallel_columns, data.encoding, data.max_skipped_fraction)
        pairs, held_out = split_pairs(parallel)
        training = pairs, args.depth, args.max_minutes, args.seed, folder / "translator"
        spent = translator.finished_run(*training)
    if not (folder / MARKER).exists():
        check_unused(args.output_dir).mkdir(parents=True, exist_ok=True)
        (folder / MARKER).touch()

    results: dict[str, Any] = {}
    with TemporaryDirectory() as scratch:
        if args.among(WORD_VECTORS):
            words_hash = word_vectors.write_words(documents(data), words := Path(scratch, "words.txt"))
            claim(folder / WORDS_MARKER, words_hash, "*/vectors.bin", "word vectors of another text")
        if args.among(LANGUAGE_MODELS):
            results |= compare_language_models(data, args, folder, Path(scratch))
        if args.sentences:
            results |= compare_contexts(data, args, args.sentences, folder, Path(scratch))
        if args.among(WORD_VECTORS):
            results["word_vectors"] = dict(compare_word_vectors(words, args, analogies, folder))
    if args.parallel_file:
        spent = spent or translator.train_translator(*training)
        results["translator"] = spent | translator.score_translator(folder / "translator", held_out)

    (folder / "results.json").write_text(json.dumps(results, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    (folder / "report.md").write_text(text := "\n\n".join(report.sections(results)) + "\n", encoding="utf-8")
    if "language_models" in results:
        report.plot_models(results["language_models"], folder / "baselines.png")
    print(f"\n{text}")
    logger.info("The models and this report are in %s.", folder)


def compare_language_models(
    data: CorpusArguments, args: BaselineArguments, folder: Path, scratch: Path
) -> dict[str, Any]:
    start = StartArguments(tokenizer_name_or_path=args.tokenizer_name_or_path)
    tokenizer = base_tokenizer(start, data, of_depth(args.depth)["vocab_size"], args.seed)
    tokenizer.save_pretrained(scratch / "tokenizer")
    corpus = load_corpus(data, tokenizer, CLASSIC_WINDOW)
    if not corpus.held_out:
        raise ValueError("no text was held out, so there is nothing to compare on: give more, or raise --eval_fraction")
    ngrams = [(smoothing, order) for smoothing in args.among(SMOOTHINGS) for order in args.orders_of(smoothing)]
    language_models.check_counts_fit(corpus, max((order for _, order in ngrams), default=0))
    identity = corpus.fingerprint + fingerprint(nn.Module(), tokenizer)
    claim(folder / MARKER, identity, "*/config.json", "models of another text or tokenizer")

    rows = []
    for smoothing, order in ngrams:
        logger.info("Counting %d-grams for %s.", order, smoothing)
        config = NgramConfig(vocab_size=len(tokenizer), order=order, smoothing=smoothing, k=args.k)
        rows.append(language_models.count_ngrams(corpus, tokenizer, config, folder / f"{smoothing}_{order}"))
    for name in args.among(NETWORKS):
        own = {"architecture": name, "tokenizer_name_or_path": scratch / "tokenizer"}
        language_models.train_network(data, args, folder / name, **own)
        rows.append(language_models.score_network(corpus, folder / name))
    return {"held_out_bytes": len("".join(corpus.held_out).encode()), "language_models": list(map(asdict, rows))}


def claim(marker: Path, identity: str, models: str, others: str) -> None:
    """Files that match `models` are replaced only by those of the same identity."""
    marker.touch()
    if marker.read_text(encoding="utf-8") not in ("", identity) and any(marker.parent.glob(models)):
        raise ValueError(f"{marker.parent} holds {others}: choose another --output_dir")
    marker.write_text(identity, encoding="utf-8")


def compare_contexts(
    data: CorpusArguments, args: BaselineArguments, sentences: list[str], folder: Path, scratch: Path
) -> dict[str, Any]:
    vectors = {}
    if "elmo" in args.models:
        mirrored = scratch / "mirrored.jsonl"
        with mirrored.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps({"text": text[::-1]}) + "\n" for text in documents(data))
        language_models.train_network(CorpusArguments([str(mirrored)]), args, folder / "backward", architecture="lstm")
        vectors["elmo"] = contextual_vectors.elmo_vectors(folder / "lstm", folder / "backward")
    if "gpt" in args.models:
        vectors["gpt"] = contextual_vectors.gpt_vectors(folder / "gpt")
    cosines = {name: contextual_vectors.similarities(vector, sentences) for name, vector in vectors.items()}
    return {"sentences": sentences, "contextual_vectors": cosines}


def compare_word_vectors(
    words: Path, args: BaselineArguments, analogies: list[list[str]], folder: Path
) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in args.among(WORD_VECTORS):
        logger.info("Training %s vectors.", name)
        vectors, seconds = word_vectors.train_vectors(words, folder / name, args.seed, skip_gram=name == "skip_gram")
        found = {"words": len(vectors), "seconds": seconds, "neighbours": word_vectors.neighbours(vectors, args.words)}
        yield name, found | ({"analogies": word_vectors.score_analogies(vectors, analogies)} if analogies else {})


def documents(data: CorpusArguments) -> Iterator[str]:
    return (text for texts in load_texts(data) for _, text in texts)


if __name__ == "__main__":
    main()
