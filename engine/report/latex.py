"""A table as LaTeX, for a document that loads booktabs and longtable."""

from endoshot.engine.report.table import Cell, Row, Table
from endoshot.engine.report.wording import MINUS

ROWS_IN_A_FLOAT = 20  # of two or three lines each; a longer table must be able to break across pages
WIDE, NARROW = 7, 5  # columns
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
        "±": r"$\pm$",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
        "§": r"\S{}",
        "↓": r"$\downarrow$",
    }
)


def escape(text: str) -> str:
    return text.translate(ESCAPES)


def format_latex(table: Table, label: str = "") -> str:
    columns = len(table.header)
    layout = "l" + "r" * (columns - 1)
    size = r"\tiny\setlength{\tabcolsep}{2pt}" if columns > WIDE else r"\footnotesize"
    if NARROW < columns <= WIDE:
        size = r"\scriptsize\setlength{\tabcolsep}{2pt}"
    caption = rf"\caption{{{escape(table.title.rpartition('. ')[2])}. {escape(table.note)}}}"
    caption += rf"\label{{tab:{label}}}" * bool(label)
    head = [r"\toprule", " & ".join(map(_heading, table.header)) + r" \\"]
    if table.rows[0].kind != "heading":
        head.append(r"\midrule")
    body = [*(line for row in table.rows for line in _lines(row, columns)), r"\bottomrule"]
    if len(table.rows) > ROWS_IN_A_FLOAT:
        start = ["{" + size, rf"\begin{{longtable}}{{{layout}}}", caption + r" \\", *head, r"\endfirsthead"]
        lines = [*start, *head, r"\endhead", *body, r"\end{longtable}}"]
    else:
        start = [r"\begin{table}", r"\centering" + size, caption, rf"\begin{{tabular}}{{{layout}}}"]
        lines = [*start, *head, *body, r"\end{tabular}", r"\end{table}"]
    return "\n".join([r"% Needs \usepackage{booktabs,longtable}", *lines, ""])


def _heading(title: str) -> str:
    """A word on each line, to keep the columns narrow."""
    words = [escape(word) for word in title.split()]
    return r"\shortstack[r]{" + r"\\".join(words) + "}" if len(words) == 2 else escape(title)


def _lines(row: Row, columns: int) -> list[str]:
    if row.kind == "heading":
        return [r"\midrule", rf"\multicolumn{{{columns}}}{{l}}{{\textit{{{escape(row.label)}}}}} \\"]
    lines = [[escape(row.label), *map(_first_line, row.cells)]]
    for i in range(max(len(cell.below) for cell in row.cells)):
        lines.append(["", *(escape(cell.below[i]) if i < len(cell.below) else "" for cell in row.cells)])
    # A starred break keeps a mean and its interval on one page.
    return [" & ".join(line) + (r" \\[2pt]" if line is lines[-1] else r" \\*") for line in lines]


def _first_line(cell: Cell) -> str:
    text = rf"\textbf{{{escape(cell.text)}}}" if cell.strong else escape(cell.text)
    return " ".join(filter(None, (escape(cell.mark), text, escape(cell.spread))))
