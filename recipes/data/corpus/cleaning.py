"""Remove what no reader sees."""

import re
import unicodedata

_LINE_ENDS = re.compile("\r\n|[\r\v\f\x85\u2028\u2029]")
_TERMINAL_COLOURS = re.compile(r"\x1b\[[\d;]*m")
# Control characters, soft hyphens, zero-width spaces and byte-order marks. Joiners stay: emoji and Persian need them.
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\xad\u200b\u2060\ufeff]")
_BLANK_LINES = re.compile("\n\n\n\n+")


def clean(text: str) -> str:
    """Indentation, full-width punctuation and traditional characters stay as written."""
    text = _INVISIBLE.sub("", _LINE_ENDS.sub("\n", _TERMINAL_COLOURS.sub("", text)))
    text = "\n".join(line.rstrip() for line in unicodedata.normalize("NFC", text).split("\n"))
    return _BLANK_LINES.sub("\n\n\n", text).strip("\n")
