"""TRL's DPOTrainer on the fast path."""

from dataclasses import dataclass, field

import torch
import trl
from torch import Tensor, nn
from torch.nn import functional as F

from inkgpt.modeling import scoring
from inkgpt.modeling.kernels.hardware import copy_to_device
from inkgpt.recipes.command_line import flag
from inkgpt.recipes.training.arguments import RunConfig
from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.trainer import FastTrainer

# From the reply's gain in log-probability over the reference, chosen minus rejected: summed, and for each token.
LOSSES = {
    "sigmoid": lambda beta, summed, mean: -F.logsigmoid(beta * summed),
    "sigmoid_norm": lambda beta, summed, mean: -F.logsigmoid(beta * mean),
    "hinge": lambda beta, summed, mean: F.relu(1 - beta * summed),
    "ipo": lambda beta, summed, mean: (mean - 1 / (2 * beta)) ** 2,
}


@dataclass
class DPOConfig(RunConfig, trl.DPOConfig):
    recipe = "dpo"
    learning_rates = (2e-5, 2e-4)
    recipe_settings = ("max_length", "beta", "loss_type")

    beta: float = flag(0.1, "how tightly the model is held to its reference")
    loss_type: list[str] = field(
        default_factory=lambda: ["sigmoid"], metadata={"help": "several are added up", "choices": [*LOSSES]}
    )

    def problems(self) -> list[str]:
        problems = super().problems() + self.not_positive("beta") + self.unimplemented(trl.DPOConfig)
        return problems + ["dpo needs dropout off, or its ratios are noise"] * (not self.disable_dropout)


class DPOTrainer(FastTrainer, trl.DPOTrainer):
    """Each pair's common prompt is computed once, by the model and by its reference."""

    def get_references(self) -> list[nn.Module]:
        return [self.ref_model]

    def weight(self, example: Example) -> int:
        return 1

    def objective(self, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        batch = scoring.build_batch([(example["chosen_ids"], example["rejected_ids"]) for example in examples], model)
        labels = [example[side] for example in examples for side in ("chosen_labels", "rejected_labels")]
        asked = (batch, *batch.locate_labels(labels))
        with torch.no_grad():
            reference = scoring.compute_log_probs_at(self.ref_model, *asked)
        lengths = [scoring.count_labels(row) for row in labels]
        gains = torch.stack(
            [part.sum() for part in (scoring.compute_log_probs_at(model, *asked) - reference).split(lengths)]
        )
        chosen, rejected = gains.view(-1, 2).unbind(1)
        mean_chosen, mean_rejected = (gains / copy_to_device(lengths, gains.device)).view(-1, 2).unbind(1)
        beta = self.args.beta
        losses = [LOSSES[name](beta, chosen - rejected, mean_chosen - mean_rejected) for name in self.args.loss_type]
        return {
            "loss": torch.stack(losses).sum(),
            "accuracy": ((chosen - rejected).sign() + 1).sum() / 2,  # ties count half
            "margin": beta * (chosen - rejected).sum(),
            "chosen_reward": beta * chosen.sum(),
            "rejected_reward": beta * rejected.sum(),
        }
