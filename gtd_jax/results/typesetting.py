"""Typesets rows of plain text as a Markdown or LaTeX table, escaping any markup in them."""

import re
import unicodedata
from collections.abc import Callable, Sequence

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "~": "&#126;"}
_LATEX = {
    **{character: "\\" + character for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "†": r"$\dagger$",
    "λ": r"$\lambda$",  # Unicode spells it "lamda"
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$"
        for letter in "αβγδεζηθικμνξπρστυφχψω"
    },
}


def _lines(
    rows: Sequence[Sequence[str]], escape: Callable[[str], str], separator: str
) -> list[str]:
    return [separator.join(escape(" ".join(cell.split())) for cell in row) for row in rows]


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """Typesets a Markdown table. The first row is the header."""

    def escape(cell: str) -> str:
        cell = re.sub(r"[\\`*_|]|(?<=\])[(\[]", r"\\\g<0>", cell)
        return re.sub(r"[&<>$~]", lambda match: _ENTITIES[match[0]], cell)

    header, *body = _lines(rows, escape, " | ")
    return "\n".join(f"| {line} |" for line in [header, " | ".join(["---"] * len(rows[0])), *body])


def latex(rows: Sequence[Sequence[str]]) -> str:
    """Typesets a `tabular` that needs no package. The first row is the header."""
    lines = _lines(rows, lambda cell: cell.translate(str.maketrans(_LATEX)), " & ")
    # After the \\ of the row before, [ and * would be taken for its arguments.
    header, *body = ("{}" * line.startswith(("[", "*")) + line + r" \\" for line in lines)
    begin = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"])
