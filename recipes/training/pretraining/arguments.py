"""The flags of `pretrain`."""

import math
from dataclasses import dataclass

from inkgpt.modeling import PRESETS
from inkgpt.modeling.baselines import ARCHITECTURES
from inkgpt.recipes.command_line import flag
from inkgpt.recipes.data import DataArguments
from inkgpt.recipes.training.arguments import ModelArguments, RunConfig
from inkgpt.recipes.training.pretraining.budget import SCHEDULES


@dataclass
class CorpusArguments(DataArguments):
    dataset_weights: list[float] | None = flag(None, "each source's share of the tokens; left out, by its size")
    final_dataset_weights: list[float] | None = flag(None, "the shares move steadily to these by the end of the run")
    eval_fraction: float = flag(0.05, "the largest share of a source to hold out")
    max_eval_bytes: int = flag(200_000, "about how much text of each source to evaluate on, at most")

    def _problems(self) -> list[str]:
        problems, final = super()._problems(), self.final_dataset_weights
        if final is not None and len(final) != len(self.dataset_name or []):
            problems.append("--final_dataset_weights needs one weight for each --dataset_name")
        return problems + ["--max_eval_bytes must be above 0"] * (self.max_eval_bytes < 1)

    def _weight_problems(self) -> list[str]:
        """In a curriculum, a source may come in later or drop out."""
        first, final = self.dataset_weights or [], self.final_dataset_weights
        if not final:
            return super()._weight_problems()
        problems = [
            f"--{name} must not be negative, nor all 0"
            for name, weights in (("dataset_weights", first), ("final_dataset_weights", final))
            if weights and not (any(weights) and all(0 <= weight < math.inf for weight in weights))
        ]
        is_unread = (0, 0) in zip(first, final, strict=False)
        return problems + ["a source whose first and final weights are both 0 would never be read"] * is_unread

    def mean_weights(self) -> list[float] | None:
        """Over the whole run, which is what a tokenizer must suit."""
        first, final = self.dataset_weights, self.final_dataset_weights
        if not (first and final):
            return first
        return [(start / sum(first) + end / sum(final)) / 2 for start, end in zip(first, final, strict=True)]


