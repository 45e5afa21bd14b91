"""Tasks whose replies are compared with given texts."""

from pathlib import Path

from inkgpt.modeling.inference.engine import Prompt
from inkgpt.recipes.data.columns import FIELD_NAMES, Fields
from inkgpt.recipes.data.messages import UnusableRow, as_messages, as_text
from inkgpt.recipes.data.tables import HEADER_SEARCH_ROWS
from inkgpt.recipes.evaluation.language import is_chinese, may_be_english
from inkgpt.recipes.evaluation.parallel_text import is_tab_separated, pairs_of, tab_separated
from inkgpt.recipes.evaluation.subject import Subject
from inkgpt.recipes.evaluation.task import Outcome, Task
from inkgpt.recipes.evaluation.task_data import TaskColumns, read_rows, require_data, sample
from inkgpt.recipes.evaluation.text_metrics import METRICS

Example = tuple[Prompt, list[str]]
NAMES = {
    "prompt": f"{FIELD_NAMES['prompt']} source src 原文",
    "context": f"{FIELD_NAMES['input']} passage knowledge",
    "reference": f"{FIELD_NAMES['response']} references right_answer translation tgt 译文 参考答案",
    "messages": FIELD_NAMES["messages"],
}
NEEDS = [{"prompt", "reference"}, {"context", "reference"}, {"messages"}]


class Generation(Task):
    flags = ("prompt_template",)

    def read(self, data: list[str] | None) -> None:
        examples = self.examples(require_data(self.name, data))
        template = self.args.prompt_template or self.usual_template(examples)
        examples = sample(examples, self.args.max_samples)
        self.prompts = [template.replace("{prompt}", text) if isinstance(text, str) else text for text, _ in examples]
        self.references = [references for _, references in examples]

    def examples(self, data: list[str]) -> list[Example]:
        rows, self.description = read_rows(data, TaskColumns(NAMES, NEEDS, self.args.columns), parse_example, self.args)
        return list(rows.values())

    def usual_template(self, examples: list[Example]) -> str:
        return "{prompt}"

    def measure(self, subject: Subject) -> Outcome:
        replies = [reply.strip() for reply in self.replies(subject)[0]]
        if not subject.tokenizer.chat_template and not any("\n" in text for texts in self.references for text in texts):
            replies = [reply.partition("\n")[0] for reply in replies]  # a base model does not know when to stop
        figures = {
            name: found for metric in METRICS.values() for name, found in metric(replies, self.references).items()
        }
        return Outcome(figures, {self.name: figures["chrf"].value / 100}, replies)


class Translation(Generation):
    """Also reads the usual form of parallel text: a sentence, a tab and its translation, with no header."""

    def examples(self, data: list[str]) -> list[Example]:
        paths = [Path(name).expanduser() for name in data]
        if self.args.columns or not all(path.is_file() and is_tab_separated(path.name) for path in paths):
            return super().examples(data)
        tables, columns = [tab_separated(path, self.args.encoding) for path in paths], TaskColumns(NAMES, NEEDS, None)
        if any(columns.can_read(cells) for rows in tables for cells in list(rows.values())[:HEADER_SEARCH_ROWS]):
            return super().examples(data)
        self.description = ", ".join(path.name for path in paths)
        pairs = (pair for rows in tables for pair in pairs_of(rows, self.args.max_skipped_fraction))
        return [(source, [target]) for source, target in pairs]

    def usual_template(self, examples: list[Example]) -> str:
        sources, targets = "".join(str(source) for source, _ in examples), "".join(texts[0] for _, texts in examples)
        if is_chinese(targets):
            return "Translate into Chinese: {prompt}\nChinese:"
        if is_chinese(sources) and may_be_english(targets):
            return "Translate into English: {prompt}\nEnglish:"
        raise ValueError('name the language, as in --prompt_template "Translate into German: {prompt}"')


def parse_example(fields: Fields) -> Example:
    prompt: Prompt
    if fields["messages"] is not None:
        messages = as_messages(fields["messages"])
        answered = bool(messages) and messages[-1]["role"] == "assistant"
        prompt, wanted = (messages[:-1], messages[-1]["content"]) if answered else (messages, fields["reference"])
    else:
        parts = (as_text(fields[name], name).strip() for name in ("context", "prompt"))
        prompt, wanted = "\n\n".join(filter(None, parts)), fields["reference"]
    references = [as_text(text, "reference").strip() for text in (wanted if isinstance(wanted, list) else [wanted])]
    if not prompt or not any(references):
        raise UnusableRow("the prompt or its reference is empty")
    return prompt, list(filter(None, references))
