"""CBOW and skip-gram with negative sampling (Mikolov et al., 2013), by gensim."""

import time
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import regex
import torch
import xxhash

from inkgpt.recipes.data.passages import cut_into_passages
from inkgpt.recipes.data.text_files import File, read_lines

# With no dictionary to split it by, each Chinese character is a word.
WORD = regex.compile(r"\p{Han}|[[\p{L}\p{M}]--\p{Han}]+(?:'[a-z]+)?", regex.VERSION1)
SETTINGS = {"vector_size": 100, "window": 5, "negative": 5, "hs": 0, "min_count": 5, "epochs": 5}
NEIGHBOURS = 5
SHOWN_BY_DEFAULT = slice(100, 500, 100)  # by frequency: past the function words


def words_in(text: str) -> list[str]:
    return WORD.findall(folded(text))


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("’", "'").lower()


def write_words(texts: Iterable[str], path: Path) -> str:
    """A passage a line, since gensim drops the end of a very long one. Gives a hash of the words."""
    digest = xxhash.xxh3_64()
    with path.open("wb") as file:
        for passage in (passage for text in texts for passage in cut_into_passages(text)):
            file.write(line := f"{' '.join(words_in(passage))}\n".encode())
            digest.update(line)
    return digest.hexdigest()


def read_analogies(name: str, encoding: str) -> list[list[str]]:
    """Four words a line. A line that opens with a colon names a section, as in word2vec's questions-words.txt."""
    path, questions = Path(name).expanduser(), []
    for number, line in enumerate(read_lines(File(path.name, path, encoding)), start=1):
        words = folded(line).replace("\ufeff", "").split()
        if words and not words[0].startswith(":"):
            if len(words) != 4:
                raise ValueError(f"{path.name}, line {number}: an analogy is four words, and this has {len(words)}")
            questions.append(words)
    if not questions:
        raise ValueError(f"{path.name} has no analogies")
    return questions


def train_vectors(words_file: Path, folder: Path, seed: int, *, skip_gram: bool) -> tuple[Any, float]:
    """The vectors, and the seconds they took. They are saved in word2vec's format, as gensim's own is a pickle."""
    from gensim.models.word2vec import LineSentence, Word2Vec

    started, lines = time.monotonic(), LineSentence(str(words_file))
    model = Word2Vec(sg=skip_gram, seed=seed, workers=torch.get_num_threads(), **SETTINGS)
    model.build_vocab(lines)
    if len(model.wv) < 2:
        raise ValueError(f"word vectors need words that come {SETTINGS['min_count']} times or more: give more text")
    model.train(lines, total_examples=model.corpus_count, epochs=model.epochs)
    seconds = time.monotonic() - started
    folder.mkdir(exist_ok=True)
    model.wv.save_word2vec_format(str(folder / "vectors.bin"), binary=True)
    return model.wv, seconds


def neighbours(vectors: Any, words: list[str] | None) -> dict[str, list[str]]:
    """An unknown word has none."""
    wanted = map(folded, words or vectors.index_to_key[SHOWN_BY_DEFAULT])
    return {
        word: [other for other, _ in vectors.most_similar(word, topn=NEIGHBOURS)] if word in vectors else []
        for word in wanted
    }


def score_analogies(vectors: Any, questions: list[list[str]]) -> dict[str, int]:
    """Is the word nearest to b - a + c the fourth? Only questions whose words are all known are asked."""
    asked = [words for words in questions if all(word in vectors for word in words)]
    answers = (vectors.most_similar([b, c], [a], topn=1) for a, b, c, _ in asked)
    right = sum(word == words[3] for words, found in zip(asked, answers, strict=True) for word, _ in found)
    return {"right": right, "asked": len(asked), "questions": len(questions)}
