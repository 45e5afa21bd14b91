"""Tree of thoughts: a beam search over steps of reasoning, which the model proposes and scores."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from inkgpt.recipes.assistant.models import NO, YES, ChatModel
from inkgpt.recipes.assistant.strategies import Answer, Strategy, require_counts, reworded, sample, states_answer
from inkgpt.recipes.assistant.templates import Conversation, fill, transcript, turn, user_language

Thoughts = tuple[str, ...]
THOUGHT_TOKENS = 96


@dataclass(eq=False)
class Search:
    question: Conversation
    budget: int
    beam: list[Thoughts] = field(default_factory=lambda: [()])  # best first
    furthest: Thoughts = ()
    solution: Thoughts | None = None
    solution_score: float = 0.0


@dataclass
class TreeOfThoughts(Strategy):
    """`score` replaces the model's opinion of a path, from 0 (hopeless) to 1. `check` says whether a path solves the
    question, and the search ends at the first that does; without it, a path ends when it states an answer.
    """

    breadth: int = 2  # paths kept at each depth; 1 is greedy choice
    proposals: int = 3  # next thoughts asked for on each path
    depth: int = 6
    budget: int = 36  # thoughts proposed for a question in all
    score: Callable[[str, Thoughts], float] | None = None
    check: Callable[[str, Thoughts], bool] | None = None

    def __post_init__(self) -> None:
        require_counts(paths=self.breadth, proposals=self.proposals, steps=self.depth)
        if self.budget < self.proposals:
            raise ValueError(f"a budget of {self.budget} thoughts is less than the {self.proposals} of the first step")

    def run(self, model: ChatModel, questions: list[Conversation], sampling: dict[str, Any]) -> list[Answer]:
        searches = [Search(question, self.budget) for question in questions]
        for _ in range(self.depth):
            grown = self.propose(model, searches, sampling)
            scored: dict[Search, list[tuple[float, Thoughts]]] = {search: [] for search in searches}
            for (search, path), score in zip(grown, self.scores(model, grown), strict=True):
                scored[search].append((score, path))
            for search, paths in scored.items():
                self.prune(search, paths)
        if self.check:  # an answer that was never checked must not pass for a solution
            return [Answer("\n".join(one.solution or ()), one.solution or one.furthest) for one in searches]
        unsolved = [search for search in searches if search.solution is None]
        prompts = [asking_after(search.question, search.furthest, "last_thought") for search in unsolved]
        for search, ending in zip(unsolved, model.generate(prompts, **sampling), strict=True):
            search.solution = (*search.furthest, ending)
        return [Answer("\n".join(search.solution or ()), search.solution or ()) for search in searches]

    def propose(
        self, model: ChatModel, searches: list[Search], sampling: dict[str, Any]
    ) -> list[tuple[Search, Thoughts]]:
        parents = [(search, path) for search in searches for path in search.beam[: search.budget // self.proposals]]
        prompts = [asking_after(search.question, path, "another_thought") for search, path in parents]
        short = sampling | {"max_new_tokens": min(THOUGHT_TOKENS, sampling.get("max_new_tokens", THOUGHT_TOKENS))}
        grown = []
        for (search, path), replies in zip(parents, sample(model, prompts, self.proposals, short), strict=True):
            search.budget -= self.proposals
            thoughts = dict.fromkeys(map(first_thought, replies))
            grown += [(search, (*path, thought)) for thought in thoughts if thought]
        return grown

    def scores(self, model: ChatModel, paths: list[tuple[Search, Thoughts]]) -> list[float]:
        if self.score:
            return [self.score(search.question[-1]["content"], path) for search, path in paths]
        prompts = []
        for search, path in paths:
            asked = search.question[0]["content"] if len(search.question) == 1 else transcript(search.question)
            language = user_language(search.question)
            prompts.append(fill("rate_thoughts", language, question=asked, thoughts="\n".join(path)))
        return [choice[0] if choice else 0.5 for choice in model.choose(prompts, [YES, NO])]

    def prune(self, search: Search, paths: list[tuple[float, Thoughts]]) -> None:
        search.beam = []
        for score, path in sorted(paths, key=lambda scored: -scored[0]):
            if self.check and self.check(search.question[-1]["content"], path):
                search.solution, search.beam = path, []
                return
            if score <= search.solution_score:  # hopeless, or less promising than an answer in hand
                continue
            if not states_answer(path[-1]):
                search.beam.append(path)
            elif not self.check:
                search.solution, search.solution_score = path, score
        del search.beam[self.breadth :]
        search.furthest = search.beam[0] if search.beam else search.furthest


def asking_after(question: Conversation, path: Thoughts, template: str) -> Conversation:
    """The thoughts so far as the model's own turns, and then the request for one more."""
    language, messages = user_language(question), reworded(question, "next_thought")
    for thought in path:
        messages += [turn("assistant", thought), turn("user", fill("another_thought", language))]
    if path:
        messages[-1] = turn("user", fill(template, language))
    return messages


def first_thought(reply: str) -> str:
    """The first line, with the next if it only leads up to that."""
    thought = ""
    for line in filter(None, map(str.strip, reply.splitlines())):
        thought = f"{thought} {line}".strip()
        if not line.rstrip("*").endswith((":", "：")):
            break
    return thought
