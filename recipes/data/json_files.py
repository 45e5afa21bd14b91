"""JSON and JSON Lines as rows, in bounded memory and with line numbers, whichever of the two a file really holds."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from inkgpt.recipes.data.columns import Columns
from inkgpt.recipes.data.text_files import MAX_RECORD_CHARACTERS, TOO_LONG, File, Rows, read_chunks

MAX_DEPTH = 64
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"
LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_BLANK = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte-order marks
_DECODER = json.JSONDecoder(parse_float=Decimal)  # so that an answer of 1.10 stays "1.10"


def parse_json(text: str, what: str) -> Any:
    """The value of a cell or a field that holds JSON."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from error
    except RecursionError as error:
        raise ValueError(TOO_DEEP) from error
    if _is_too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def read_json(file: File, columns: Columns) -> Rows:
    for line, value in _Scanner(read_chunks(file), file.name).records():
        origin = f"{file.name}, line {line}"
        if isinstance(value, dict) and not columns.can_read(value):
            lists = [item for item in value.values() if isinstance(item, list) and item]
            if len(lists) == 1 and _is_list_of_rows(lists[0], columns):  # {"version": 1, "data": [...]}
                for number, row in enumerate(lists[0], 1):
                    yield f"{file.name}, record {number}", _as_row(row, f"{file.name}, record {number}")
                continue
        yield origin, _as_row(value, origin)


def _is_list_of_rows(values: list[Any], columns: Columns) -> bool:
    return isinstance(values[0], dict) and "role" not in values[0] and columns.can_read(values[0])


def _as_row(value: Any, origin: str) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        return {"messages": value}
    if isinstance(value, str):
        return {"text": value}
    raise ValueError(f"{origin}: expected a record in braces, found {json.dumps(value, default=float)}")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


class _Scanner:
    """Takes one value at a time from a window onto the text. The standard library does the parsing."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.chunks, self.name = chunks, name
        self.text, self.position, self.line = "", 0, 1

    def records(self) -> Iterator[tuple[int, Any]]:
        """Top-level values with the lines they start on, a list of records being opened up."""
        while first := self._peek():
            if first == "[" and not self._at_conversation():
                yield from self._list_items()
            else:
                yield self.line, self._value()

    def _at_conversation(self) -> bool:
        if len(self.text) - self.position < 100:
            self._read_more()
        if not LIST_OF_MESSAGES.match(self.text, self.position):
            return False
        first_item = self.text[self.position : self.text.find("}", self.position)]
        return '"role"' in first_item or '"from"' in first_item

    def _list_items(self) -> Iterator[tuple[int, Any]]:
        self.position += 1
        while (following := self._peek()) != "]":
            if not following:
                raise self._error("the file ends inside a list; is it cut short?")
            yield self.line, self._value()
            if (following := self._peek()) == ",":
                self.position += 1
            elif following not in ("]", ""):
                raise self._error("not valid JSON: expected a comma before this record")
        self.position += 1

    def _peek(self) -> str:
        """Move to the next character that is not blank and return it, or "" at the end of the file."""
        while True:
            self._move_to(_BLANK.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                # The window may end inside a string, or within a few characters of a literal's or an escape's start.
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if unfinished and len(self.text) - self.position > MAX_RECORD_CHARACTERS:
                    raise self._error(TOO_LONG) from None
                if not (unfinished and self._read_more()):
                    line = self.line + self.text.count("\n", self.position, error.pos)
                    place = f"column {error.colno}" if line == self.line else f"line {line}"
                    raise self._error(f"not valid JSON: {error.msg.removesuffix(' at')} at {place}") from None
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except ValueError as error:  # an integer of thousands of digits
                raise self._error(str(error)) from None
        if end - self.position > MAX_RECORD_CHARACTERS:
            raise self._error(TOO_LONG)
        brackets = self.text.count("{", self.position, end) + self.text.count("[", self.position, end)
        if brackets > MAX_DEPTH and _is_too_deep(value):
            raise self._error(TOO_DEEP)
        self._move_to(end)
        return value

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        chunk = next(self.chunks, None)
        if chunk is not None:
            self.text, self.position = self.text[self.position :] + chunk, 0
        return chunk is not None

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"{self.name}, line {self.line}: {cause}")
