"""A word's vector in its sentence: from a GPT, or from a forward and a backward LSTM as in ELMo (Peters et al., 2018).

The backward LSTM is an ordinary language model of the mirrored text, with a tokenizer of its own.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from inkgpt.modeling.loading import load_model, load_tokenizer
from inkgpt.tokenizer import encode_prompt

MAX_CHARACTERS = 1000


@dataclass
class Marked:
    before: str
    word: str
    after: str

    @classmethod
    def parse(cls, sentence: str) -> "Marked":
        if len(sentence) > MAX_CHARACTERS:
            raise ValueError(f"the sentence {sentence[:40]!r} is over the limit of {MAX_CHARACTERS:,} characters")
        parts = re.split(r"[\[\]【】［］]", sentence)
        if len(parts) != 3 or not parts[1].strip():
            raise ValueError(f"mark one word in each sentence, as in 'the river [bank]', and not as in {sentence!r}")
        return cls(*parts)

    def mirrored(self) -> "Marked":
        return Marked(self.after[::-1], self.word[::-1], self.before[::-1])


Vectors = Callable[[str], Tensor]  # from a sentence with a [marked] word, to a vector of length 1


def state_after_word(folder: str | Path) -> Callable[[Marked], Tensor]:
    model, tokenizer = load_model(folder), load_tokenizer(folder)

    @torch.no_grad()
    def state(marked: Marked) -> Tensor:
        ids = encode_prompt(tokenizer, marked.before + marked.word)[-model.config.max_position_embeddings :]
        return normalize(model(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, -1], dim=0)

    return state


def gpt_vectors(folder: str | Path) -> Vectors:
    """They know only what comes before the word."""
    state = state_after_word(folder)
    return lambda sentence: state(Marked.parse(sentence))


def elmo_vectors(forward_folder: str | Path, backward_folder: str | Path) -> Vectors:
    """The two directions' last layers side by side. ELMo's mixture of layers is learned for a task, and is left out."""
    forward, backward = state_after_word(forward_folder), state_after_word(backward_folder)

    def vector(sentence: str) -> Tensor:
        marked = Marked.parse(sentence)
        return normalize(torch.cat((forward(marked), backward(marked.mirrored()))), dim=0)

    return vector


def similarities(vector: Vectors, sentences: list[str]) -> list[list[float]]:
    """The cosine of each two."""
    vectors = torch.stack([vector(sentence) for sentence in sentences])
    return (vectors @ vectors.T).tolist()
