"""The strategies as flags of `generate`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from inkgpt.recipes.assistant.templates import Conversation
from inkgpt.recipes.command_line import flag

if TYPE_CHECKING:
    from inkgpt.recipes.assistant.strategies import Reward, Strategy

Name = Literal[
    "zero_shot", "few_shot", "chain_of_thought", "self_consistency", "tree_of_thoughts", "best_of_n", "tools"
]
NEEDED_FLAGS = {"few_shot": "examples", "best_of_n": "reward_model_name_or_path", "tools": "tools"}
STRATEGIES_OF_FLAGS = {
    "num_examples": ["few_shot"],
    "num_samples": ["self_consistency", "best_of_n"],
    "reward_label": ["best_of_n"],
    "max_tool_calls": ["tools"],
    **{f"tree_{name}": ["tree_of_thoughts"] for name in ("breadth", "proposals", "depth", "budget")},
}
SCORED_TOKENS = 2048  # at a time


@dataclass
class StrategyArguments:
    strategy: Name | None = flag(None, "How to prompt the model. Left out: with the prompt as it stands.")
    examples: list[str] | None = flag(None, "few_shot: files of questions and their answers.")
    num_examples: int = flag(4, "few_shot: how many of them to show.")
    num_samples: int = flag(5, "self_consistency and best_of_n: the replies to choose among.")
    reward_model_name_or_path: str | None = flag(None, "best_of_n: the reward model or classifier that chooses.")
    reward_label: list[str] | None = flag(None, "best_of_n: a classifier's labels that are wanted.")
    tree_breadth: int = flag(2, "tree_of_thoughts: the paths kept at each depth.")
    tree_proposals: int = flag(3, "tree_of_thoughts: the next thoughts asked for on each path.")
    tree_depth: int = flag(6, "tree_of_thoughts: the most thoughts on a path.")
    tree_budget: int = flag(36, "tree_of_thoughts: the most thoughts proposed for a question.")
    tools: list[str] | None = flag(None, "tools: functions that the model may call, as FILE.py:NAME or MODULE.NAME.")
    max_tool_calls: int = flag(8, "tools: the most calls for a question.")

    def __post_init__(self) -> None:
        for strategy, name in NEEDED_FLAGS.items():
            if (self.strategy == strategy) != bool(getattr(self, name)):
                raise ValueError(f"--strategy {strategy} and --{name} go together")
        for name, strategies in STRATEGIES_OF_FLAGS.items():
            if getattr(self, name) != getattr(StrategyArguments, name) and self.strategy not in strategies:
                raise ValueError(f"--{name} needs --strategy {' or '.join(strategies)}")

    def load(self, encoding: str = "utf-8", trust_remote_code: bool = False) -> "Strategy":
        from inkgpt.recipes.assistant import strategies
        from inkgpt.recipes.assistant.tools import UseTools
        from inkgpt.recipes.assistant.tree_of_thoughts import TreeOfThoughts

        match self.strategy:
            case "few_shot":
                strategies.require_counts(examples=self.num_examples)
                return strategies.FewShot(read_examples(self.examples, self.num_examples, encoding))
            case "chain_of_thought":
                return strategies.ChainOfThought()
            case "self_consistency":
                return strategies.SelfConsistency(self.num_samples)
            case "tree_of_thoughts":
                return TreeOfThoughts(self.tree_breadth, self.tree_proposals, self.tree_depth, self.tree_budget)
            case "best_of_n":
                reward = load_reward(str(self.reward_model_name_or_path), self.reward_label, trust_remote_code)
                return strategies.BestOfN(reward, self.num_samples)
            case "tools":
                return UseTools([load_tool(name) for name in self.tools or ()], self.max_tool_calls)
        return strategies.ZeroShot()


def read_examples(names: list[str] | None, count: int, encoding: str = "utf-8") -> list[tuple[str, str]]:
    """The first exchange of each conversation."""
    from inkgpt.recipes.data import load_records

    examples = []
    for messages in load_records(names, "chat", encoding=encoding, max_samples=count)["messages"]:
        said = {message["role"]: message["content"] for message in reversed(messages)}
        examples.append((said.get("user", ""), said["assistant"]))
    return examples


def load_reward(name: str, labels: list[str] | None = None, trust_remote_code: bool = False) -> "Reward":
    """A reward model or a classifier, for `BestOfN`."""
    from inkgpt.modeling.kernels.hardware import pick_device
    from inkgpt.recipes.training.reward_model import RewardModel

    judge = RewardModel.load(name, trust_remote_code, labels)
    judge.model.to(pick_device())

    def reward(questions: list[Conversation], replies: list[str]) -> list[float]:
        reads_text = judge.is_ours and judge.form == "text"
        prompts = [("" if judge.wanted else f"{one[-1]['content']}\n") if reads_text else one for one in questions]
        return judge.score([{"prompt": prompt} for prompt in prompts], replies, SCORED_TOKENS)

    return reward


def load_tool(name: str) -> Callable[..., Any]:
    from inkgpt.recipes.training.reward_functions import find_function

    try:
        return find_function(name)[0]
    except ValueError as error:
        raise ValueError(f"--tools {name}: {error.__cause__}. Give FILE.py:NAME or MODULE.NAME") from error
