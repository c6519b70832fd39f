"""A table as LaTeX, for a document that loads booktabs and longtable."""

import string
import textwrap
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import NamedTuple

from endoshot.engine.report.tables.layout import Cell, Row, Table
from endoshot.engine.report.wording import MINUS

ROWS_IN_A_FLOAT, LINES_IN_A_FLOAT = 20, 45  # a longer table must be able to break across pages
PAGE = 345  # points across an article
LINE_WORD = "chance"
HEADING, SPANNING = 9, 62  # characters in a line of one column's heading, and of one across all columns
NARROW, WIDE = " .,:-[]()/fijlrt", f"±+=<{MINUS}{string.ascii_uppercase}"


class Size(NamedTuple):
    font: str
    digit: float
    """Its width in points, as is `gap`, half the space between columns."""
    gap: int
    label: int
    """Characters in a line of the first column."""


SIZES = (
    Size("footnotesize", 4.25, 6, 40),
    Size("footnotesize", 4.25, 4, 28),
    Size("scriptsize", 4, 3, 28),
    Size("scriptsize", 4, 2, 28),
    Size("scriptsize", 4, 2, 16),
    Size("tiny", 3.4, 2, 16),
)
ESCAPES = str.maketrans(
    {symbol: "\\" + symbol for symbol in "&%$#_{}"}
    | dict.fromkeys(map(chr, [*range(32), 127]), " ")
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        # The braces stop ligatures, and keep \\ and \toprule from reading an option.
        "-": "{-}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        MINUS: "$-$",
        "“": "``",
        "”": "''",
        "±": r"$\pm$",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
        "§": r"\S{}",
        "↓": r"$\downarrow$",
    }
)


def escape(text: str) -> str:
    return text.translate(ESCAPES)


def format_latex(table: Table, label: str) -> str:
    """A table that is too wide for a page is continued in another."""
    first, *others = _pieces(table)
    title = escape(table.title.rpartition(". ")[2])
    lines = _environment(first, rf"\caption{{{title}. {escape(table.note)}}}\label{{tab:{label}}}")
    for piece in others:
        lines += _environment(piece, rf"\caption{{{title}, continued.}}")
    return "\n".join([r"% Needs \usepackage{booktabs,longtable}", *lines, ""])


def _pieces(table: Table) -> list[Table]:
    own, shared = len(table.header) - 1 - table.shared, table.shared
    for count in range(1, own + 1):
        pieces = []
        for start, end in pairwise(shared + own * i // count for i in range(count + 1)):
            header = [*table.header[: 1 + shared], *table.header[1 + start : 1 + end]]
            rows = [row._replace(cells=row.cells[:shared] + row.cells[start:end]) for row in table.rows]
            pieces.append(replace(table, header=header, rows=rows))
        if all(_width(piece, SIZES[-1]) <= PAGE for piece in pieces):
            break
    return pieces


def _environment(table: Table, caption: str) -> list[str]:
    columns, size = len(table.header), next((one for one in SIZES if _width(table, one) <= PAGE), SIZES[-1])
    layout, style = "l" + "r" * (columns - 1), rf"\{size.font}\setlength{{\tabcolsep}}{{{size.gap}pt}}"
    head = [r"\toprule", " & ".join(map(_heading, table.header)) + r" \\"]
    if table.rows[0].kind != "heading":
        head.append(r"\midrule")
    body = [*(line for row in table.rows for line in _lines(row, columns, size)), r"\bottomrule"]
    if len(table.rows) > ROWS_IN_A_FLOAT or len(body) > LINES_IN_A_FLOAT:
        start = ["{" + style, rf"\begin{{longtable}}{{{layout}}}", caption + r" \\", *head, r"\endfirsthead"]
        return [*start, *head, r"\endhead", *body, r"\end{longtable}}"]
    start = [r"\begin{table}", r"\centering" + style, caption, rf"\begin{{tabular}}{{{layout}}}"]
    return [*start, *head, *body, r"\end{tabular}", r"\end{table}"]


def _below(row: Row) -> list[list[str]]:
    """The smaller lines. If LINE_WORD begins all cells of one, it moves to the first column."""
    lines = []
    for cells in zip_longest(*(cell.below for cell in row.cells), fillvalue=""):
        word = LINE_WORD if all(cell.startswith(f"{LINE_WORD} ") for cell in cells if cell) else ""
        lines.append([word, *(cell.removeprefix(f"{word} ") for cell in cells)])
    return lines


def _width(table: Table, size: Size) -> float:
    """An estimate in points."""
    columns = [set(_wrapped(title, HEADING)) for title in table.header]
    for row in table.rows:
        if row.kind != "heading":
            label = max(_wrapped(row.label, size.label), key=len) + "  "
            first = [label, *(" ".join((cell.mark, cell.text, cell.spread)).strip() for cell in row.cells)]
            for texts, *own in zip(columns, first, *_below(row), strict=True):
                texts.update(own)
    return sum(size.digit * max(map(_digits, texts)) + 2 * size.gap for texts in columns)


def _digits(text: str) -> float:
    return sum(0.68 if letter in NARROW else 1.5 if letter in WIDE else 1 for letter in text)


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False) or [""]


def _heading(title: str) -> str:
    """On several lines, to keep the columns narrow."""
    lines = [escape(line) for line in _wrapped(title, HEADING)]
    return r"\shortstack[r]{" + r"\\".join(lines) + "}" if len(lines) > 1 else escape(title)


def _lines(row: Row, columns: int, size: Size) -> list[str]:
    if row.kind == "heading":
        parts = map(escape, _wrapped(row.label, SPANNING))
        return [r"\midrule", *(rf"\multicolumn{{{columns}}}{{l}}{{\textit{{{part}}}}} \\*" for part in parts)]
    *above, label = map(escape, _wrapped(row.label, size.label))
    lines = [
        *([part] for part in above),
        [(r"\quad " if above else "") + label, *map(_first_line, row.cells)],
    ]
    lines += [list(map(escape, line)) for line in _below(row)]
    # A starred break keeps a mean and its interval on one page.
    return [" & ".join(line) + (r" \\[2pt]" if line is lines[-1] else r" \\*") for line in lines]


def _first_line(cell: Cell) -> str:
    text = rf"\textbf{{{escape(cell.text)}}}" if cell.strong else escape(cell.text)
    return " ".join(filter(None, (escape(cell.mark), text, escape(cell.spread))))
