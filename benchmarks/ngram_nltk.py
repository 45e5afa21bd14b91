"""Kneser-Ney against nltk.lm: the time to train and to score, on the same tokens with the same order and discount.

python benchmarks/ngram_nltk.py books.txt TOKENIZER [--tokens 300000 --scored 100]

Each side is given its tokens ready, as it likes them. nltk walks all its n-grams for each token that it scores, so
--scored must be small. Times are processor seconds.
"""

import argparse
import time

import numpy as np
import torch
from nltk.lm import KneserNeyInterpolated, Vocabulary
from nltk.util import everygrams

from inkgpt.modeling.baselines import NgramConfig, NgramForCausalLM
from inkgpt.modeling.loading import load_tokenizer
from inkgpt.modeling.scoring import compute_log_probs
from inkgpt.recipes.training.pretraining.arguments import CorpusArguments
from inkgpt.recipes.training.pretraining.corpus import load_corpus
from inkgpt.recipes.training.pretraining.loss import documents_of

DISCOUNT = 0.75


def timed(work):
    started = time.process_time()
    return work(), time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("tokenizer")
    parser.add_argument("--tokens", type=int, help="to train on; left out, all")
    parser.add_argument("--scored", type=int, default=100, help="held-out tokens")
    parser.add_argument("--order", type=int, default=3)
    args = parser.parse_args()
    tokenizer, order = load_tokenizer(args.tokenizer), args.order
    corpus = load_corpus(CorpusArguments([args.text]), tokenizer, args.scored + order - 2)
    tokens, scored = corpus.training_tokens()[: args.tokens], corpus.eval[0]["input_ids"]

    config = NgramConfig(vocab_size=len(tokenizer), order=order, discount=DISCOUNT)
    model, our_training = timed(lambda: NgramForCausalLM.from_tokens(tokens, corpus.opener, config))
    ours, our_scoring = timed(lambda: compute_log_probs(model, [scored], [scored])[order - 2 :].exp())

    documents = [list(map(str, document)) for document in documents_of(tokens, corpus.opener)]
    words = list(map(str, scored))
    peer = KneserNeyInterpolated(order, DISCOUNT, vocabulary=Vocabulary(map(str, range(len(tokenizer)))))
    _, peer_training = timed(lambda: peer.fit(everygrams(document, max_len=order) for document in documents))
    ends = range(order - 1, len(words))
    theirs, peer_scoring = timed(lambda: [peer.score(words[end], words[end - order + 1 : end]) for end in ends])

    print(f"{order}-grams of {len(tokens):,} tokens; {len(theirs)} scored; {torch.get_num_threads()} thread(s)")
    for name, own, other in (("train", our_training, peer_training), ("score", our_scoring, peer_scoring)):
        print(f"{name}: InkGPT {own:.4f} s, nltk {other:.2f} s, {other / own:,.0f} times as fast")
    # nltk keeps nothing back for tokens that it has never seen, so a small difference remains.
    print(f"largest relative difference of a probability: {np.abs(theirs / ours.numpy() - 1).max():.1e}")


if __name__ == "__main__":
    main()
