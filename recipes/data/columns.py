"""Which column of a row holds which part of an example."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal

logger = logging.getLogger(__name__)

Kind = Literal["text", "chat", "preference", "prompt", "question", "labelled"]

FIELD_NAMES = {
    "messages": "messages conversations conversation 对话 對話",
    "prompt": "prompt prompts instruction question questions query problem user human q "
    "问题 問題 问 問 提问 指令 提示词",
    "input": "input context 输入 輸入 上下文",
    "response": "response responses output outputs completion completions answer answers reply replies assistant "
    "solution target a 回答 答案 答 回复 回覆 答复 输出 輸出",
    "chosen": "chosen chosen_response response_chosen preferred",
    "rejected": "rejected rejected_response response_rejected dispreferred",
    "scores": "scores rewards",
    "system": "system system_prompt system_message 系统 系统提示",
    "history": "history 历史",
    "tools": "tools functions",
    "text": "text content document paragraphs 文本 内容 內容 正文",
}
# Labelled data has names of its own, since "question" and "answer" mean something else there.
LABELLED_FIELD_NAMES = {
    "text": "text texts sentence sentence1 sentence_1 text1 text_a premise question question1 review comment content "
    "message prompt 文本 句子 评论 評論 内容 內容",
    "text_pair": "text_pair sentence2 sentence_2 text2 text_b hypothesis question2 passage",
    "label": "label labels class category sentiment target 标签 標籤 类别 類別 分类 分類",
}


def _by_name(field_names: dict[str, str]) -> dict[str, str]:
    return {name: field for field, names in field_names.items() for name in names.split()}


FIELD_OF = _by_name(FIELD_NAMES)
PLAIN_PROMPT_NAMES = ("prompt", "prompts")  # under any other name a prompt is something that a user says

_CONVERSATIONS = [{"messages"}, {"prompt", "response"}, {"input", "response"}, {"chosen"}]
_PROMPTS = [{"messages"}, {"prompt"}, {"input"}, {"chosen", "rejected"}, {"text"}]
# A row can be read as a kind when it has all the fields of one of these sets.
_NEEDS: dict[str, list[set[str]]] = {
    "chat": _CONVERSATIONS,
    "preference": [{"chosen", "rejected"}, {"prompt", "response"}, {"input", "response"}],
    "prompt": _PROMPTS,
    "question": _PROMPTS,
    "labelled": [{"text", "label"}],
    "text": [{"text"}, *_CONVERSATIONS],
}
_EXAMPLE_FLAGS = {
    "chat": "question=COLUMN answer=COLUMN (or messages=COLUMN)",
    "preference": "prompt=COLUMN chosen=COLUMN rejected=COLUMN",
    "prompt": "prompt=COLUMN",
    "question": "prompt=COLUMN answer=COLUMN",
    "labelled": "text=COLUMN label=COLUMN (and text_pair=COLUMN)",
    "text": "text=COLUMN",
}


def fold(name: str) -> str:
    """A name without the differences that nobody means: case, full-width letters, stray spaces, a closing colon."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).strip().strip("\ufeff:").casefold())


class Fields:
    """One row, addressed by field."""

    def __init__(self, row: dict[str, Any], layout: dict[str, list[str]], has_plain_prompt: bool) -> None:
        self._row, self._layout, self.has_plain_prompt = row, layout, has_plain_prompt

    def __contains__(self, field: str) -> bool:
        return field in self._layout

    def __getitem__(self, field: str) -> Any:
        """The field's value, or None. Rival columns are an error only here, since unused ones do no harm."""
        found, value = None, None
        for name in self._layout.get(field, ()):
            candidate = self._row[name]
            if candidate is None or candidate == "" or candidate != candidate:  # pandas writes NaN for a blank
                continue
            if found is not None and candidate != value:
                pair = f" (for a pair, add text_pair={name})" if field == "text" and "label" in self else ""
                raise ValueError(
                    f"both {found!r} and {name!r} could be the {field}; choose one, as in --columns {field}={found}"
                    + pair
                )
            found, value = name, candidate
        return value


class Columns:
    """Recognises the columns that `kind` needs, by their usual names or by the user's FIELD=COLUMN pairs."""

    def __init__(self, kind: Kind, pairs: Sequence[str] | None = None) -> None:
        if kind not in _NEEDS:
            raise ValueError(f"kind must be one of {', '.join(_NEEDS)}, not {kind!r}")
        self.kind = kind
        field_names = LABELLED_FIELD_NAMES if kind == "labelled" else FIELD_NAMES
        self._field_of = _by_name(field_names)
        self._renamed: dict[str, str] = {}  # the user's column -> the usual name that it stands for
        for pair in pairs or ():
            for item in re.split(r"\s*,\s*(?=\w+=)", pair):
                usual, _, column = map(fold, item.partition("="))
                if usual not in self._field_of or not column:
                    raise ValueError(f"--columns {item}: write FIELD=COLUMN, with a field of {', '.join(field_names)}")
                self._renamed[column] = usual
        self._unseen = set(self._renamed)
        self._noted: set[str] = set()
        self._known: dict[tuple[str, ...], tuple[dict[str, list[str]], bool]] = {}

    def layout(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Field -> the columns that may hold it. A column that the user named has no rivals."""
        usual: dict[str, list[str]] = {}
        named: dict[str, list[str]] = {}
        for name in names:
            if (folded := fold(name)) in self._renamed:
                named.setdefault(self._field_of[self._renamed[folded]], []).append(name)
            elif folded in self._field_of:
                usual.setdefault(self._field_of[folded], []).append(name)
        return usual | named

    def can_read(self, names: Iterable[str]) -> bool:
        return (names := tuple(names)) in self._known or self._is_enough(self.layout(names))

    def fields(self, row: dict[str, Any]) -> Fields:
        if (names := tuple(row)) not in self._known:
            if not self._is_enough(layout := self.layout(names)):
                raise ValueError(self.describe_unknown(names))
            if len(self._known) > 1000:  # keys that differ in every row must not fill memory
                self._known.clear()
            prompts = [self._renamed.get(fold(name), fold(name)) for name in layout.get("prompt", ())]
            self._known[names] = layout, any(name in PLAIN_PROMPT_NAMES for name in prompts)
            self._unseen -= set(map(fold, names))
            self._note_unknown(names, layout)
        return Fields(row, *self._known[names])

    def describe_unknown(self, names: Iterable[str]) -> str:
        found = ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
        return (
            f"cannot read {self.kind} data from the columns found ({found}). "
            f"Say which is which with --columns {_EXAMPLE_FLAGS[self.kind]}"
        )

    def check_all_found(self) -> None:
        if self._unseen:
            raise ValueError(f"--columns names {', '.join(map(repr, sorted(self._unseen)))}, which no row has")

    def _note_unknown(self, names: Iterable[str], layout: dict[str, list[str]]) -> None:
        """One of them may be part of the prompt under an unusual name."""
        known = self._noted.union(*layout.values())
        unknown = [name for name in names if name.strip() and name not in known]
        if unknown and len(self._noted) < 30:
            self._noted.update(unknown)
            logger.info("Columns that are not used: %s (--columns can give one a part).", ", ".join(unknown[:30]))

    def _is_enough(self, layout: dict[str, list[str]]) -> bool:
        return any(needed <= layout.keys() for needed in _NEEDS[self.kind])
