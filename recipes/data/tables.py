"""CSV, TSV and spreadsheets as rows. Every cell stays text, so `007`, `null` and `NA` mean what they say."""

import csv
import datetime
import logging
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, islice, zip_longest
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from inkgpt.recipes.data.columns import Columns
from inkgpt.recipes.data.text_files import MAX_RECORD_CHARACTERS, TOO_LONG, File, Rows, format_of, read_lines

logger = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 30
MAX_WORKBOOK_BYTES = 500_000_000  # unpacked; a sheet is held in memory whole
MAX_SHEET_CELLS = 10_000_000
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>')


def read_delimited(file: File, columns: Columns) -> Rows:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = read_lines(file)
    top = list(islice(lines, HEADER_SEARCH_ROWS))
    if not any(line.strip() for line in top):
        return
    # The delimiter is the one that reveals a known header: sniffing by frequency goes wrong on prose.
    delimiters = "\t,;|" if format_of(file.name) == ".tsv" else ",;\t|"
    candidates = [
        (index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for index, line in enumerate(top)
        for delimiter in delimiters
    ]
    start, delimiter, header = candidates[_likeliest_header([cells for *_, cells in candidates], columns)]
    if not columns.can_read(header):
        raise ValueError(f"{file.name}, line {start + 1}: {columns.describe_unknown(header)}")
    _note_title(top[:start], file.name)
    spaced = f"{delimiter} " in top[start]  # typed by hand, with a space after each comma
    reader = csv.reader(chain(top[start + 1 :], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)

    def located_rows() -> Iterator[tuple[str, list[str]]]:
        line = start + 2
        try:
            for cells in reader:
                yield f"{file.name}, line {line}", cells
                line = start + 2 + reader.line_num
        except csv.Error as error:
            cause = TOO_LONG if "field limit" in str(error) else f"broken quoting ({error})"
            advice = 'A cell that starts with " must end with one, and have each " inside it doubled'
            raise ValueError(f"{file.name}, line {line}: {cause}. {advice}") from error

    yield from _under_header(header, located_rows(), columns)


def read_workbook(file: File, columns: Columns) -> Rows:
    """The rows of every visible sheet that has a known header."""
    unread, any_read = [], False
    for sheet, rows in _visible_sheets(file):
        top = [[_cell_text(cell) for cell in row] for row in rows[:HEADER_SEARCH_ROWS]]
        start = _likeliest_header(top, columns)
        if not columns.can_read(header := top[start]):
            unread.append(f"{file.name}, sheet {sheet}: {columns.describe_unknown(header)}")
            continue
        any_read = True
        _note_title([" ".join(row) for row in top[:start]], file.name)
        body = _sheet_body(rows, start, _used_positions(header, columns), f"{file.name}, sheet {sheet}")
        yield from _under_header(header, body, columns)
    if unread and not any_read:
        raise ValueError(unread[0])
    for reason in unread:
        logger.warning("Left out %s", reason)


def _visible_sheets(file: File) -> Iterator[tuple[str, list[list[Any]]]]:
    try:
        with file.open() as stream:
            _check_workbook_size(stream, file.name)
            workbook = CalamineWorkbook.from_filelike(stream)
        for sheet in workbook.sheets_metadata:
            if sheet.visible != SheetVisibleEnum.Visible:
                logger.warning("Left out %s, sheet %s: it is hidden", file.name, sheet.name)
                continue
            cells = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
            if rows := cells.to_python(skip_empty_area=False, preserve_errors=True):
                yield sheet.name, rows
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{file.name} cannot be opened as a spreadsheet: {error}") from error


def _check_workbook_size(stream: IO[bytes], name: str) -> None:
    """calamine holds the whole rectangle up to a sheet's furthest value, and aborts the process if it does not fit."""
    members = (archive := zipfile.ZipFile(stream)).infolist() if zipfile.is_zipfile(stream) else []
    if max(stream.seek(0, os.SEEK_END), sum(member.file_size for member in members)) > MAX_WORKBOOK_BYTES:
        raise ValueError(f"{name} unpacks to more than the limit of {MAX_WORKBOOK_BYTES:,} bytes; save it as CSV")
    for member in (member for member in members if member.filename.startswith("xl/worksheets/")):
        height, letters = 0, b"A"
        for cell in _FILLED_CELL.finditer(archive.read(member)):
            height, letters = max(height, int(cell[2])), max(letters, cell[1], key=lambda x: (len(x), x))
        width = reduce(lambda number, letter: number * 26 + letter - ord("A") + 1, letters, 0)
        if height * width > MAX_SHEET_CELLS:
            raise ValueError(
                f"{name} has values as far as row {height:,} and column {letters.decode()}, which is more than the "
                f"limit of {MAX_SHEET_CELLS:,} cells. Delete the stray ones, or save it as CSV"
            )
    stream.seek(0)


def _sheet_body(rows: list[list[Any]], start: int, used: list[int], place: str) -> Iterator[tuple[str, list[str]]]:
    typed = []
    for number, row in enumerate(rows[start + 1 :], start + 2):
        for cell in (row[position] for position in used):
            if isinstance(cell, CellError):
                raise ValueError(f"{place}, row {number}: a cell holds the error {cell.value}")
            if not isinstance(cell, str):
                typed.append(f"row {number}: {_cell_text(cell)}")
        yield f"{place}, row {number}", [_cell_text(cell) for cell in row]
    if typed:
        logger.warning(
            "%s: %d cells hold numbers or dates, read without their display format (%s). Format them as Text to "
            "keep a spelling such as 007 or 50%%.",
            *(place, len(typed), "; ".join(typed[:3])),
        )


def _cell_text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"  # the digits that a spreadsheet keeps: 42, not 42.0
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell).replace("\r\n", "\n")


def _likeliest_header(rows: list[list[str]], columns: Columns) -> int:
    """The first row with the most known names. If none can be read, the first of the widest, to show the user."""

    def rank(index: int) -> tuple[bool, int]:
        if columns.can_read(rows[index]):
            return True, len(columns.layout(rows[index]))
        return False, sum(bool(cell.strip()) for cell in rows[index])

    return max(range(len(rows)), key=rank)


def _note_title(lines: list[str], name: str) -> None:
    if title := " ".join(" ".join(lines).split()):
        logger.info("%s: left out what stands above the header: %r", name, title[:100])


def _used_positions(header: list[str], columns: Columns) -> list[int]:
    used = set(chain.from_iterable(columns.layout(header).values()))
    return [position for position, name in enumerate(header) if name in used]


def _under_header(header: list[str], rows: Iterable[tuple[str, list[str]]], columns: Columns) -> Rows:
    used = _used_positions(header, columns)
    names = [header[position] for position in used]
    for origin, cells in rows:
        if not any(cell.strip() for cell in cells) or [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            continue  # a blank row, or the header again where files were joined
        if len(set(names)) < len(names):
            raise ValueError(f"{origin}: two columns are named {max(names, key=names.count)!r}; rename one")
        if len(cells) <= used[-1] or any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{origin}: {len(cells)} cells under a header of {len(header)}. "
                "A cell that holds the delimiter or a line break must be in double quotes"
            )
        yield origin, dict(zip_longest(header, cells[: len(header)]))
