"""What a policy is trained to please: a weighted sum of reward models and Python functions."""

import math
from dataclasses import dataclass

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from inkgpt.recipes.command_line import flag
from inkgpt.recipes.data import Kind, Splits
from inkgpt.recipes.training import checkable
from inkgpt.recipes.training.examples import Form, Record, form_of
from inkgpt.recipes.training.reward_functions import RewardFunction
from inkgpt.recipes.training.reward_model import RewardModel


@dataclass
class RewardArguments:
    reward_model_name_or_path: list[str] | None = flag(
        None, "reward models or any sequence classifiers; left out, runs/reward unless there are --reward_funcs"
    )
    reward_label: list[str] | None = flag(None, "for classifiers, the labels to reward; left out, `positive`")
    reward_funcs: list[str] | None = flag(None, "exact, number, format, FILE.py:FUNCTION or MODULE.FUNCTION")
    reward_format: str = flag(
        checkable.THINK_THEN_ANSWER, "the regular expression that `format` wants replies to match"
    )
    reward_weights: list[float] | None = flag(None, "one for each reward model, then one for each function")

    def __post_init__(self) -> None:
        self.functions = self.reward_funcs or []
        self.models = self.reward_model_name_or_path or ([] if self.functions else ["runs/reward"])
        count = len(self.models) + len(self.functions)
        self.weights = self.reward_weights or [1.0] * count
        if len(self.weights) != count or not all(map(math.isfinite, self.weights)) or not any(self.weights):
            raise ValueError(f"--reward_weights needs {count} numbers, not all 0: the models' and then the functions'")

    @property
    def kind(self) -> Kind:
        """Functions are also given each prompt's answer."""
        return "question" if self.functions else "prompt"


@dataclass
class Rewards:
    models: list[RewardModel]
    functions: list[RewardFunction]
    weights: list[float]

    @classmethod
    def load(cls, arguments: RewardArguments, splits: Splits, trust_remote_code: bool = False) -> "Rewards":
        functions = [RewardFunction.load(name, arguments.reward_format) for name in arguments.functions]
        for records in filter(None, (splits.train, splits.eval)):
            require_answers(records, functions)
        models = [
            RewardModel.load(name, trust_remote_code, arguments.reward_label, "auto") for name in arguments.models
        ]
        known = {label.casefold() for judge in models for label in judge.model.config.id2label.values()}
        if unknown := [label for label in arguments.reward_label or [] if label.casefold() not in known]:
            raise ValueError(f"--reward_label {unknown[0]} is not a label of any classifier that was given")
        return cls(models, functions, arguments.weights)

    @property
    def names(self) -> list[str]:
        """For the logs, which may be published, so not the models' paths."""
        names = ["model"] * len(self.models) + [function.name for function in self.functions]
        return [name if names.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(names, start=1)]

    @property
    def fingerprint(self) -> str:
        parts: list[RewardModel | RewardFunction] = [*self.models, *self.functions]
        weighted = zip(parts, self.weights, strict=True)
        return " + ".join(part.fingerprint + f" * {weight}" * (weight != 1) for part, weight in weighted)

    @property
    def are_checkable(self) -> bool:
        return not self.models and all(function.is_checkable for function in self.functions)

    def form_for(self, prompts: Dataset, policy_tokenizer: PreTrainedTokenizerBase) -> Form:
        """How the policy should be given `prompts`, for every model to judge what it writes."""
        forms = {model.form_for(prompts, policy_tokenizer) for model in self.models}
        return "text" if "text" in forms else "chat" if forms else form_of(prompts, policy_tokenizer)

    def parts(self, records: list[Record], texts: list[str], ids: list[list[int]], max_tokens: int) -> np.ndarray:
        """Each reward of each reply, before weighting: [replies, rewards]."""
        prompts, answers = ([record.get(name) for record in records] for name in ("prompt", "answer"))
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        given: dict[str, list] = {"prompts": prompts, "completions": completions, "completion_ids": ids}
        columns = [model.score(records, texts, max_tokens) for model in self.models]
        columns += [function(**given, answer=answers, solution=answers) for function in self.functions]
        return np.array(columns).T


def require_answers(records: Dataset, functions: list[RewardFunction]) -> None:
    if not any(function.needs_answers for function in functions):
        return
    numeric = any(function.function is checkable.number for function in functions)
    for row in records.select_columns(["answer", "origin"]):
        if not row["answer"].strip():
            raise ValueError(f"{row['origin']}: the reward needs an answer; name its column with --columns answer=NAME")
        if numeric and not checkable.is_one_number(row["answer"]):
            raise ValueError(
                f"{row['origin']}: the reward `number` needs one plain number, such as -1250.5 or 3/4, alone or after "
                f"`####`, and the answer is {row['answer'][-60:]!r}"
            )
