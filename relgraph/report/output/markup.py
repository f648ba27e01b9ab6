"""Tables of text in Markdown and LaTeX, where a user's name stays text."""

import re
from typing import NamedTuple


class Table(NamedTuple):
    name: str
    """Of its files."""
    caption: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1
    """These come first, and are flush left."""


_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    # After `\\`, a bracket or a star would be read as its option.
    **{mark: f"{{{mark}}}" for mark in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "\N{MINUS SIGN}": "$-$",
    "\N{EN DASH}": "--",
}


def as_markdown(table: Table) -> str:
    rules = [":--" if n < table.text_columns else "--:" for n in range(len(table.header))]
    header, *rows = ([_markdown(cell) for cell in row] for row in (table.header, *table.rows))
    lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, rules, *rows))
    return f"{lines}\n{_markdown(table.caption)}\n"


def as_latex(table: Table) -> str:
    """A bare `tabular` for `\\input`. It needs the package booktabs."""
    layout = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (table.header, *table.rows))
    lines = [f"% {_one_line(table.caption)}", rf"\begin{{tabular}}{{{layout}}}", r"\toprule"]
    return "\n".join([*lines, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)


def _markdown(text: str) -> str:
    entities = _one_line(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|~$]|^[#+=-](?=\s)", r"\\\g<0>", entities)


def _latex(text: str) -> str:
    apart = (
        part.translate(str.maketrans(_LATEX)) for part in re.split("(?<=-)(?=-)", _one_line(text))
    )
    return "{}".join(apart)
