"""Find the assistant's answers among a conversation's ids, under any chat template, in one pass.

A few toy conversations show which ids open an answer and which close it. Text in a message cannot imitate them,
because control tokens in it are encoded as text. Rendering every prefix of a conversation instead would take
quadratic time, and is wrong for templates like Qwen3's that rewrite earlier turns.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from transformers import PreTrainedTokenizerBase

from inkgpt.tokenizer.rendering import render_ids

CANNOT_LOCATE = "cannot tell where the answers are under this model's chat template"


@dataclass(frozen=True)
class AnswerMarkers:
    generation_prompt: list[int]  # what the model is given before it answers
    header: list[int]  # the start of generation_prompt that is the same before every answer
    end_ids: list[int]  # end-of-turn tokens
    turn_start_id: int | None  # the header's first token, if a control token: no answer holds it

    def locate(self, ids: list[int], count: int) -> list[slice]:
        """The `count` answers in `ids`, each with its end-of-turn token."""
        first, size = self.header[0], len(self.header)
        headers = [at for at, token in enumerate(ids) if token == first and ids[at : at + size] == self.header]
        unanswered = ids[-len(self.generation_prompt) :] == self.generation_prompt  # some templates always end so
        if len(headers) - unanswered != count:
            raise ValueError(f"{CANNOT_LOCATE}: {count} assistant message(s) became {len(headers)} turn(s)")
        answers = []
        for at in headers[:count]:
            start = at + len(_common_prefix(self.generation_prompt, ids[at : at + len(self.generation_prompt)]))
            end = next((place for place in range(start, len(ids)) if ids[place] in self.end_ids), None)
            if end is None or self.turn_start_id in ids[start:end]:
                raise ValueError(f"{CANNOT_LOCATE}: an answer does not end with the end-of-turn token")
            answers.append(slice(start, end + 1))
        return answers


def answer_markers(tokenizer: PreTrainedTokenizerBase) -> AnswerMarkers:
    return _probe(tokenizer, str(tokenizer.chat_template))


@lru_cache(maxsize=8)
def _probe(tokenizer: PreTrainedTokenizerBase, template: str) -> AnswerMarkers:
    """`template` is here so that the cache notices when a tokenizer is given another."""

    def render(*texts: str, prompt: bool = False) -> list[int]:
        messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
        return render_ids(tokenizer, messages, add_generation_prompt=prompt)

    controls = {index for index, token in tokenizer.added_tokens_decoder.items() if not token.content.isspace()}
    asked = render("a", prompt=True)
    # Llama 2 and Mistral have no generation prompt: what closes the user's turn opens the answer.
    generation_prompt = asked[len(_common_prefix(asked, render("a"))) :]
    generation_prompt = generation_prompt or _common_suffix(asked, render("b", prompt=True))

    # Earlier answers may lack the end of the generation prompt (`<think>`), and its last whitespace may merge
    # with an answer's first.
    header = _common_prefix(generation_prompt, render("a", "b", "a")[len(asked) - len(generation_prompt) :])
    while header and tokenizer.decode(header[-1:]).isspace():
        header.pop()
    if not header:
        raise ValueError(f"{CANNOT_LOCATE}: nothing marks the start of an answer")

    end_ids = []
    for later in ([], ["a"]):  # the last answer may end differently from the others
        after_answer = _common_suffix(render("a", "b", *later), render("a", "c", *later))
        end_id = next((token for token in after_answer if token in controls), None)
        if end_id is None:
            raise ValueError(f"{CANNOT_LOCATE}: no special token ends an answer")
        end_ids.append(end_id)
    return AnswerMarkers(generation_prompt, header, end_ids, header[0] if header[0] in controls else None)


def _common_prefix(left: list[int], right: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(left, right, strict=False))]


def _common_suffix(left: list[int], right: list[int]) -> list[int]:
    return _common_prefix(left[::-1], right[::-1])[::-1]
