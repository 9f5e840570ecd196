"""What every study needs: its command line, figures with panels, and a Markdown report."""

import argparse
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

RESULTS = Path(__file__).parent.parent / "docs" / "results"


class Report:
    """Collects a study's text, tables and figures, and writes them to one folder."""

    def __init__(self, name: str, title: str, argv: Sequence[str] | None, **flags: str):
        parser = argparse.ArgumentParser(f"python -m experiments.{name}", description=title)
        parser.add_argument("--quick", action="store_true", help="run a small version")
        parser.add_argument("--out", type=Path, help="the folder for the report and its figures")
        for flag, meaning in flags.items():
            parser.add_argument(f"--{flag}", action="store_true", help=meaning)
        self.options = parser.parse_args(argv)
        self.quick: bool = self.options.quick
        self.folder: Path = self.options.out or RESULTS / ("quick" if self.quick else "") / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.started = time.monotonic()
        used = "".join(f" --{flag}" for flag in ("quick", *flags) if getattr(self.options, flag))
        self.parts = [f"# {title}", f"Written by `python -m experiments.{name}{used}`."]
        if self.quick:
            self.text("**This is the small version: its numbers are not the study's.**")

    def heading(self, text: str) -> None:
        self.parts.append(f"## {text}")

    def text(self, text: str) -> None:
        self.parts += [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        lines = [header, ["---"] * len(header), *rows]
        cells = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
        self.parts.append("\n".join(f"| {' | '.join(line)} |" for line in cells))

    def results(self, table: str) -> None:
        """From `gtd.stats.table`."""
        self.parts.append(table)

    def figure(self, figure: Figure, name: str, caption: str) -> None:
        figure.savefig(self.folder / f"{name}.png", dpi=110)
        plt.close(figure)
        self.parts += [f"![{name}]({name}.png)", " ".join(caption.split())]

    def write(self) -> None:
        path = self.folder / "report.md"
        path.write_text("\n\n".join(self.parts) + "\n", encoding="utf-8")
        print(f"Wrote {path} in {time.monotonic() - self.started:.0f} s")


def panels(
    titles: Sequence[str], columns: int | None = None, **options: Any
) -> tuple[Figure, list[Any]]:
    """A figure with a titled panel each."""
    columns = columns or len(titles)
    rows = -(-len(titles) // columns)
    size = (max(6.5, 3.9 * columns), 3.1 * rows + 0.7)
    figure, axes = plt.subplots(
        rows, columns, figsize=size, layout="constrained", squeeze=False, **options
    )
    for ax, title in zip(axes.flat, titles, strict=False):
        ax.set_title(title, fontsize="medium")
    for ax in axes.flat[len(titles) :]:
        ax.remove()
    return figure, list(axes.flat[: len(titles)])
