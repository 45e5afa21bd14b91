"""Small tokenizers built offline, and the real chat templates that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

CORPUS = [
    "The user asks a question, and the assistant answers it.\n\nThe system is helpful.\n\n",
    "What is the capital of France? The capital of France is Paris.\n",
    "Hello there, how are you? I am good, thank you. One plus one is two.",
    "你好，世界。今天天气很好。",
    *["\n\n"] * 3,  # real vocabularies have this token, which can straddle the start of an answer
]
CHATML = ["<|im_start|>", "<|im_end|>"]
QWEN_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
LLAMA = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"]


def tiny_tokenizer(bos_token=None):
    """Byte-level BPE of 320 tokens, with `<|endoftext|>` (id 0) as eos, no pad token and no chat template.

    A `bos_token` is put before plain text, as Llama's is.
    """
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", *([bos_token] if bos_token else [])],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    if bos_token:
        backend.post_processor = processors.TemplateProcessing(f"{bos_token} $A", special_tokens=[(bos_token, 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", bos_token=bos_token)


def tokenizer_with_template(name):
    """The tiny tokenizer under TRL's copy of a Qwen, Llama 3 or SmolLM2 template, with that family's tokens."""
    is_llama = name.startswith("llama")
    tokenizer = tiny_tokenizer(bos_token=LLAMA[0] if is_llama else None)
    tokenizer.add_special_tokens({"extra_special_tokens": LLAMA if is_llama else CHATML})
    if name.startswith("qwen"):
        tokenizer.add_tokens(QWEN_TAGS)  # added but not special, as in the real vocabulary
    if not name.startswith("smollm"):  # Qwen and Llama 3 keep a run of newlines together, unlike GPT-2
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    path = Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    tokenizer.chat_template = path.read_text(encoding="utf-8")
    return tokenizer
