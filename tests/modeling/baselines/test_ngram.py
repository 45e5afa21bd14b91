import itertools
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from nltk.lm import MLE, KneserNeyInterpolated, Lidstone, Vocabulary
from nltk.util import everygrams

from inkgpt.modeling.baselines import NgramConfig, NgramForCausalLM


def documents(seed, size, count, longest):
    """Each opens and closes with 0. Some tokens are far more common than others."""
    draw, tokens = random.Random(seed), range(1, size)
    weights = [1 / token for token in tokens]
    return [[0, *draw.choices(tokens, weights, k=draw.randint(1, longest)), 0] for _ in range(count)]


def counted(texts, size, **settings):
    stream = np.array([0, *(token for text in texts for token in text[1:])])
    return NgramForCausalLM.from_tokens(stream, 0, NgramConfig(vocab_size=size, **settings))


def after(model, contexts):
    return model(torch.tensor(contexts)).logits[:, -1].exp().numpy()


@pytest.mark.parametrize("smoothing", ["kneser_ney", "add_k", "mle"])
@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize(("count", "longest"), [(1, 1), (3, 5), (40, 30)])
def test_every_context_gives_a_distribution(smoothing, order, count, longest):
    model = counted(documents(order, 6, count, longest), 7, order=order, smoothing=smoothing)  # 6 is never seen
    chances = model(torch.tensor([*itertools.product(range(7), repeat=order)])).logits.exp()
    torch.testing.assert_close(chances.sum(-1), torch.ones(7**order, order))
    assert (chances.min() > 0) == (smoothing != "mle")


@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize("smoothing", ["kneser_ney", "add_k", "mle"])
def test_it_agrees_with_nltk(smoothing, order):
    texts, vocabulary = documents(0, 6, 12, 20), Vocabulary("01234")  # its unknown word is our 5
    peer = {
        "kneser_ney": KneserNeyInterpolated(order, 0.6, vocabulary=vocabulary),
        "add_k": Lidstone(0.3, order, vocabulary=vocabulary),
        "mle": MLE(order, vocabulary=vocabulary),
    }[smoothing]
    peer.fit(everygrams([*map(str, text)], max_len=order) for text in texts)
    contexts = [(first, *rest) for first in range(6) for rest in itertools.product(range(1, 6), repeat=order - 2)]
    if smoothing == "mle":  # nltk has no distribution for an unseen context
        contexts = [context for context in contexts if peer.counts[vocabulary.lookup(map(str, context))]]
    expected = [[peer.score(str(token), [*map(str, context)]) for token in range(6)] for context in contexts]
    model = counted(texts, 6, order=order, smoothing=smoothing, discount=0.6, k=0.3)
    np.testing.assert_allclose(after(model, contexts), expected, rtol=1e-5)


def textbook_kneser_ney(texts, size, order):
    """Chen and Goodman's modified form, on dictionaries."""
    grams = Counter(gram for text in texts for gram in everygrams(text, max_len=order))
    preceded = Counter(gram[1:] for gram in grams)
    followers, frequencies = defaultdict(dict), defaultdict(Counter)
    for gram, count in grams.items():
        adjusted = count if len(gram) == order or (len(gram) > 1 and gram[0] == 0) else preceded[gram]
        followers[gram[:-1]][gram[-1]] = adjusted
        frequencies[len(gram)][adjusted] += 1

    def chance(token, context):
        lower = chance(token, context[1:]) if context else 1 / size
        if not (counts := followers[context]):
            return lower
        n = frequencies[len(context) + 1]
        y = n[1] / (n[1] + 2 * n[2])
        cuts = [0, 1 - 2 * y * n[2] / n[1], 2 - 3 * y * n[3] / n[2], 3 - 4 * y * n[4] / n[3]]
        own = counts.get(token, 0)
        return (own - cuts[min(own, 3)] + sum(cuts[min(c, 3)] for c in counts.values()) * lower) / sum(counts.values())

    return chance


def test_the_modified_form_agrees_with_the_textbook_from_a_documents_first_token_on():
    *texts, unseen = documents(1, 400, 121, 40)
    chance, model = textbook_kneser_ney(texts, 400, 3), counted(texts, 400, order=3)
    for text in (texts[0], unseen):
        expected = [chance(text[end], tuple(text[max(0, end - 2) : end])) for end in range(1, len(text))]
        found = model(torch.tensor([text])).logits[0, range(len(text) - 1), text[1:]].exp()
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_short_and_unseen_contexts_by_hand():
    texts = [[0, 1, 2, 0], [0, 1, 1, 0], [0, 2, 0]]
    mle, add_one = (counted(texts, 4, order=3, smoothing=smoothing, k=1) for smoothing in ("mle", "add_k"))
    assert after(mle, [[0]])[0] == pytest.approx([0, 2 / 3, 1 / 3, 0])
    assert after(mle, [[3, 1], [3, 3]]) == pytest.approx(np.array([[1 / 3] * 3 + [0], [3 / 8, 3 / 8, 2 / 8, 0]]))
    assert after(add_one, [[0]])[0] == pytest.approx([1 / 7, 3 / 7, 2 / 7, 1 / 7])
    assert after(add_one, [[3, 1]])[0] == pytest.approx([1 / 4] * 4)
