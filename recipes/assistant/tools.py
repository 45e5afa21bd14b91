"""A bounded loop in which a model calls the user's Python functions. What it writes is parsed as JSON, never run."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from inkgpt.recipes.assistant.models import ChatModel
from inkgpt.recipes.assistant.strategies import Answer, Strategy, require_counts
from inkgpt.recipes.assistant.templates import Conversation, fill, turn, user_language

# The form that Qwen and SmolLM2 were trained on. In the text of a message it needs no support from a chat template.
CALL = re.compile(r"<tool_call>\s*(.*?)\s*(?:</tool_call>|$)", re.DOTALL)
LONGEST_RESULT = 2000  # characters


@dataclass
class UseTools(Strategy):
    """A function is described to the model by its name, signature and docstring. Treat its arguments as a user's."""

    functions: Sequence[Callable[..., Any]]
    max_calls: int = 8

    def __post_init__(self) -> None:
        require_counts(functions=len(self.functions), calls=self.max_calls)
        self.by_name = {getattr(function, "__name__", ""): function for function in self.functions}
        if len(self.by_name) < len(self.functions) or not all(name.isidentifier() for name in self.by_name):
            raise ValueError("each tool must be a function with a name of its own")
        self.signatures = {name: signature_of(function) for name, function in self.by_name.items()}

    def run(self, model: ChatModel, questions: list[Conversation], sampling: dict[str, Any]) -> list[Answer]:
        chats = {number: self.with_tools(question) for number, question in enumerate(questions)}
        traces: list[list[str]] = [[] for _ in questions]
        answers = {}
        while chats:
            for number, reply in zip(list(chats), model.generate(list(chats.values()), **sampling), strict=True):
                trace, language = traces[number], user_language(questions[number])
                calls = list(CALL.finditer(reply))[: self.max_calls - len(trace)]
                if not calls:
                    answers[number] = Answer(CALL.sub("", reply).strip(), tuple(trace))
                    del chats[number]
                    continue
                results = []
                for call in (one for found in calls for one in listed(found[1])):
                    if len(trace) < self.max_calls:
                        results.append(fill("tool_result", language, result=(result := self.result_of(call))))
                        trace.append(f"{json.dumps(call, ensure_ascii=False)} → {result}")
                results += [fill("no_more_tools", language)] if len(trace) == self.max_calls else []
                # Whatever follows the calls was written without their results.
                chats[number] += [turn("assistant", reply[: calls[-1].end()]), turn("user", "\n".join(results))]
        return [answers[number] for number in range(len(questions))]

    def with_tools(self, question: Conversation) -> Conversation:
        described = (
            f"- {name}{self.signatures[name]}: {inspect.getdoc(one) or ''}" for name, one in self.by_name.items()
        )
        offer = fill("tools", user_language(question), tools="\n".join(described))
        if question[0]["role"] == "system":
            return [turn("system", f"{question[0]['content']}\n\n{offer}"), *question[1:]]
        return [turn("system", offer), *question]

    def result_of(self, call: Any) -> str:
        """A fault goes back to the model as the result, so that it can try again."""
        name, arguments = (call.get("name"), call.get("arguments", {})) if isinstance(call, dict) else (None, None)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            return 'error: a call is JSON of the form {"name": ..., "arguments": {...}}'
        if name not in self.by_name:
            return f"error: the functions are {', '.join(self.by_name)}"
        try:
            bound = bind(self.signatures[name], arguments)
            result = json.dumps(self.by_name[name](*bound.args, **bound.kwargs), ensure_ascii=False, default=str)
        except Exception as error:
            result = f"error: {type(error).__name__}: {error}"
        return result if len(result) <= LONGEST_RESULT else result[:LONGEST_RESULT] + "…"


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if inspect.iscoroutinefunction(function):
        raise ValueError(f"the tool {function.__name__} is async; wrap it in a function that calls asyncio.run")
    try:
        return inspect.signature(function, eval_str=True)
    except NameError as error:  # such as a type imported under TYPE_CHECKING
        raise ValueError(f"the annotations of the tool {function.__name__} cannot be read: {error}") from error


def listed(text: str) -> list[Any]:
    try:
        calls = json.loads(text)
    except (ValueError, RecursionError):
        return [text]
    return calls if isinstance(calls, list) and calls else [calls]


def bind(signature: inspect.Signature, arguments: dict[str, Any]) -> inspect.BoundArguments:
    bound = signature.bind(**arguments)
    for name, value in arguments.items():
        if (parameter := signature.parameters.get(name)) and not fits(value, parameter.annotation):
            raise TypeError(f"{name} must be {inspect.formatannotation(parameter.annotation)}")
    return bound


def fits(value: Any, annotation: Any) -> bool:
    """Whether a JSON value has the annotated type. Types that JSON lacks are left to the function."""
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Union, UnionType):
        return any(fits(value, part) for part in parts)
    if kind is Literal:
        return value in parts
    if kind is list and parts and isinstance(value, list):
        return all(fits(item, parts[0]) for item in value)
    if kind is float:
        return type(value) in (int, float)
    return type(value) is kind or kind not in (str, int, bool, list, dict, type(None))
