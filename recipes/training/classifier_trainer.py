"""GPT-1's second stage: a head on the last token, fine-tuned on labelled texts."""

from dataclasses import dataclass

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional as F

from inkgpt.modeling.kernels.hardware import copy_to_device
from inkgpt.modeling.scoring import compute_class_logits
from inkgpt.recipes.command_line import flag
from inkgpt.recipes.training.arguments import RunConfig
from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.trainer import FastTrainer


@dataclass
class ClassifierConfig(RunConfig):
    recipe = "classify"
    learning_rates = (5e-5, 5e-4)
    recipe_settings = ("max_length",)

    max_length: int = flag(512, "longer texts keep their beginning")
    per_device_train_batch_size: int = flag(16, "texts in a step, on each process")


class ClassifierTrainer(FastTrainer):
    def weight(self, example: Example) -> int:
        return 1

    def logits(self, model: nn.Module, examples: list[Example]) -> Tensor:
        return compute_class_logits(model, [[example["input_ids"]] for example in examples])

    def objective(self, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        logits = self.logits(model, examples)
        labels = copy_to_device([example["label"] for example in examples], logits.device)
        return {
            "loss": F.cross_entropy(logits, labels, reduction="sum"),
            "accuracy": (logits.argmax(1) == labels).sum(),
        }

    def measure(self, dataset: Dataset) -> dict[str, float]:
        logits = self.row_by_row(lambda examples: self.logits(self.model_wrapped, examples), dataset)
        labels, said = torch.tensor(dataset["label"][:]), logits.argmax(1)
        hits, true, claimed = (
            ids.bincount(minlength=logits.shape[1]) for ids in (labels[said == labels], labels, said)
        )
        return {
            "loss": F.cross_entropy(logits, labels).item(),
            "accuracy": hits.sum().item() / len(labels),
            "f1": (2 * hits / (true + claimed)).nanmean().item(),  # the mean over classes
            "accuracy_of_commonest": true.max().item() / len(labels),
            "examples": len(labels),
        }
