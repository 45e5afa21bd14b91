import random

import numpy as np
import pytest
from gensim.models import KeyedVectors

from inkgpt.recipes.classics import word_vectors


def test_words_of_english_and_chinese():
    assert word_vectors.words_in("Don’t, ＴＯＭ said: café 42 你好abc") == [
        "don't",
        "tom",
        "said",
        "café",
        "你",
        "好",
        "abc",
    ]


@pytest.mark.parametrize("skip_gram", [False, True])
def test_words_that_keep_the_same_company_are_neighbours(tmp_path, skip_gram):
    draw, topics = random.Random(0), [[f"{topic}{letter}" for letter in "abcdefgh"] for topic in "klmnopqrst"]
    word_vectors.write_words((" ".join(draw.choices(topic, k=12)) for topic in topics * 150), tmp_path / "words")
    vectors, _ = word_vectors.train_vectors(tmp_path / "words", tmp_path, 0, skip_gram=skip_gram)
    for word, near in word_vectors.neighbours(vectors, ["KA", "tb"]).items():
        assert [other[0] for other in near] == [word[0]] * 5


def test_analogies_are_scored_as_gensim_scores_them(tmp_path):
    draw, words = random.Random(0), [*"abcdefg"]
    vectors = KeyedVectors(4)
    vectors.add_vectors(words, np.random.default_rng(0).normal(size=(7, 4)))
    text = ": section\n" + "".join(" ".join(draw.sample([*words, "unknown"], 4)).upper() + "\n" for _ in range(200))
    (tmp_path / "plain.txt").write_text(text)
    (tmp_path / "windows.txt").write_text(text.replace(" ", "\t") + "\n", encoding="utf-16", newline="\r\n")
    total = vectors.evaluate_word_analogies(str(tmp_path / "plain.txt"))[1][-1]
    right, wrong = len(total["correct"]), len(total["incorrect"])
    questions = word_vectors.read_analogies(str(tmp_path / "windows.txt"), "utf-8")
    assert word_vectors.score_analogies(vectors, questions) == {
        "right": right,
        "asked": right + wrong,
        "questions": 200,
    }
    assert right and wrong


def test_a_broken_analogy_is_located(tmp_path):
    (tmp_path / "a.txt").write_text("a b c d\na b c\n")
    with pytest.raises(ValueError, match=r"a\.txt, line 2"):
        word_vectors.read_analogies(str(tmp_path / "a.txt"), "utf-8")
