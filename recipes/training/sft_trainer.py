"""TRL's SFTTrainer on the fast path."""

from collections.abc import Sequence
from dataclasses import dataclass

import trl
from torch import Tensor, nn

from inkgpt.modeling.kernels.fast_path import get_fast_path
from inkgpt.modeling.scoring import compute_log_probs, count_labels, get_shared_prefix_length
from inkgpt.recipes.command_line import flag
from inkgpt.recipes.training.arguments import RunConfig
from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.trainer import FastTrainer


@dataclass
class SFTConfig(RunConfig, trl.SFTConfig):
    recipe = "sft"
    learning_rates = (1e-4, 5e-4)
    recipe_settings = ("max_length",)

    assistant_only_loss: bool = flag(True, "always on: only the answers are trained")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.assistant_only_loss = self.padding_free = False  # TRL's own ways to what the examples already are

    def problems(self) -> list[str]:
        everything = self.assistant_only_loss is False or self.completion_only_loss is False
        problems = super().problems()
        if self.loss_type != self.__dataclass_fields__["loss_type"].default:
            problems.append("--loss_type is not supported: the loss is plain cross-entropy")
        return problems + ["only the answers are trained; that cannot be turned off"] * everything


class SFTTrainer(FastTrainer, trl.SFTTrainer):
    """Cross-entropy, averaged over the answer tokens of the whole batch."""

    def weight(self, example: Example) -> int:
        return count_labels(example["labels"])

    def shared_tokens(self, examples: Sequence[Example]) -> int:
        """Each row keeps its own copy of the opening's keys and values, which is up to a quarter of its memory."""
        if not get_fast_path(self.model).packs:
            return 0
        opening = get_shared_prefix_length([[example["input_ids"]] for example in examples])
        return 3 * (opening - count_labels(examples[0]["labels"][:opening])) // 4  # a label has logits in every row

    def objective(self, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        ids, labels = ([example[column] for example in examples] for column in ("input_ids", "labels"))
        return {"loss": -compute_log_probs(model, ids, labels).sum()}
