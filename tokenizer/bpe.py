"""Train a byte-level BPE tokenizer."""

import sys
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from inkgpt.tokenizer.chat_template import END_OF_TURN, START_OF_TURN, ensure_chat_template

END_OF_DOCUMENT = "<|endoftext|>"
SPECIAL_TOKENS = [END_OF_DOCUMENT, START_OF_TURN, END_OF_TURN]
MIN_VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
MAX_VOCAB_SIZE = 1 << 20
# llama.cpp takes its split from a fixed list, by name. This one is Qwen's, as is the shape of our default model.
LLAMA_CPP_SPLIT = "qwen2"
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MAX_WORD_CHARACTERS = 32


def train_bpe(texts: Iterable[str], vocab_size: int) -> PreTrainedTokenizerBase:
    """At most `vocab_size` tokens, the special ones included. Memory grows with the distinct words in `texts`.

    Nothing is normalised and every byte has a token, so any text decodes to itself.
    """
    split = pre_tokenizers.Split(Regex(SPLIT_PATTERN), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stderr.isatty(),
    )
    bpe = Tokenizer(models.BPE())
    # Training is quadratic in a word's length, and unpunctuated Chinese is one word. Encoding needs no such cut.
    bpe.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.FixedLength(MAX_WORD_CHARACTERS), to_bytes])
    bpe.train_from_iterator(texts, trainer)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    bpe.decoder = decoders.ByteLevel()

    tokenizer = TokenizersBackend(
        tokenizer_object=bpe, bos_token=END_OF_DOCUMENT, eos_token=END_OF_DOCUMENT, clean_up_tokenization_spaces=False
    )
    ensure_chat_template(tokenizer)  # makes the end of a turn the eos token; the separator stays as bos and padding
    return tokenizer
