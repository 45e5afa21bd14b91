"""The flags that PPO and GRPO share."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from inkgpt.recipes.command_line import flag
from inkgpt.recipes.training.arguments import RunConfig
from inkgpt.recipes.training.examples import context_limit

ONLINE_SETTINGS = ("max_prompt_length", "max_completion_length", "temperature", "missing_eos_penalty", "target_kl")


@dataclass
class OnlineConfig(RunConfig):
    max_prompt_length: int = flag(512, "longer prompts lose their oldest turns")
    max_completion_length: int = flag(64, "the most tokens in a reply")
    temperature: float = flag(0.7, "for sampling, and for every log-probability")
    missing_eos_penalty: float = flag(1.0, "taken off the score of a chat reply that does not stop")
    target_kl: float = flag(7.0, "nats a reply at which a rising penalty holds the policy; 0 keeps the penalty fixed")
    max_kl: float | None = flag(None, "a run that strays further is stopped; left out, 25 or three times the target")
    stop_on_collapse: bool = flag(True, "stop a run whose replies collapse or pass --max_kl")
    keep_best: bool = flag(True, "end with the policy that scored best on held-out prompts, and not the last")
    max_eval_prompts: int = flag(128, "how many held-out prompts each evaluation answers")
    eval_strategy: str = flag("steps", "`no` holds nothing out", choices=["no", "steps", "epoch"])
    eval_steps: float = flag(25, "rounds between evaluations")
    lr_scheduler_type: str = flag("constant", "the schedule counts rounds")
    logging_steps: float = flag(1, "rounds between logs")

    def problems(self) -> list[str]:
        sizes = ("max_prompt_length", "max_completion_length", "max_eval_prompts", "temperature", "max_kl")
        problems = super().problems() + self.not_positive(*sizes)
        problems += ["--target_kl cannot be negative"] * (self.target_kl < 0)
        return problems + [f"{self.recipe} needs dropout off, or its ratios are noise"] * (not self.disable_dropout)

    @property
    def least_kl_coef(self) -> float:
        raise NotImplementedError

    @property
    def replies_per_prompt(self) -> int:
        return 1

    def prompt_limit(self, *models: PreTrainedModel) -> int:
        """The longest prompt that leaves room for a reply in all the models."""
        context = min(context_limit(model, None) for model in models)
        if self.max_completion_length >= context:
            raise ValueError(f"--max_completion_length leaves no room for a prompt in a context of {context} tokens")
        return min(self.max_prompt_length, context - self.max_completion_length)
