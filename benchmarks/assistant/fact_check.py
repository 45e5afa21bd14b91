"""The fact check beside word overlap, on HaluEval's answers and on claims with one name or number swapped.

All the rows' documents share one index, so retrieval is tested too. Every fifth row is for tuning, and sets the
baseline's threshold for each test. The fact check has one threshold for all.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import regex

from inkgpt.recipes.assistant.classifier import Classifier
from inkgpt.recipes.assistant.fact_check import (
    DEFAULT_ENTAILMENT_MODEL,
    DEFAULT_THRESHOLD,
    Claim,
    FactChecker,
    in_context,
    read_documents,
)
from inkgpt.recipes.assistant.retrieval import terms
from inkgpt.recipes.assistant.sentences import claims_of, sentences

PARAPHRASES = Path(__file__).with_name("paraphrased_claims.jsonl")
NUMBER = regex.compile(r"(?<![0-9A-Za-z.,])[0-9]+(?![0-9A-Za-z]|[.,][0-9])")
NAME = regex.compile(r"(?<=\p{Ll} )\p{Lu}\p{Ll}{2,}(?: \p{Lu}\p{Ll}{2,})*\b")

Pair = tuple[str, str, str]  # a question, or none; a true reply; a false one


def swapped(document: str, pattern: regex.Pattern, everything: list[str], draw: Random) -> Pair | None:
    """A sentence as it stands, and with one match replaced: by another of the same document if there is one."""
    candidates = [one for one in claims_of(document) if pattern.search(one) and 30 <= len(one.encode()) <= 250]
    if not candidates:
        return None
    sentence = draw.choice(candidates)
    old = draw.choice(list(pattern.finditer(sentence)))
    for pool in (pattern.findall(document), everything):
        alike = [new for new in pool if pattern is NAME or len(new) == len(old[0])]
        if others := [new for new in alike if not any(part in sentence for part in new.split())]:
            return "", sentence, sentence[: old.start()] + draw.choice(others) + sentence[old.end() :]
    return None


def swaps(documents: list[str], pattern: regex.Pattern) -> list[Pair | None]:
    everything, draw = pattern.findall(" ".join(documents)), Random(0)
    return [swapped(document, pattern, everything, draw) for document in documents]


def overlap(checker: FactChecker, question: str, reply: str) -> float:
    """The least share, among the reply's sentences, of words that one of the same retrieved passages has."""
    shares = []
    for claim in sentences(reply):
        nearest = [match.passage.text for match in checker.index.search(in_context(claim, question), 3)]
        words = set(terms(claim))
        shares.append(max((len(words & set(terms(text))) / max(1, len(words)) for text in nearest), default=0))
    return min(shares, default=1)


def rates(true_passed: np.ndarray, false_passed: np.ndarray) -> dict[str, float]:
    return {
        "true passed": round(float(true_passed.mean()), 3),
        "false caught": round(1 - float(false_passed.mean()), 3),
    }


def measure(name: str, checker: FactChecker, pairs: list[Pair | None], args: argparse.Namespace, most: int) -> None:
    if not most:
        return
    tuning = [pair for pair in pairs[::5] if pair]
    rest = [pair for number, pair in enumerate(pairs) if pair and number % 5]
    chosen = (tuning if args.tuning_only else rest)[:most]

    def overlaps(rows: list[Pair]) -> np.ndarray:
        return np.array([[overlap(checker, question, reply) for reply in replies] for question, *replies in rows]).T

    known = overlaps(tuning)
    least = max(np.unique(known), key=lambda share: sum(rates(*(known >= share)).values()))
    started = time.process_time()
    checked = [[checker.check(reply, question) for reply in replies] for question, *replies in chosen]
    seconds = (time.process_time() - started) / sum(len(claims) for pair in checked for claims in pair)

    def every(verdicts: set[str], confidence: float = 0) -> np.ndarray:
        def passed(claims: list[Claim]) -> bool:
            return all(one.verdict in verdicts and one.confidence >= confidence for one in claims)

        return np.array([list(map(passed, pair)) for pair in checked]).T

    summary = {"test": name, "pairs": len(chosen), "fact check": rates(*every({"supported"}))}
    summary["true, false contradicted"] = (~every({"supported", "no evidence"})).mean(1).round(3).tolist()
    summary |= {"word overlap": rates(*(overlaps(chosen) >= least)), "CPU seconds a claim": round(seconds, 2)}
    if args.tuning_only:
        summary["by threshold"] = {at: list(rates(*every({"supported"}, at)).values()) for at in (0.7, 0.8, 0.9, 0.95)}
    print(json.dumps(summary), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--halueval", type=Path, required=True, help="JSON lines of HaluEval's question answering")
    parser.add_argument("--chinese", help="Chinese documents with numbers in them")
    parser.add_argument("--entailment_model", default=DEFAULT_ENTAILMENT_MODEL)
    parser.add_argument("--answers", type=int, default=400, help="the most rows of HaluEval to check; 0 skips it")
    parser.add_argument("--swaps", type=int, default=100, help="the most pairs in each of the other tests")
    parser.add_argument("--tuning_only", action="store_true", help="leave the reported rows unseen")
    args = parser.parse_args()
    model, threshold = Classifier(args.entailment_model), 0.5 if args.tuning_only else DEFAULT_THRESHOLD

    def checker_of(documents: list[str]) -> FactChecker:
        return FactChecker([(str(number), text) for number, text in enumerate(documents)], model, threshold=threshold)

    rows = [json.loads(line) for line in args.halueval.read_bytes().splitlines()]
    # Each row's two paragraphs were joined without a space.
    documents = [regex.sub(r'(?<=[\p{Ll}\d)"]\.)(?=["\p{Lu}])', " ", row["knowledge"]) for row in rows]
    checker = checker_of(documents)
    answers: list[Pair | None] = [(row["question"], row["right_answer"], row["hallucinated_answer"]) for row in rows]
    measure("HaluEval", checker, answers, args, args.answers)
    measure("a name swapped", checker, swaps(documents, NAME), args, args.swaps)
    measure("a number swapped", checker, swaps(documents, NUMBER), args, args.swaps)
    if args.chinese:
        chinese = [text for _, text in read_documents([args.chinese])]
        measure("a number swapped, Chinese", checker_of(chinese), swaps(chinese, NUMBER), args, args.swaps)

    written = [json.loads(line) for line in PARAPHRASES.read_bytes().splitlines()]
    for language in ("en", "zh"):
        own = [row for row in written if row["language"] == language]
        pairs: list[Pair | None] = [("", true, false) for row in own for true, false in row["claims"]]
        measure(f"reworded, {language}", checker_of([row["document"] for row in written]), pairs, args, args.swaps)

    if not args.swaps:
        return
    absent = [claims_of(document)[0] for document in documents[0 if args.tuning_only else 1 :: 5][: args.swaps]]
    checker = checker_of([document for number, document in enumerate(documents) if number % 5 > 1])
    verdicts = Counter(claim.verdict for text in absent for claim in checker.check(text))
    print(json.dumps({"test": "the claim's document is left out", **verdicts}))


if __name__ == "__main__":
    main()
