"""Tasks that only ask how likely a model finds given text."""

from typing import Any

from inkgpt.modeling.inference.engine import Prompt
from inkgpt.recipes.data.layouts import as_turns
from inkgpt.recipes.evaluation.estimates import mean
from inkgpt.recipes.evaluation.language_modelling import perplexity
from inkgpt.recipes.evaluation.scorer import Request
from inkgpt.recipes.evaluation.subject import Subject
from inkgpt.recipes.evaluation.task import Outcome, Task
from inkgpt.recipes.evaluation.task_data import read_records
from inkgpt.tokenizer import encode_prompt


class Perplexity(Task):
    flags = ("stride",)

    def read(self, data: list[str] | None) -> None:
        self.records, self.description = read_records(data, "text", self.args)

    def measure(self, subject: Subject) -> Outcome:
        figures = perplexity(subject, self.records["text"], self.args.stride)
        return Outcome(figures, {"compression": max(0.0, 1 - figures["bits_per_byte"].value / 8)})


class Preference(Task):
    """How often the chosen reply is likelier than the rejected one: in all, and for each of its characters."""

    def read(self, data: list[str] | None) -> None:
        records, self.description = read_records(data, "preference", self.args)
        self.pairs = [(row["prompt"], reply_text(row[side])) for row in records for side in ("chosen", "rejected")]

    def measure(self, subject: Subject) -> Outcome:
        requests = [reply_request(subject, prompt, reply) for prompt, reply in self.pairs]
        totals = [sum(scores.log_probs) for scores in subject.score(requests)]
        lengths = [len(subject.tokenizer.decode(ids[-scored:]).strip()) or 1 for ids, scored in requests]
        scaled = [total / length for total, length in zip(totals, lengths, strict=True)]
        figures = {
            name: mean([chosen > rejected for chosen, rejected in zip(values[::2], values[1::2], strict=True)], True)
            for name, values in {"acc": totals, "acc_norm": scaled}.items()
        }
        return Outcome(figures, {self.name: figures["acc_norm"].value})


def reply_request(subject: Subject, prompt: Prompt, reply: str) -> Request:
    """An empty reply is its stop token. Of one that would crowd its prompt out, only the start is scored."""
    context = subject.as_input(prompt) if prompt else ""
    if isinstance(context, str) and reply:
        ids, scored = subject.continuation(context, reply if isinstance(prompt, str) else f" {reply}")
    else:
        added = subject.encode(reply.strip()) or subject.stop_ids[:1] or [subject.start_id]
        ids, scored = encode_prompt(subject.tokenizer, context) + added, len(added)
    start = len(ids) - scored
    scored = min(scored, max(subject.max_length // 2, subject.max_length + 1 - start))
    return Request(ids[: start + scored], scored)


def reply_text(reply: Any) -> str:
    return "\n".join(turn["content"] for turn in as_turns(reply, "assistant"))
