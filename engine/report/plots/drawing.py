"""What the figures share: colours, plain axes, names kept as text, and saving."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, cast

import numpy as np
from matplotlib import rcParams, style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.text import Text
from PIL import Image

from endoshot.engine.report.data import BASELINE, BEST, Method, ReportData
from endoshot.loaders.common.files import whole_file

WIDTH, DPI = 9.0, 300  # inches
INK, GREY, FAINT = "#1c2430", "#667085", "#e4e7ec"
PAPER_COLOURS = {BASELINE: "#2563b8", BEST: "#cf3a32"}
OTHER_COLOURS = ("#c27a00", "#0d8a7c", "#7a52b3", "#5b6b7f", "#b8478f", "#6b8a14", "#8a5a3c", "#1c9cc4")
NAME_LENGTH, TITLE_LENGTH, LEGEND_LENGTH = 28, 72, 120  # characters
CHANCE_LINE: dict[str, Any] = {"color": INK, "linewidth": 1, "linestyle": (0, (3, 1.5))}


@contextmanager
def own_style() -> Iterator[None]:
    """Of the user's settings only the font counts, which may be one that writes their classes' names."""
    own = {key: rcParams[key] for key in ("font.family", "font.sans-serif", "font.serif", "font.monospace")}
    with style.context(["default", own, {"pdf.fonttype": 42}]):  # TrueType: publishers refuse Type 3
        yield


def variant_colours(data: ReportData) -> dict[Method, str]:
    paper: dict[Method | None, str] = {
        data.paper_variant(name): colour for name, colour in PAPER_COLOURS.items()
    }
    others = cycle(OTHER_COLOURS)
    return {variant: paper.get(variant) or next(others) for variant in data.methods}


def new_figure(height: float) -> Figure:
    figure = Figure(figsize=(WIDTH, height), dpi=DPI, layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    return figure


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(labelsize=8, color=GREY, labelcolor=INK, length=2)
    axes.grid(axis="y", color=FAINT, linewidth=0.6)
    axes.set_axisbelow(True)


def drawable(name: str, otherwise: str, most: int = NAME_LENGTH) -> str:
    """A user's name, cut in the middle to fit; or `otherwise`, if the font cannot write it."""
    font = get_font(findfont(FontProperties()))
    if not all(font.get_char_index(ord(letter)) for letter in name):
        return otherwise
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-most // 2 :]}"


def variant_label(data: ReportData, variant: Method, width: int = TITLE_LENGTH) -> str:
    return textwrap.fill(
        drawable(variant.title, f"variant {data.methods.index(variant) + 1}", TITLE_LENGTH), width
    )


def class_label(data: ReportData, column: int) -> str:
    return drawable(data.variants[0].record.classes.names[column], f"class {column + 1}")


def figure_with_legend(height: float, handles: Sequence[Artist], labels: Sequence[str]) -> Figure:
    """The legend adds to `height`, and ends with the line of chance."""
    handles, labels = [*handles, Line2D([], [], **CHANCE_LINE)], [*labels, "chance"]
    columns = min(3, max(1, LEGEND_LENGTH // max(map(len, labels))))
    figure = new_figure(height + 0.22 * math.ceil(len(handles) / columns))
    figure.legend(handles, labels, loc="outside upper center", ncols=columns, frameon=False, fontsize=9)
    return figure


def _lay_out(figure: Figure) -> None:
    """The layout takes longer than the drawing, so it is solved once for all files."""
    if isinstance(layout := figure.get_layout_engine(), ConstrainedLayoutEngine):
        for text in figure.findobj(Text):
            text.set_parse_math(False)
            text.set_usetex(False)
        layout.execute(figure)
        figure.set_layout_engine(None)


def save_picture(figure: Figure, path: Path) -> None:
    _lay_out(figure)
    metadata = {"CreationDate": None} if path.suffix.lower() == ".pdf" else None
    with whole_file(path) as partial:
        figure.savefig(partial, dpi=DPI, metadata=metadata)


def save_figure(figure: Figure, stem: Path) -> bytes:
    """Write STEM.png and STEM.pdf, and return the PNG. Another core compresses it while the PDF is drawn."""
    _lay_out(figure)
    canvas = cast(FigureCanvasAgg, figure.canvas)
    canvas.draw()
    picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    with whole_file(stem.with_suffix(".png")) as partial, ThreadPoolExecutor(1) as thread:
        written = thread.submit(picture.save, partial, dpi=(DPI, DPI))
        save_picture(figure, stem.with_suffix(".pdf"))
        written.result()
    return stem.with_suffix(".png").read_bytes()
