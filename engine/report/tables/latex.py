"""A table as LaTeX, for a document that loads booktabs and longtable."""

import math
import textwrap
from itertools import zip_longest

from endoshot.engine.report.tables.layout import Cell, Row, Table
from endoshot.engine.report.wording import MINUS

ROWS_IN_A_FLOAT, LINES_IN_A_FLOAT = 20, 45  # a longer table must be able to break across pages
WIDE = 7  # columns; more take the smallest size
LINE_WORD = "chance"
HEADING, LABEL = 9, 28  # characters in a line
SIZES = (  # by the characters that then fit across an article's page
    (62, r"\footnotesize"),
    (76, r"\scriptsize\setlength{\tabcolsep}{4pt}"),
    (104, r"\scriptsize\setlength{\tabcolsep}{2pt}"),
    (math.inf, r"\tiny\setlength{\tabcolsep}{2pt}"),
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
    columns = len(table.header)
    layout = "l" + "r" * (columns - 1)
    characters = _characters(table) if columns <= WIDE else math.inf
    size = next(command for most, command in SIZES if characters <= most)
    caption = rf"\caption{{{escape(table.title.rpartition('. ')[2])}. {escape(table.note)}}}"
    caption += rf"\label{{tab:{label}}}"
    head = [r"\toprule", " & ".join(map(_heading, table.header)) + r" \\"]
    if table.rows[0].kind != "heading":
        head.append(r"\midrule")
    body = [*(line for row in table.rows for line in _lines(row, columns)), r"\bottomrule"]
    if len(table.rows) > ROWS_IN_A_FLOAT or len(body) > LINES_IN_A_FLOAT:
        start = ["{" + size, rf"\begin{{longtable}}{{{layout}}}", caption + r" \\", *head, r"\endfirsthead"]
        lines = [*start, *head, r"\endhead", *body, r"\end{longtable}}"]
    else:
        start = [r"\begin{table}", r"\centering" + size, caption, rf"\begin{{tabular}}{{{layout}}}"]
        lines = [*start, *head, *body, r"\end{tabular}", r"\end{table}"]
    return "\n".join([r"% Needs \usepackage{booktabs,longtable}", *lines, ""])


def _below(row: Row) -> list[list[str]]:
    """The smaller lines. If LINE_WORD begins all cells of one, it moves to the first column."""
    lines = []
    for cells in zip_longest(*(cell.below for cell in row.cells), fillvalue=""):
        word = LINE_WORD if all(cell.startswith(f"{LINE_WORD} ") for cell in cells if cell) else ""
        lines.append([word, *(cell.removeprefix(f"{word} ") for cell in cells)])
    return lines


def _characters(table: Table) -> int:
    """The widths of all columns together."""
    widths = [max(map(len, _wrapped(title, HEADING))) for title in table.header]
    for row in table.rows:
        if row.kind != "heading":
            first = [
                row.label[:LABEL],
                *(" ".join((cell.mark, cell.text, cell.spread)) for cell in row.cells),
            ]
            widths = [
                max(width, *map(len, own)) for width, *own in zip(widths, first, *_below(row), strict=True)
            ]
    return sum(widths)


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False) or [""]


def _heading(title: str) -> str:
    """On several lines, to keep the columns narrow."""
    lines = [escape(line) for line in _wrapped(title, HEADING)]
    return r"\shortstack[r]{" + r"\\".join(lines) + "}" if len(lines) > 1 else escape(title)


def _lines(row: Row, columns: int) -> list[str]:
    if row.kind == "heading":
        parts = map(escape, _wrapped(row.label, SIZES[0][0]))
        return [r"\midrule", *(rf"\multicolumn{{{columns}}}{{l}}{{\textit{{{part}}}}} \\*" for part in parts)]
    *above, label = map(escape, _wrapped(row.label, LABEL))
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
