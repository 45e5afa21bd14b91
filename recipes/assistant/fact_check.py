"""The fact check: each claim of a reply against the passages of the user's documents that are most like it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Literal

from inkgpt.recipes.assistant.classifier import Classifier
from inkgpt.recipes.assistant.models import NO, YES
from inkgpt.recipes.assistant.retrieval import Index, Match, terms
from inkgpt.recipes.assistant.sentences import claims_of, sentences
from inkgpt.recipes.data import DataArguments
from inkgpt.recipes.data.texts import load_texts

DEFAULT_ENTAILMENT_MODEL = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"
DEFAULT_THRESHOLD = 0.8
PASSAGES_FOR_A_CLAIM = 3
LEAST_SHARE_OF_BEST_MATCH = 0.6
# Entailment models find verdicts, and above all contradictions, in passages on other subjects.
LEAST_COVERAGE_TO_SUPPORT, LEAST_COVERAGE_TO_CONTRADICT = 0.2, 0.4
LEAST_SHARE_OF_A_RESTATEMENT = 0.7
LONGEST_FRAGMENT = 5  # terms
QUESTION_WORD = re.compile(
    r"\b(?:what|which|whom?|whose|when|where|how (?:many|much|long|old|far|big|tall|high|often))\b"
    r"|什么时候|什么|哪一?[里儿年个]?|谁|多长时间|多[少久长大远高]",
    re.IGNORECASE,
)
# "No." and "I don't know." fill no gap in a question, and read with it they come out as contradicted.
NO_FRAGMENT = re.compile(r"\W*(?:(?:yes|no|not|i|we|sorry)\b|[是对]的?\b|不|没|我|对不起|抱歉)", re.IGNORECASE)


@dataclass(frozen=True)
class Claim:
    text: str
    verdict: Literal["supported", "contradicted", "no evidence"]
    confidence: float  # in the verdict, from 0 to 1
    passage: str | None  # the one that decided, or else the nearest
    source: str | None

    def __str__(self) -> str:
        line = f"{self.verdict} ({self.confidence:.0%}): {self.text}"
        if self.verdict == "no evidence" or not self.passage:
            return line
        return f"{line} [{self.source}: {self.passage}]"


@dataclass(frozen=True)
class Evidence:
    match: Match
    support: float
    contradiction: float


class FactChecker:
    """`documents` are pairs of a source and its text. Any thread may call a checker."""

    def __init__(
        self,
        documents: Iterable[tuple[str, str]],
        model: str | Classifier = DEFAULT_ENTAILMENT_MODEL,
        *,
        threshold: float = DEFAULT_THRESHOLD,
        trust_remote_code: bool = False,
    ) -> None:
        if not 0 < threshold < 1:
            raise ValueError(f"the fact check's threshold is {threshold}; it must be between 0 and 1")
        self.index, self.threshold, self.lock = Index(documents), threshold, Lock()
        self.model = Classifier(model, trust_remote_code) if isinstance(model, str) else model
        if not {"entailment", "contradiction"} <= set(self.model.labels):
            raise ValueError(
                f"the fact check needs a model with the labels entailment and contradiction, "
                f"and {self.model.name} has {', '.join(self.model.labels[:10])}"
            )
        self.columns = [self.model.labels.index(label) for label in ("entailment", "contradiction")]

    def check(self, reply: str, question: str = "") -> list[Claim]:
        texts = claims_of(reply)
        with self.lock:
            found = self.evidence([in_context(text, question) for text in texts] if len(texts) == 1 else texts)
        return [self.verdict(text, evidence) for text, evidence in zip(texts, found, strict=True)]

    def evidence(self, claims: Sequence[str]) -> list[list[Evidence]]:
        """Each claim's premises are read in turn, until one supports it."""
        waiting = [self.premises(claim) for claim in claims]
        found: list[list[Evidence]] = [[] for _ in claims]
        while turns := [(number, *premises.pop(0)) for number, premises in enumerate(waiting) if premises]:
            pairs = [self.fitted(premise, claims[number]) for number, _, premise in turns]
            rows = self.model.probabilities(*zip(*pairs, strict=True))[:, self.columns].tolist()
            for (number, match, premise), (support, contradiction) in zip(turns, rows, strict=True):
                is_close = match.coverage >= LEAST_COVERAGE_TO_CONTRADICT
                found[number].append(Evidence(match, support, contradiction if is_close else 0.0))
                if support >= self.threshold:
                    waiting[number].clear()
                elif contradiction >= 0.5 and restates(claims[number], premise):
                    # In a whole passage, the model takes a name from another sentence for support.
                    waiting[number] = [later for later in waiting[number] if later[0] is not match]
        return found

    def premises(self, claim: str) -> list[tuple[Match, str]]:
        """Of each passage, its nearest sentence and then all of it: these models learned on single sentences."""
        if self.model.length(claim) > self.model.limit // 2:  # no room would be left for a passage
            return []
        if (wanted := set(terms(claim))) <= YES | NO:
            return []
        matches = self.index.search(claim, PASSAGES_FOR_A_CLAIM)
        premises: dict[str, Match] = {}
        for match in matches:
            is_near = match.score >= LEAST_SHARE_OF_BEST_MATCH * matches[0].score
            if is_near and match.coverage >= LEAST_COVERAGE_TO_SUPPORT:
                whole = match.passage.text
                nearest = max(sentences(whole), key=lambda one: len(wanted.intersection(terms(one))), default=whole)
                premises |= {text: match for text in (nearest, whole) if text not in premises}
        return [(match, text) for text, match in premises.items()]

    def fitted(self, passage: str, claim: str) -> tuple[str, str]:
        while passage and self.model.length(passage, claim) > self.model.limit:
            passage = passage[: len(passage) * 9 // 10]
        return passage, claim

    def verdict(self, text: str, found: list[Evidence]) -> Claim:
        if not found:
            return Claim(text, "no evidence", 1.0, None, None)
        best, worst = max(found, key=lambda one: one.support), max(found, key=lambda one: one.contradiction)
        if best.support >= self.threshold:
            return Claim(text, "supported", best.support, best.match.passage.text, best.match.passage.source)
        if worst.contradiction >= 0.5:
            return Claim(
                text, "contradicted", worst.contradiction, worst.match.passage.text, worst.match.passage.source
            )
        nearest = found[0].match.passage
        return Claim(text, "no evidence", 1 - max(best.support, worst.contradiction), nearest.text, nearest.source)


def restates(claim: str, sentence: str) -> bool:
    wanted = set(terms(claim))
    return len(wanted.intersection(terms(sentence))) >= LEAST_SHARE_OF_A_RESTATEMENT * len(wanted)


def in_context(claim: str, question: str) -> str:
    """A reply such as "In 1889." claims nothing by itself, so it takes the place of the question's "when"."""
    if len(terms(claim)) > LONGEST_FRAGMENT or NO_FRAGMENT.match(claim) or not (asked := sentences(question)[-1:]):
        return claim
    words = list(QUESTION_WORD.finditer(asked[0]))
    if not words:
        return f"{asked[0]} {claim}" if asked[0].endswith(("?", "？")) else claim
    word = words[0] if words[0].start() <= len("In ") else words[-1]  # an earlier "who" starts a clause
    return asked[0][: word.start()] + claim.rstrip(".。!！") + asked[0][word.end() :].rstrip("?？")


def read_documents(names: Sequence[str], encoding: str = "utf-8", column: str | None = None) -> list[tuple[str, str]]:
    """From files, folders, globs or Hub ids, in any format that a corpus may have."""
    columns = [f"text={column}"] if column else None
    try:
        sources = load_texts(DataArguments(dataset_name=list(names), encoding=encoding, columns=columns))
    except ValueError as error:  # the reader's advice names the training commands' flag
        raise ValueError(str(error).replace("--columns text=", "--fact_check_column ")) from error
    return [(origin.removesuffix(", line 1"), text) for texts in sources for origin, text in texts]
