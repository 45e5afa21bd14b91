"""The flags of `eval`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from inkgpt.modeling.loading import DEFAULT_BASE
from inkgpt.recipes.command_line import flag
from inkgpt.recipes.data.arguments import MAX_SKIPPED_FRACTION

MAX_SENTENCE_CHARACTERS = 2000
SENTENCES = ["The cat sat on the mat because it was tired.", "今天天气很好，我们去公园散步。"]
TEXT_METRICS = ("jiwer", "rouge_score", "sacrebleu")
TASKS = {  # each one's module, its class, and what it needs of the `eval` extra
    "perplexity": ("likelihood_tasks", "Perplexity", ()),
    "preference": ("likelihood_tasks", "Preference", ()),
    "multiple_choice": ("multiple_choice", "MultipleChoice", ()),
    "generation": ("reference_tasks", "Generation", TEXT_METRICS),
    "translation": ("reference_tasks", "Translation", TEXT_METRICS),
    "replies": ("reply_tasks", "Replies", ()),
    "refusals": ("reply_tasks", "Refusals", ()),
    "win_rate": ("reply_tasks", "WinRate", ()),
}
TASKS_ON_THE_SAMPLES = ["perplexity", "preference", "replies"]


@dataclass
class EvalArguments:
    model_name_or_path: list[str] = flag(None, f"Folders or Hub ids. Left out: {DEFAULT_BASE}.")
    names: list[str] | None = flag(None, "What to call each model in the results.")
    tasks: list[str] | None = flag(
        None,
        f"Each is TASK or TASK=DATA: {', '.join(TASKS)}, or a task, group or YAML file of lm-evaluation-harness.",
    )
    dataset_name: list[str] | None = flag(None, "Files, folders, globs or Hub ids, for the tasks that name no data.")
    dataset_config: str | None = flag(None, "The configuration of a Hub dataset.")
    dataset_split: str | None = flag(None, "Left out: `validation` or `test`, or else the only one.")
    columns: list[str] | None = flag(None, "FIELD=COLUMN for columns with other names, such as: question=Frage.")
    encoding: str = flag("utf-8", "The encoding of text files that have no byte-order mark, such as gbk.")
    max_samples: int | None = flag(None, "At most this many rows a task: a fixed sample from all over its data.")
    max_skipped_fraction: float = flag(MAX_SKIPPED_FRACTION, "Stop if a larger share of the rows is unusable.")
    output_dir: str = flag("runs/eval", "Gets results.json, details.json and report.html.")
    num_fewshot: int | None = flag(None, "Solved examples before each question. Left out: the task's own number.")
    typo_rate: float = flag(0.0, "Above 0, benchmarks run again with a typo in this share of each prompt's words.")
    max_length: int | None = flag(None, "The most tokens that a model reads. Left out: its context, up to 2,048.")
    stride: int | None = flag(None, "How far perplexity's window moves. Left out: half of it.")
    max_new_tokens: int | None = flag(None, "The longest reply. Left out: 128, or a benchmark's own limit.")
    prompt_template: str | None = flag(None, "For generation and translation: text in which {prompt} is replaced.")
    reward_model_name_or_path: str | None = flag(None, "For win_rate: a reward model.")
    judge_model_name_or_path: str | None = flag(None, "For win_rate: a chat model's folder, Hub id or MODEL@URL.")
    sentence: list[str] = flag(None, "Sentences whose probability, surprise and attention the report shows.")
    update_model_card: bool = flag(False, "Write the figures into the metadata of each model folder's README.md.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = flag(
        None, "Left out: bfloat16 for a model of over 50M parameters, where the hardware has it."
    )
    device: str | None = flag(None, "Left out: the accelerator if there is one.")
    batch_tokens: int | None = flag(None, "Tokens scored at once. Left out: 1,024 on a CPU, and 8,192 elsewhere.")
    trust_remote_code: bool = flag(False, "Run code that comes with a model.")

    def __post_init__(self) -> None:
        self.model_name_or_path = self.model_name_or_path or [DEFAULT_BASE]
        self.sentence = self.sentence or SENTENCES
        least = {"max_samples": 1, "num_fewshot": 0, "max_length": 2, "stride": 1, "max_new_tokens": 1}
        problems = [
            f"--{name} must be at least {bound}"
            for name, bound in (least | {"batch_tokens": 1}).items()
            if (value := getattr(self, name)) is not None and value < bound
        ]
        if not 0 <= self.typo_rate <= 1:
            problems.append("--typo_rate must be between 0 and 1")
        if self.stride and self.max_length and self.stride > self.max_length:
            problems.append("--stride must not exceed --max_length")
        if self.prompt_template is not None and "{prompt}" not in self.prompt_template:
            problems.append("--prompt_template must hold {prompt}")
        if not all(text.strip() and len(text) <= MAX_SENTENCE_CHARACTERS for text in self.sentence):
            problems.append(f"a --sentence must have 1 to {MAX_SENTENCE_CHARACTERS:,} characters")
        if self.reward_model_name_or_path and self.judge_model_name_or_path:
            problems.append("give --reward_model_name_or_path or --judge_model_name_or_path, not both")
        if self.names and not len(self.names) == len(set(self.names)) == len(self.model_name_or_path):
            problems.append("--names needs a different name for each --model_name_or_path")
        if problems:
            raise ValueError("; ".join(problems))

    @property
    def has_judge(self) -> bool:
        return bool(self.reward_model_name_or_path or self.judge_model_name_or_path)

    def models(self) -> dict[str, str]:
        """By the name that the results show: a Hub id, or as little of a folder's path as tells it from the others."""
        if self.names:
            return dict(zip(self.names, self.model_name_or_path, strict=True))
        paths = [(name, Path(name).expanduser()) for name in self.model_name_or_path]
        parts = [path.resolve().parts if path.is_dir() else (name,) for name, path in paths]
        for depth in range(1, max(map(len, parts)) + 1):
            names = ["/".join(found[-depth:]) for found in parts]
            if len(set(names)) == len(names):
                return dict(zip(names, self.model_name_or_path, strict=True))
        raise ValueError("--model_name_or_path has the same model twice")

    def task_data(self) -> list[tuple[str, list[str] | None]]:
        """Each task's name and data. None is the task's own: the bundled samples, or a benchmark's Hub dataset."""
        usual = ["perplexity"] if self.dataset_name else TASKS_ON_THE_SAMPLES
        items = self.tasks or (["win_rate"] if self.has_judge else usual)
        listed = [part for item in items for part in ([item] if "=" in item else item.split(","))]
        split = [item.partition("=") for item in listed if item.strip()]
        if not split:
            raise ValueError("--tasks is empty")
        if blank := [name for name, equals, data in split if equals and not data.strip()]:
            raise ValueError(f"--tasks {blank[0]}= names no data")
        if self.dataset_name and all(equals for _, equals, _ in split):
            raise ValueError("every task names its own data, so --dataset_name would not be used")
        return [(name.strip(), [data] if equals else self.dataset_name) for name, equals, data in split]
