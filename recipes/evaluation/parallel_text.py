"""The usual form of parallel text: on each line a sentence, a tab and its translation."""

import csv
import logging
from pathlib import Path

from inkgpt.recipes.data import report_skipped
from inkgpt.recipes.data.columns import fold
from inkgpt.recipes.data.text_files import File, format_of, read_lines

logger = logging.getLogger(__name__)

TARGETS = {"target", "tgt", "translation", "reference", "译文"}
LANGUAGES = {"en", "zh", "de", "fr", "es", "english", "chinese", "german", "french", "spanish"}
HEADINGS = TARGETS | LANGUAGES | {"source", "src", "原文", "英文", "中文", "英语", "汉语"}

Pair = tuple[str, str]


def is_tab_separated(name: str) -> bool:
    return format_of(name) in (".tsv", ".txt")


def pairs_of(rows: dict[str, list[str]], max_skipped_fraction: float) -> list[Pair]:
    """The first two columns, unless a header of languages, or of `source` and `target`, names two others."""
    places, pairs, skipped = [0, 1], {}, []
    for origin, cells in rows.items():
        headings = [place for place, cell in enumerate(cells) if fold(cell) in HEADINGS]
        if len(headings) > 1:  # files that were joined have several
            places = sorted(headings[:2], key=lambda place: fold(cells[place]) in TARGETS)
        elif len(cells) <= max(places) or not all(cells[place] for place in places):
            skipped.append(f"{origin}: it needs a text, a tab and a translation")
        else:
            pairs[origin] = cells[places[0]], cells[places[1]]
    report_skipped(skipped, len(skipped) + len(pairs), max_skipped_fraction)
    origin, first = next(iter(pairs.items()))
    for side, place in enumerate(places):
        if sum(pair[side].isdigit() for pair in pairs.values()) > len(pairs) / 2:
            raise ValueError(
                f"{origin} and on: column {place + 1} holds numbers, not sentences. Remove it, or add a header that "
                "names two columns `source` and `target`"
            )
    logger.info("%s: the first pair is %.60r and its translation %.60r.", origin, *first)
    return list(pairs.values())


def tab_separated(path: Path, encoding: str) -> dict[str, list[str]]:
    """The cells of each row that is not blank, by its origin."""
    lines = [line.lstrip("\ufeff") for line in read_lines(File(path.name, path, encoding))]
    rows = spreadsheet_rows(lines) or {number: line.split("\t") for number, line in enumerate(lines, 1)}
    stripped = {f"{path.name}, line {number}": [cell.strip() for cell in cells] for number, cells in rows.items()}
    if not (filled := {origin: cells for origin, cells in stripped.items() if any(cells)}):
        raise ValueError(f"{path.name} has no sentences")
    return filled


def spreadsheet_rows(lines: list[str]) -> dict[int, list[str]] | None:
    """None where the quotes are not a spreadsheet's but speech, which may open and close on different lines."""
    reader = csv.reader(lines, csv.excel_tab, strict=True)
    try:
        rows = [(reader.line_num, cells) for cells in reader]
    except csv.Error:
        return None
    return None if any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells) else dict(rows)
