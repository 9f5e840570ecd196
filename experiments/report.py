"""What every study needs: its command line, figures with panels, and a Markdown report."""

import argparse
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import xarray as xr
from matplotlib.figure import Figure

import gtd_jax as gtd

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


def shared_legend(figure: Figure, columns: int | None = None) -> None:
    """One legend below all panels. An algorithm that diverged in one of them is listed once."""
    entries = {}
    for ax in figure.axes:
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
            entries[label.removesuffix(" (diverged)")] = handle
    columns = columns or min(len(entries), int(figure.get_figwidth() / 1.65))
    figure.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=columns,
        handlelength=3.5,
        frameon=False,
        fontsize="small",
    )


def with_interval(found: xr.Dataset, scale: float = 1, digits: int = 3) -> str:
    """Such as "0.123 [0.12, 0.126]", from a result of `gtd.stats`."""
    estimate, low, high = (scale * found[name].item() for name in ("estimate", "low", "high"))
    if abs(estimate) == float("inf"):
        return "diverged"
    return f"{number(estimate, digits)} [{number(low, digits)}, {number(high, digits)}]"


def number(value: float, digits: int = 3) -> str:
    """To so many significant digits, without an exponent for ordinary sizes."""
    return f"{float(f'{value:.{digits}g}'):g}"


def setting(chosen: xr.Dataset) -> str:
    """The hyper-parameters that `gtd.stats.best` chose; † if they lie on the grid's edge."""
    symbols = {
        "alpha": "α",
        "eta": "η",
        "lam": "λ",
        "zeta": "ζ",
        "followon_decay": "decay",
        "reg": "reg",
        "target_period": "period",
    }
    values = [
        f"{word} = {number(chosen[k].item())}" for k, word in symbols.items() if k in chosen.coords
    ]
    return ", ".join(values) + (" †" if chosen.on_edge else "")


def grid_for(algorithm: Any, **axes: Any) -> dict[str, Any]:
    """Those of the hyper-parameters that the algorithm has."""
    return {name: values for name, values in axes.items() if name in algorithm.params._fields}


def chosen_then_scored(result: xr.Dataset, **options: Any) -> xr.Dataset:
    """Choose settings on the first half of the seeds, and return them on the second half.

    This is `gtd.stats.best` followed by `gtd.rerun`, for when one sweep of twice the seeds is
    cheaper than compiling a second one.
    """
    half = result.sizes["seed"] // 2
    chosen = gtd.stats.best(result.isel(seed=slice(half)), allow_diverged=True, **options)
    where = {name: chosen[name].variable for name in result.dims if name not in chosen.dims}
    return (
        result.isel(seed=slice(half, None))
        .sel(where)
        .assign_coords(on_edge=chosen.on_edge.variable)
    )
