"""The paper's Figure 6 as a file. The page lays the same examples out as text."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from endoshot.engine.report.data import ReportData
from endoshot.engine.report.examples import Example
from endoshot.engine.report.plots.drawing import (
    FAINT,
    GREY,
    INK,
    WIDTH,
    class_label,
    new_figure,
    variant_colours,
    variant_label,
)
from endoshot.engine.report.wording import counted

RIGHT, WRONG = "#157a3c", "#7b2fa8"
LINE = 0.17  # inches
LISTED_CLASSES = 6

Line = tuple[str, str, str]  # text, colour, weight


def example_figure(data: ReportData, examples: list[Example]) -> Figure | None:
    if not examples:
        return None
    columns = [_lines(data, example) for example in examples]
    aspect = max((e.picture.height / e.picture.width for e in examples if e.picture), default=0.6)
    lines, pictures = max(1, *map(len, columns)), min(aspect, 1) * (WIDTH / len(examples) - 0.1)
    figure = new_figure(0.5 + pictures + LINE * lines)
    grid = figure.subplots(2, len(examples), height_ratios=[pictures, LINE * lines])
    for example, column, top, bottom in zip(examples, columns, *grid, strict=True):
        _picture(top, example)
        bottom.set_ylim(lines, 0)
        bottom.set_axis_off()
        for y, (text, colour, weight) in enumerate(column):
            bottom.text(0, y, text, color=colour, weight=weight, fontsize=8, va="top", in_layout=False)
    return figure


def _picture(axes: Axes, example: Example) -> None:
    axes.set_title(
        f"{example.case}\n{counted(example.count, 'test frame')}", fontsize=9, loc="left", color=INK
    )
    axes.set(xticks=[], yticks=[], facecolor=FAINT, anchor="NW")
    axes.spines[:].set_visible(False)
    if example.picture:
        axes.imshow(example.picture)
    else:
        text = "Picture not available" if example.count else "No example"
        axes.text(0.5, 0.5, text, ha="center", va="center", fontsize=9, color=GREY)


def _lines(data: ReportData, example: Example) -> list[Line]:
    if not example.count:
        return []
    colours = variant_colours(data)
    lines: list[Line] = [("Truth", INK, "bold")]
    lines += _cut([(class_label(data, c), INK, "normal") for c in example.truth])
    for variant, picks in zip(data.featured, example.picks, strict=True):
        marked = [("✓", RIGHT, c) if c in example.truth else ("✗", WRONG, c) for c in picks]
        lines += [(line, colours[variant], "bold") for line in variant_label(data, variant, 30).splitlines()]
        lines += _cut([(f"{mark} {class_label(data, c)}", colour, "normal") for mark, colour, c in marked])
    return lines


def _cut(lines: list[Line]) -> list[Line]:
    more = len(lines) - LISTED_CLASSES
    return [*lines[:LISTED_CLASSES], (f"and {more} more", GREY, "normal")] if more > 0 else lines
