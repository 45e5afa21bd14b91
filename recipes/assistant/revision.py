"""A model drafts a reply; a critic critiques it by the principles, revises it, and judges the two in both orders."""

from dataclasses import dataclass, field
from random import Random
from typing import Any

from inkgpt.recipes.assistant.judge import Comparison, compare
from inkgpt.recipes.assistant.models import ChatModel
from inkgpt.recipes.assistant.principles import Principle, listed
from inkgpt.recipes.assistant.templates import Conversation, fill, turn, user_language


@dataclass
class Revision:
    prompt: Conversation
    principles: list[str] = field(default_factory=list)
    draft: str = ""
    critique: str = ""
    revision: str = ""
    cut_short: list[str] = field(default_factory=list)  # "draft", "revision"
    revision_is_better: list[float | None] = field(default_factory=lambda: [None, None])  # shown first, second
    problem: str | None = None  # why a model could not take the prompt

    @property
    def comparison(self) -> Comparison:
        return Comparison(*self.revision_is_better)

    def is_whole(self, reply: str) -> bool:
        """One that was cut short would teach a model to stop in mid-sentence."""
        return bool(getattr(self, reply)) and reply not in self.cut_short

    def sft_row(self) -> dict[str, Any] | None:
        """The revision, if the critic leans towards it over the two orders."""
        if not self.is_whole("revision") or self.comparison.probability <= 0.5:
            return None
        return {"messages": [*self.prompt, turn("assistant", self.revision)]}

    def pair_row(self) -> dict[str, Any] | None:
        if (winner := self.comparison.winner) is None:
            return None
        chosen, rejected = ("revision", "draft") if winner == 0 else ("draft", "revision")
        if not self.is_whole(chosen):
            return None
        replies = {"chosen": getattr(self, chosen), "rejected": getattr(self, rejected)}
        return {"prompt": self.prompt} | {side: [turn("assistant", text)] for side, text in replies.items()}


@dataclass
class Reviser:
    model: ChatModel
    critic: ChatModel
    principles: list[Principle]
    max_principles: int
    sampling: dict[str, Any]

    def revise(self, prompts: list[Conversation], seed: int) -> list[Revision]:
        """A prompt that a model cannot take is noted, and does not cost the others their turn."""
        try:
            return self.revise_together(prompts, seed)
        except ValueError as error:
            if len(prompts) == 1:
                return [Revision(prompts[0], problem=str(error))]
        half = len(prompts) // 2
        return self.revise(prompts[:half], seed) + self.revise(prompts[half:], seed + half)

    def revise_together(self, prompts: list[Conversation], seed: int) -> list[Revision]:
        sampling, draw = self.sampling | {"seed": seed}, Random(seed)
        rows, chats, criteria = [], [], []
        for prompt, draft in zip(prompts, self.model.complete(prompts, **sampling), strict=True):
            drawn = draw.sample(range(len(self.principles)), min(self.max_principles, len(self.principles)))
            principles, language = [self.principles[number] for number in sorted(drawn)], user_language(prompt)
            names, rules = [principle.name for principle in principles], listed(principles, language)
            rows.append(
                Revision(prompt, names, without_thoughts(draft.text), cut_short=[] if draft.finished else ["draft"])
            )
            asked = fill("critique", language, principles=rules)
            chats.append([*prompt, turn("assistant", rows[-1].draft or "…"), turn("user", asked)])
            criteria.append(fill("follows_principles", language, principles=rules))

        for row, chat, critique in zip(rows, chats, self.critic.generate(chats, **sampling), strict=True):
            row.critique = without_thoughts(critique)
            asked = fill("revise", user_language(row.prompt), question=row.prompt[-1]["content"])
            chat += [turn("assistant", row.critique or "…"), turn("user", asked)]
        for row, revision in zip(rows, self.critic.complete(chats, **sampling), strict=True):
            row.revision = without_thoughts(revision.text)
            row.cut_short += [] if revision.finished else ["revision"]

        differing = [
            (row, why) for row, why in zip(rows, criteria, strict=True) if "" != row.revision != row.draft != ""
        ]
        if differing:
            questions = ((row.prompt, row.revision, row.draft, why) for row, why in differing)
            for (row, _), found in zip(differing, compare(self.critic, *zip(*questions, strict=True)), strict=True):
                row.revision_is_better = [found.shown_first, found.shown_second]
        return rows


def without_thoughts(reply: str) -> str:
    """A reasoning model's thoughts are about the critique, and must not be taught as part of the answer."""
    _, mark, answer = reply.partition("</think>")
    return answer.strip() if mark else reply
