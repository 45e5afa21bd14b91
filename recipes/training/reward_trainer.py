"""TRL's RewardTrainer on the fast path."""

from dataclasses import dataclass

import torch
import trl
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional as F

from inkgpt.modeling.scoring import compute_rewards, get_config
from inkgpt.recipes.command_line import flag
from inkgpt.recipes.training.arguments import RunConfig
from inkgpt.recipes.training.batches import Batches, Example
from inkgpt.recipes.training.trainer import FastTrainer

CENTRING_PAIRS = 128
CALIBRATION_BINS = 5


@dataclass
class RewardConfig(RunConfig, trl.RewardConfig):
    recipe = "reward"
    learning_rates = (5e-5, 3e-4)
    recipe_settings = ("max_length", "center_rewards_coefficient")

    center_rewards_coefficient: float | None = flag(0.01, "how hard each pair's mean score is pulled towards zero")


class RewardTrainer(FastTrainer, trl.RewardTrainer):
    """The mean of -log sigmoid(chosen - rejected), with each pair's common prompt computed once."""

    def weight(self, example: Example) -> int:
        return 1

    def scores(self, model: nn.Module, examples: list[Example]) -> Tensor:
        """[pairs, 2]: chosen and rejected."""
        return compute_rewards(model, [(example["chosen_ids"], example["rejected_ids"]) for example in examples]).view(
            -1, 2
        )

    def objective(self, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        return self.sums(self.scores(model, examples))

    def sums(self, scores: Tensor) -> dict[str, Tensor]:
        chosen, rejected = scores.unbind(1)
        pull = self.args.center_rewards_coefficient or 0.0
        return {
            "loss": (pull * (chosen + rejected) ** 2 - F.logsigmoid(chosen - rejected)).sum(),
            "accuracy": (chosen > rejected).sum(),
            "margin": (chosen - rejected).sum(),
            "mean_reward": (chosen + rejected).sum() / 2,
        }

    def measure(self, dataset: Dataset) -> dict[str, float]:
        scores = self.row_by_row(lambda examples: self.scores(self.model_wrapped, examples), dataset)
        margins = scores[:, 0] - scores[:, 1]
        longer_by = torch.tensor([len(row["chosen_ids"]) - len(row["rejected_ids"]) for row in dataset]).float()
        return {name: total.item() / len(scores) for name, total in self.sums(scores).items()} | {
            "calibration_error": calibration_error(margins),
            "accuracy_of_longer": (longer_by.sign().mean().item() + 1) / 2,  # ties count half
            # Which side comes first is arbitrary, so the correlation is taken about zero.
            "length_correlation": F.cosine_similarity(margins, longer_by, dim=0).item(),
            "examples": len(scores),
        }

    @torch.no_grad()
    def before_last_checkpoint(self) -> None:
        """Centre the scores: the loss sees only differences, and PPO's penalties assume a mean near zero."""
        sample = next(iter(Batches(self.train_dataset, CENTRING_PAIRS, seed=self.args.seed)))["examples"]
        self.model_wrapped.eval()
        sums = self.over_micro_batches(
            lambda pairs: self.objective(self.model_wrapped, pairs)["mean_reward"].item(), sample
        )
        config = get_config(self.model)
        config.score_offset = getattr(config, "score_offset", 0.0) + sum(total for _, total in sums) / len(sample)
        self.carried["config"] = {"score_offset": config.score_offset}


def calibration_error(margins: Tensor) -> float:
    """The mean gap between how sure the model is of a pair's order and how often it is right, in bins of sureness."""
    sureness, right = margins.abs().sigmoid(), (margins.sign() + 1) / 2
    bins = ((sureness - 0.5) * 2 * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    return bins.bincount(weights=sureness - right).abs().sum().item() / len(margins)
