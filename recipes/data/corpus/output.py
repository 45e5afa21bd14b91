"""The corpus, and the account of what each step removed."""

import json
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from inkgpt.recipes.data.corpus.screening import EXCERPT_CHARACTERS, KEPT, STEPS
from inkgpt.recipes.data.corpus.selection import Verdicts
from inkgpt.recipes.data.spool import Indices
from inkgpt.recipes.data.texts import Texts

EXAMPLES = 3
ROW_GROUP_BYTES = 16_000_000


class Output:
    def __init__(self, sources: list[Texts], screened: pa.Table, verdicts: Verdicts, written: Indices) -> None:
        self.sources, self.verdicts, self.written = sources, verdicts, written
        self.cleaned = np.flatnonzero(screened["is_cleaned"].to_numpy())
        self.cut_bytes = screened["cut_bytes"].to_numpy()
        # Table.take would join all the text in memory first.
        self._batches = screened.to_batches()
        self._starts = list(accumulate(map(len, self._batches), initial=0))

    def write(self, folder: Path) -> None:
        """The reader takes none of the other files for data, so the folder is a --dataset_name."""
        schema = pa.schema({"text": pa.string()})
        groups = np.cumsum(self.verdicts.sizes[self.written]) // ROW_GROUP_BYTES
        with pq.ParquetWriter(folder / "corpus.parquet", schema, use_dictionary=False) as writer:
            for rows in np.split(self.written, np.flatnonzero(np.diff(groups)) + 1):
                writer.write_table(pa.table({"text": [self._cell("text", row) for row in rows]}, schema))
        with (folder / "removed.log").open("w", encoding="utf-8") as log:
            for step, rows in self._removed().items():
                log.writelines(f"{step}\t{self._place(row)}\n" for row in rows)
        results = json.dumps(self.results(), indent=2, ensure_ascii=False)
        (folder / "all_results.json").write_text(results + "\n", encoding="utf-8")
        (folder / "README.md").write_text(f"# Corpus\n\n{self.summary()}\n{self._examples()}", encoding="utf-8")

    def results(self) -> dict[str, Any]:
        steps = {step: self._amount(rows) for step, rows in self._removed().items()}
        steps["overlap_cut"]["bytes"] = int(self.cut_bytes.sum())
        sources = [
            {
                "name": texts.description,
                "read": {"documents": len(texts.rows), "bytes": texts.size},
                "kept": self._amount(np.flatnonzero((self.verdicts.sources == index) & (self.verdicts.steps == KEPT))),
                "written": self._amount(self.written[self.verdicts.sources[self.written] == index]),
            }
            for index, texts in enumerate(self.sources)
        ]
        read = {"documents": len(self.verdicts.steps), "bytes": sum(texts.size for texts in self.sources)}
        lost = read["bytes"] - int(self.verdicts.sizes.sum() + self.cut_bytes.sum())
        cleaning = {"documents": len(self.cleaned), "bytes": lost}
        written = self._amount(self.written)
        return {"read": read, "steps": {"cleaning": cleaning, **steps}, "written": written, "sources": sources}

    def summary(self) -> str:
        results = self.results()
        amounts = {"read": results["read"], **results["steps"], "written": results["written"]}
        lines = [f"| {'Step':<18} | {'Documents':>11} | {'Bytes':>15} |", f"|{'-' * 20}|{'-' * 12}:|{'-' * 16}:|"]
        lines += [f"| {name:<18} | {each['documents']:>11,} | {each['bytes']:>15,} |" for name, each in amounts.items()]
        lines += ["", "`cleaning` and `overlap_cut` shorten documents; the other steps remove them. By source:", ""]
        for source in results["sources"]:
            read, kept, written = (source[stage]["bytes"] for stage in ("read", "kept", "written"))
            lines.append(
                f"    {_quoted(source['name'])}: kept {kept / read:.1%} of its bytes, "
                f"written {written / max(kept, 1):.2f} times, {written / results['written']['bytes']:.1%} of the corpus"
            )
        return "\n".join(lines) + "\n"

    def _examples(self) -> str:
        """In code blocks and on one line each, so that no document is rendered as markup."""
        sections = []
        for step, rows in self._removed().items():
            if len(rows):
                sections.append(f"## {step}\n")
            for row in rows[np.linspace(0, len(rows) - 1, min(EXAMPLES, len(rows)), dtype=int)]:
                excerpt = self._cell("overlap", row) or self._cell("text", row)[:EXCERPT_CHARACTERS]
                sections.append(f"    {self._place(row)}\n    {_quoted(excerpt)}\n")
        return "\n".join(sections)

    def _removed(self) -> dict[str, Indices]:
        removed = {step: np.flatnonzero(self.verdicts.steps == code) for code, step in enumerate(STEPS) if code != KEPT}
        return removed | {"overlap_cut": np.flatnonzero(self.cut_bytes)}

    def _amount(self, rows: Indices) -> dict[str, int]:
        return {"documents": len(rows), "bytes": int(self.verdicts.sizes[rows].sum())}

    def _place(self, row: int) -> str:
        rows = dict.fromkeys([row, self.verdicts.originals[row]])
        return " repeats ".join(_quoted(self._cell("origin", each)) for each in rows)

    def _cell(self, column: str, row: int) -> str:
        batch = bisect_right(self._starts, row) - 1
        return self._batches[batch][column][row - self._starts[batch]].as_py()


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
