"""Check everything, then put each model through every task."""

import gc
import logging
import time
from importlib import import_module
from pathlib import Path

import torch
from transformers import AutoConfig

from inkgpt.modeling.loading import checked_name, load_tokenizer
from inkgpt.recipes.evaluation.arguments import TASKS, EvalArguments
from inkgpt.recipes.evaluation.inspection import inspect
from inkgpt.recipes.evaluation.results import ModelResults, Results, set_aside_earlier
from inkgpt.recipes.evaluation.subject import Subject
from inkgpt.recipes.evaluation.task import Task
from inkgpt.recipes.extras import require_extra

logger = logging.getLogger(__name__)

RECORDED = ("max_samples", "num_fewshot", "typo_rate", "stride", "max_new_tokens", "prompt_template")
FLAGS_OF_SOME_TASKS = {
    "num_fewshot": "multiple_choice and benchmarks",
    "typo_rate": "multiple_choice and benchmarks",
    "prompt_template": "generation and translation",
    "stride": "perplexity",
}


def evaluate_models(args: EvalArguments) -> Results:
    """The JSON files are written after every task, so a run that is cut short keeps what it had found."""
    models, folder = args.models(), Path(args.output_dir).expanduser()
    for source in models.values():
        check_model(source, args.trust_remote_code)
    tasks = open_tasks(args)
    folder.mkdir(parents=True, exist_ok=True)
    results = Results(
        tasks, {name: value for name in RECORDED if (value := getattr(args, name)) is not None}, len(models)
    )
    for name, source in models.items():
        subject = Subject.load(
            source,
            dtype=args.dtype and getattr(torch, args.dtype),
            device=args.device,
            trust_remote_code=args.trust_remote_code,
            max_length=args.max_length,
            batch_tokens=args.batch_tokens,
        )
        logger.info("%s on %s", name, subject.engine.precision)
        if not results.models:
            set_aside_earlier(folder)
        found = results.models[name] = ModelResults(str(subject.engine.precision), subject.max_length)
        found.sentences = {sentence: inspect(subject, sentence) for sentence in args.sentence}
        for task in tasks:
            started = time.perf_counter()
            found.outcomes[task.name] = task.measure(subject)
            logger.info("%s: %s took %.1f s.", name, task.name, time.perf_counter() - started)
            results.save(folder)
        del subject
        gc.collect()  # one model in memory at a time
    for task in tasks:
        task.compare([model.outcomes[task.name] for model in results.models.values()])
    results.save(folder)
    return results


def check_model(source: str, trust_remote_code: bool) -> None:
    """A mistake in the last model's name must not wait for the first model's results."""
    config = AutoConfig.from_pretrained(checked_name(source), trust_remote_code=trust_remote_code)
    if any(kind.endswith("Classification") for kind in config.architectures or []):
        raise ValueError(f"{source} is not a language model but a {config.architectures[0]}, such as a reward model")
    if config.is_encoder_decoder or any(kind.endswith("MaskedLM") for kind in config.architectures or []):
        # A BERT would load, and read the tokens that it is asked to predict.
        raise ValueError(f"{source} is a {config.model_type} model, and eval takes only left-to-right language models")
    load_tokenizer(source, trust_remote_code)


def open_tasks(args: EvalArguments) -> list[Task]:
    asked = args.task_data()
    if args.has_judge and "win_rate" not in dict(asked):
        raise ValueError("a reward model or a judge is used only by win_rate; add it to --tasks")
    tasks = [open_task(name, data, args) for name, data in asked]
    check_flags_are_used(tasks, args)
    names = [task.name for task in tasks]
    for task in tasks:
        if names.count(task.name) > 1:  # one task on two files, such as an English and a Chinese text
            task.name = f"{task.name}:{task.description}"
    if len({task.name for task in tasks}) < len(tasks):
        raise ValueError("--tasks has one task twice, on data of the same name")
    return tasks


def check_flags_are_used(tasks: list[Task], args: EvalArguments) -> None:
    """Or the report would list, say, --num_fewshot 5 under figures that had no examples."""
    for name, users in FLAGS_OF_SOME_TASKS.items():
        if getattr(args, name) and not any(name in task.flags for task in tasks):
            raise ValueError(f"--{name} is used only by {users}, and not by these --tasks")


def open_task(name: str, data: list[str] | None, args: EvalArguments) -> Task:
    module, kind, needs = TASKS.get(name, ("benchmark", "Benchmark", ("lm_eval",)))
    require_extra("eval", *needs)
    return getattr(import_module(f"inkgpt.recipes.evaluation.{module}"), kind)(name, data, args)
