"""Typesets rows of plain text as a Markdown or LaTeX table, escaping any markup in them."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")  # Unicode's spelling
    return f"$\\{name.title() if letter.isupper() else name.lower()}$"


_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "~": "&#126;"}
_LATEX = {
    **{character: "\\" + character for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
    "†": r"$\dagger$",
    "∞": r"$\infty$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "′": "$'$",
    "ϵ": r"$\epsilon$",
    **{letter: _greek(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"},
}
# A number that stands alone, so that the hyphen in a name such as CartPole-v1 is no minus sign.
_NUMBER = re.compile(r"(?<![^\s\[(=,])(-?)(inf|\d+(?:\.\d+)?)(?:e([-+]\d+))?(?![^\s\]),;])")


class Table(NamedTuple):
    """The plain text of a table.

    Attributes:
        rows: The header, and then the body.
        winners: The row and the column of each cell whose first word is a best score.
        title: What the columns from `first_titled` on have in common, if their headings omit it.
        first_titled: The first column under the title.
    """

    rows: Sequence[Sequence[str]]
    winners: Collection[tuple[int, int]] = ()
    title: str = ""
    first_titled: int = 0


def markdown(table: Table) -> str:
    """Typesets a Markdown table. It can have only one header, so a title stands above it."""

    def escape(cell: str) -> str:
        cell = re.sub(r"[\\`*_|]|(?<=\])[(\[]", r"\\\g<0>", " ".join(cell.split()))
        return re.sub(r"[&<>$~]", lambda match: _ENTITIES[match[0]], cell)

    header, *body = (" | ".join(map(escape, row)) for row in table.rows)
    rule = " | ".join(["---"] * len(table.rows[0]))
    title = f"{escape(table.title)}:\n\n" if table.title else ""
    return title + "\n".join(f"| {line} |" for line in [header, rule, *body])


def latex(table: Table) -> str:
    """Typesets a `tabular` that needs no package, with its winners in bold."""
    lines = []
    for number, row in enumerate(table.rows):
        line = " & ".join(
            _latex_cell(cell, (number, column) in table.winners) for column, cell in enumerate(row)
        )
        # After the \\ of the row before, [ and * would be taken for its arguments.
        lines.append(("{}" if line.startswith(("[", "*")) else "") + line + r" \\")
    header, body = lines[:1], lines[1:]
    width = len(table.rows[0])
    if table.title:
        span = rf"\multicolumn{{{width - table.first_titled}}}{{c}}{{{_latex_cell(table.title)}}}"
        header.insert(0, "& " * table.first_titled + span + r" \\")
    begin = r"\begin{tabular}{" + "l" * width + "}"
    return "\n".join([begin, r"\hline", *header, r"\hline", *body, r"\hline", r"\end{tabular}"])


def _latex_cell(cell: str, wins: bool = False) -> str:
    escaped = " ".join(cell.split()).translate(str.maketrans(_LATEX))
    first, space, rest = _NUMBER.sub(_latex_number, escaped).partition(" ")
    if wins:
        first = rf"\textbf{{\boldmath{first}}}" if "$" in first else rf"\textbf{{{first}}}"
    return first + space + rest


def _latex_number(match: re.Match[str]) -> str:
    sign, digits, exponent = match.groups()
    if digits == "inf":
        return rf"${sign}\infty$"
    if exponent:
        factor = "" if digits == "1" else rf"{digits}\times"
        return f"${sign}{factor}10^{{{int(exponent)}}}$"
    return f"${match[0]}$" if sign else match[0]