@dataclass
class StartArguments(ModelArguments):
    model_name_or_path: str | None = flag(None, "a Hub id or folder to go on from; left out, a new model")
    preset: str | None = flag(None, "a new model's shape; left out, tiny", choices=list(PRESETS))
    depth: int | None = flag(None, "a new model's size by one dial: this many layers, and 64 times as wide")
    architecture: str = flag("gpt", "or a classic network, sized by --depth", choices=["gpt", *ARCHITECTURES])
    tokenizer_name_or_path: str | None = flag(None, "a new model's tokenizer; left out, one is trained on the data")
    tie_word_embeddings: bool | None = flag(None, "false gives a new model a head of its own; left out, by the shape")
    sliding_window: int | None = flag(None, "every other layer of a new model attends to only this many tokens")

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [f"--{name}" for name in ("model_name_or_path", "preset", "depth") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        if self.depth is not None and self.depth < 1:
            raise ValueError(f"--depth must be above 0, not {self.depth}")
        if self.architecture != "gpt" and (self.model_name_or_path or self.preset):
            raise ValueError(f"--architecture {self.architecture} makes a new model, whose size only --depth sets")
        if self.model_name_or_path and self.tokenizer_name_or_path:
            raise ValueError("a trained model keeps its own tokenizer: leave out --tokenizer_name_or_path")
        if self.model_name_or_path and (self.sliding_window or self.tie_word_embeddings is not None):
            raise ValueError("--sliding_window and --tie_word_embeddings are for a new model, and not a trained one")
        if self.sliding_window is not None and (self.sliding_window < 1 or self.architecture != "gpt"):
            raise ValueError(
                f"--sliding_window must be above 0 and needs --architecture gpt, got {self.sliding_window}"
            )
        if self.use_peft and not self.model_name_or_path:
            raise ValueError("--use_peft needs a trained model to adapt: give --model_name_or_path")


@dataclass
class PretrainConfig(RunConfig):
    recipe = "pretrain"
    learning_rates = (1e-4, 5e-4)  # of AdamW, going on from a trained model
    recipe_settings = (
        *("max_length", "optimizer", "muon_momentum", "attend_across_documents"),
        *("batch_size_warmup", "weight_averaging"),
    )

    max_tokens: float | None = flag(None, "a budget, such as 2e9; the first budget to run out ends the run")
    max_minutes: float | None = flag(None, "a budget: minutes of training, over all sittings")
    num_train_epochs: float | None = flag(None, "a budget: passes over the data; 1 if there is no other budget")  # type: ignore[assignment]
    max_length: int = flag(None, "tokens in a window, and a new model's context; left out, it suits the device")
    per_device_train_batch_size: int = flag(None, "windows in a step on each process; left out, it suits the model")
    optimizer: str | None = flag(None, "left out, muon for a new model and adamw otherwise", choices=["muon", "adamw"])
    learning_rate: float | None = flag(None, "of the blocks' matrices; the other rates keep in proportion")
    muon_momentum: float = flag(None, "Muon's momentum; left out, it suits the batch")
    adam_beta1: float = flag(None, "AdamW's momentum; likewise")
    adam_beta2: float = flag(None, "AdamW's memory of the gradients' size; likewise")
    adam_epsilon: float = flag(1e-10, "added to AdamW's divisor")
    weight_decay: float = flag(0.1, "on the blocks' matrices")
    lr_scheduler_type: str = flag("linear", "linear is flat at first, and then falls to 0", choices=list(SCHEDULES))
    warmup_steps: float = flag(0.02, "a number of steps, or below 1 a share of the run")
    attend_across_documents: bool = flag(False, "let a window's documents see each other")
    batch_size_warmup: float = flag(
        0.0, "the fraction of the run over which the batch grows from a quarter of its size"
    )
    weight_averaging: float = flag(0.0, "end with the mean of the weights over this last fraction of the run")
    eval_strategy: str = flag("steps", "`no` holds nothing out", choices=["no", "steps", "epoch"])
    eval_steps: float = flag(0.25, "a number of steps, or below 1 a share of the run")
    logging_steps: float = flag(0.02, "a number of steps, or below 1 a share of the run")
    num_samples: int = flag(2, "held-out passages to continue at each evaluation")

    def __post_init__(self) -> None:
        self.batch_is_given = self.per_device_train_batch_size is not None
        self.per_device_train_batch_size = self.per_device_train_batch_size if self.batch_is_given else 1
        if self.num_train_epochs is None:
            has_budget = self.max_steps > 0 or self.max_tokens or self.max_minutes
            self.max_epochs, self.num_train_epochs = math.inf if has_budget else 1.0, 1.0
        else:
            self.max_epochs = self.num_train_epochs
        super().__post_init__()

    @property
    def optimizer_state_bytes(self) -> int:
        """Muon keeps one moment, and its iteration takes the room of a second."""
        return 12 if self.weight_averaging else 8

    def problems(self) -> list[str]:
        problems = super().problems() + self.not_positive("max_tokens", "max_minutes", "learning_rate")
        if not 0 <= (self.muon_momentum or 0) < 1:
            problems.append("--muon_momentum must be at least 0 and below 1")
        fractions = {name: getattr(self, name) for name in ("batch_size_warmup", "weight_averaging")}
        problems += [f"--{name} must be from 0 to 1, got {x}" for name, x in fractions.items() if not 0 <= x <= 1]
        if math.inf in (self.max_tokens, self.max_minutes, self.num_train_epochs):
            problems.append("a budget must be finite, since the learning rate falls over it")
        if self.gradient_accumulation_steps > 1 and not self.batch_is_given:
            problems.append("--gradient_accumulation_steps needs --per_device_train_batch_size")
        instead = {
            "optim": "use --optimizer",
            "optim_args": "use the flags of Muon and AdamW",
            "lr_scheduler_kwargs": "the schedules have no options",
            "train_sampling_strategy": "windows are always shuffled",
        }
        changed = (name for name in instead if getattr(self, name) not in (self.__dataclass_fields__[name].default, {}))
        return problems + [f"--{name} is not supported: {instead[name]}" for name in changed]
