"""A file as a stream of text, and plain text as rows."""

import bz2
import gzip
import io
import logging
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
import webencodings

logger = logging.getLogger(__name__)

MAX_RECORD_CHARACTERS = 10_000_000
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"
CHUNK_BYTES = 1 << 20
DOCUMENT_END = "<|endoftext|>"
DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

Rows = Iterator[tuple[str, dict[str, Any]]]  # each row with its origin, such as "chats.jsonl, line 12"


@dataclass(frozen=True)
class File:
    name: str  # as messages show it
    location: Path | str  # a string is the hf:// address of a file on the Hub
    encoding: str  # of its text, unless a byte-order mark says otherwise

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.location.open("rb") if isinstance(self.location, Path) else fsspec.open(self.location) as stream:
            decompress = DECOMPRESSORS.get(Path(self.name).suffix.lower(), nullcontext)
            with decompress(stream) as unpacked:
                yield unpacked


def format_of(name: str) -> str:
    """Gives ".jsonl" for both "chats.jsonl" and "CHATS.JSONL.GZ"."""
    path = Path(name.lower())
    return (path.with_suffix("") if path.suffix in DECOMPRESSORS else path).suffix


def read_chunks(file: File) -> Iterator[str]:
    """The file's text in pieces, with every kind of line end as "\\n"."""
    if webencodings.lookup(file.encoding) is None:
        raise ValueError(f"--encoding {file.encoding} is not known; try gbk, gb18030, big5, utf-16 or windows-1252")
    decoder = webencodings.IncrementalDecoder(file.encoding, errors="strict")
    line_ends = io.IncrementalNewlineDecoder(decoder, translate=True)
    line, finished = 1, False
    with file.open() as stream:
        while not finished:
            try:
                finished = not (block := stream.read(CHUNK_BYTES))
                text = line_ends.decode(block, final=finished)
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
                raise ValueError(
                    f"{file.name}, line {line}: this is not {decoder.encoding.name} text. Save the file as UTF-8, or "
                    "name its encoding: --encoding gbk for Chinese Windows, --encoding windows-1252 for Western"
                ) from error
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                raise ValueError(f"{file.name} is damaged or cut short: {error}") from error
            if (nul := text.find("\0")) >= 0:
                line += text.count("\n", 0, nul)
                raise ValueError(
                    f"{file.name}, line {line}: a NUL character. The file is binary, UTF-32, or UTF-16 without a "
                    "byte-order mark (--encoding utf-16); save it as UTF-8"
                )
            line += text.count("\n")
            yield text


def read_lines(file: File, *, cut_long: bool = False) -> Iterator[str]:
    """Lines with their ends. Only a line feed ends one: `str.splitlines` would also cut at U+2028 and form feeds.

    With `cut_long`, a line past the limit comes in pieces, cut before a space if there is one near.
    """
    count, unfinished = 0, ""
    for chunk in read_chunks(file):
        lines = (unfinished + chunk).split("\n")
        while cut_long and len(lines[0]) > MAX_RECORD_CHARACTERS:
            space = lines[0].rfind(" ", MAX_RECORD_CHARACTERS // 2, MAX_RECORD_CHARACTERS)
            end = space if space > 0 else MAX_RECORD_CHARACTERS
            yield lines[0][:end]
            lines[0] = lines[0][end:]
        if len(lines[0]) > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{file.name}, line {count + 1}: {TOO_LONG}")
        unfinished = lines.pop()
        count += len(lines)
        yield from (line + "\n" for line in lines)
    if unfinished:
        yield unfinished


def read_prompt_lines(file: File) -> Rows:
    for number, line in enumerate(read_lines(file), 1):
        if prompt := line.lstrip("\ufeff").strip():
            yield f"{file.name}, line {number}", {"prompt": prompt}


def read_documents(file: File) -> Rows:
    """The text between `<|endoftext|>` lines; without any, the whole file."""
    lines: list[str] = []
    index = first = size = 0

    def finished_document() -> Rows:
        if (text := "".join(lines).strip("\n")).strip():
            yield f"{file.name}, line {first + 1}", {"text": text}

    for line in read_lines(file, cut_long=True):
        if line.strip() == DOCUMENT_END:
            yield from finished_document()
            index += 1
            lines, first, size = [], index, 0
            continue
        if size + len(line) > MAX_RECORD_CHARACTERS:
            logger.info("%s, line %d: a very long document continues as a new one", file.name, index + 1)
            yield from finished_document()
            lines, first, size = [], index, 0
        lines.append(line)
        size += len(line)
        index += line.endswith("\n")
    yield from finished_document()
