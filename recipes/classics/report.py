"""The results of `baselines`, as Markdown tables and one plot."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from inkgpt.recipes.publishing.model_card import as_text
from inkgpt.recipes.training.dry_run import printable


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([printable(as_text(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def sections(results: dict[str, Any]) -> Iterator[str]:
    if models := results.get("language_models"):
        yield f"## Language models\n\nOn {results['held_out_bytes']:,} held-out bytes. Fewer bits are better."
        rows = [
            (row["name"], bits_of(row), f"{row['parameters']:,}", f"{row['tokens']:,}", f"{row['seconds']:.1f}")
            for row in models
        ]
        yield table(("model", "bits per byte", "parameters or n-grams", "tokens read", "training seconds"), rows)
    for name, found in results.get("word_vectors", {}).items():
        yield f"## Word vectors: {name}\n\n{found['words']:,} words, in {found['seconds']:.1f} seconds."
        if analogies := found.get("analogies"):
            yield "Analogies: {right:,} right, of the {asked:,} in {questions:,} whose words it knows.".format(
                **analogies
            )
        if nearest := found["neighbours"]:
            yield table(("word", "neighbours"), [(word, near or "(not known)") for word, near in nearest.items()])
    for name, cosines in results.get("contextual_vectors", {}).items():
        numbers = [str(number) for number in range(1, len(cosines) + 1)]
        lines = zip(numbers, results["sentences"], cosines, strict=True)
        yield f"## Contextual vectors: {name}\n\nCosines between the marked words."
        yield table(["", "sentence", *numbers], [(n, text, *(f"{x:.2f}" for x in row)) for n, text, row in lines])
    if found := results.get("translator"):
        yield "## Encoder-decoder\n\nBLEU {value:.1f} on {samples:,} held-out sentences.".format(**found["bleu"])
        yield "It has {parameters:,} parameters, and trained for {seconds:.0f} s on {pairs:,} pairs.".format(**found)
        yield table(list(found["examples"][0]), [list(example.values()) for example in found["examples"]])


def bits_of(row: dict[str, Any]) -> str:
    return "∞" if row["bits_per_byte"] is None else f"{row['bits_per_byte']:.3f}"


def plot_models(rows: Sequence[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    panels = {
        "Held-out bits per byte": [(row["bits_per_byte"] or 0, bits_of(row)) for row in rows],
        "Parameters or n-grams, millions": [(row["parameters"], f"{row['parameters'] / 1e6:.2g}") for row in rows],
        "Training seconds": [(row["seconds"], f"{row['seconds']:.1f}") for row in rows],
    }
    names = [row["name"] for row in rows]
    colours = ["tab:orange" if name == "gpt" else "tab:blue" for name in names]
    for axes, (title, bars) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        lengths, labels = zip(*bars, strict=True)
        axes.bar_label(axes.barh(names, lengths, color=colours), labels, padding=3)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.set(xticks=[], xlim=(0, 1.2 * max(lengths) or 1), ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
