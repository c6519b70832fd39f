"""A table as LaTeX, for a document that loads booktabs and longtable."""

import textwrap
from dataclasses import replace
from itertools import pairwise, zip_longest

from endoshot.engine.report.tables.layout import Cell, Row, Table
from endoshot.engine.report.wording import MINUS

ROWS_IN_A_FLOAT, LINES_IN_A_FLOAT = 20, 45  # a longer table must be able to break across pages
PAGE = 345  # points across an article
LINE_WORD = "chance"
HEADING, LABEL = 9, 28  # characters in a line
SPANNING = 62  # characters in a line across all columns
SIZES = (
    ("footnotesize", 4.1, 6),
    ("scriptsize", 3.65, 4),
    ("scriptsize", 3.65, 2),
)  # points: a letter, a gap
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
        if all(map(_fitting_sizes, pieces)):
            break
    return pieces


def _fitting_sizes(table: Table) -> list[tuple[str, float, int]]:
    characters = _characters(table)
    return [size for size in SIZES if characters * size[1] + 2 * len(table.header) * size[2] <= PAGE]


def _environment(table: Table, caption: str) -> list[str]:
    columns, (font, _, gap) = len(table.header), [*_fitting_sizes(table), SIZES[-1]][0]
    layout, size = "l" + "r" * (columns - 1), rf"\{font}\setlength{{\tabcolsep}}{{{gap}pt}}"
    head = [r"\toprule", " & ".join(map(_heading, table.header)) + r" \\"]
    if table.rows[0].kind != "heading":
        head.append(r"\midrule")
    body = [*(line for row in table.rows for line in _lines(row, columns)), r"\bottomrule"]
    if len(table.rows) > ROWS_IN_A_FLOAT or len(body) > LINES_IN_A_FLOAT:
        start = ["{" + size, rf"\begin{{longtable}}{{{layout}}}", caption + r" \\", *head, r"\endfirsthead"]
        return [*start, *head, r"\endhead", *body, r"\end{longtable}}"]
    start = [r"\begin{table}", r"\centering" + size, caption, rf"\begin{{tabular}}{{{layout}}}"]
    return [*start, *head, *body, r"\end{tabular}", r"\end{table}"]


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
                max(_wrapped(row.label, LABEL), key=len),
                *(" ".join((cell.mark, cell.text, cell.spread)).strip() for cell in row.cells),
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
        parts = map(escape, _wrapped(row.label, SPANNING))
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
