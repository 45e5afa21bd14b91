"""Any Hugging Face sequence classifier, as the probabilities of its labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from inkgpt.modeling.kernels.hardware import pick_device, pick_dtype
from inkgpt.modeling.loading import load_model, load_tokenizer
from inkgpt.modeling.scoring import compute_class_logits
from inkgpt.recipes.training.examples import context_limit

BATCH_SIZE = 16


class Classifier:
    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        device = pick_device()
        self.name, self.tokenizer = name, load_tokenizer(name, trust_remote_code)
        self.model = load_model(name, "reward", pick_dtype(device), trust_remote_code).to(device).eval()
        config = self.model.config
        self.labels = [config.id2label[number].casefold() for number in range(config.num_labels)]
        self.is_multi_label = config.num_labels == 1 or config.problem_type == "multi_label_classification"
        self.limit = context_limit(self.model, self.tokenizer.model_max_length)

    @torch.inference_mode()
    def probabilities(self, texts: Sequence[str], pairs: Sequence[str] | None = None) -> Tensor:
        """[texts, labels]. Nothing is cut to fit: what a check has not read, it must not pass."""
        rows = [self.encode(*parts) for parts in zip(texts, *([pairs] if pairs else []), strict=True)]
        lengths = [len(row) for row in rows]
        if max(lengths, default=0) > self.limit:
            raise ValueError(f"a text has {max(lengths)} tokens, and {self.name} reads {self.limit} at most")
        logits = torch.zeros(len(rows), len(self.labels))
        order = sorted(range(len(rows)), key=lengths.__getitem__)
        for start in range(0, len(order), BATCH_SIZE):
            batch = order[start : start + BATCH_SIZE]
            logits[batch] = compute_class_logits(self.model, [[rows[number]] for number in batch]).cpu()
        return logits.sigmoid() if self.is_multi_label else logits.softmax(1)

    def encode(self, text: str, pair: str | None = None) -> list[int]:
        return self.tokenizer.encode(text, pair, split_special_tokens=True, verbose=False)

    def length(self, text: str, pair: str | None = None) -> int:
        return len(self.encode(text, pair))
