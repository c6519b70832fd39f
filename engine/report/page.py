"""Writes the report: the files of DIR/report, and then the page that holds them all."""

import base64
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from endoshot.engine.metrics import CLASS_METRICS
from endoshot.engine.report import provenance, wording
from endoshot.engine.report.caveats import find_warnings
from endoshot.engine.report.comparisons import PAPER_TABLES, compare, find_gains
from endoshot.engine.report.data import ReportData, gather
from endoshot.engine.report.examples import find_examples, find_worst
from endoshot.engine.report.method_notes import basis, method_notes, summary
from endoshot.engine.report.mistakes import CALLED, confusion_table, find_calls
from endoshot.engine.report.plots.box_plots import box_plots
from endoshot.engine.report.plots.class_curves import class_curves
from endoshot.engine.report.plots.cosines import cosine_figure
from endoshot.engine.report.plots.curves import curves
from endoshot.engine.report.plots.drawing import own_style, save_figure, variant_colours
from endoshot.engine.report.plots.example_figure import example_figure
from endoshot.engine.report.plots.intervals import main_figure, shots_figure
from endoshot.engine.report.tables import by_class, by_group, special
from endoshot.engine.report.tables.latex import format_latex
from endoshot.engine.report.tables.layout import Table
from endoshot.engine.run.folder import REPORT
from endoshot.engine.run.measured import Measurer
from endoshot.loaders.common.errors import listed
from endoshot.loaders.common.files import write_text
from endoshot.loaders.common.log import progress
from endoshot.loaders.tables.classes import sentences
from endoshot.loaders.tables.csv_io import write_table

FILES = "report"


@own_style()
def write_page(measurer: Measurer) -> Path:
    """For a run whose pooled scores are up to date. Returns the page's path."""
    data = gather(measurer)
    files, comparisons, gains = data.run.folder / FILES, compare(data), find_gains(data)
    examples = find_examples(data, files / "examples")
    calls = find_calls(data, data.main) if data.scored else None
    tables = {
        "compact": special.compact_table(data),
        "gains": by_group.gains_table(data, gains),
        "sweeps": special.sweeps_table(data),
        "parts": special.parts_table(data),
        "decisions": special.decisions_table(data),
        "means": by_group.means_table(data),
        **{f"table-{number}": by_group.paper_table(number, data, comparisons) for number in PAPER_TABLES},
        "differences": by_group.differences_table(data, comparisons),
        **{f"class-{metric}": by_class.class_table(metric, data) for metric in CLASS_METRICS},
        "confusion": confusion_table(data, data.main, calls) if calls else None,
    }
    for name, table in tables.items():
        if table and name != "sweeps":
            table.note += f" {basis(data)}"
        _write_table(table, files / name)
    _write_records(by_class.video_records(data), files / "video-ap.csv")
    drawings: dict[str, Callable[[ReportData], Figure | None]] = {
        "intervals": main_figure,
        "examples-curve": shots_figure,
        "roc": partial(class_curves, is_roc=True),
        "precision-recall": partial(class_curves, is_roc=False),
        "figure-5": box_plots,
        "figure-6": partial(example_figure, examples=examples),
        "curves": curves,
        "cosines": cosine_figure,
    }
    figures = {}
    with progress("Drew", len(drawings), "figures") as bar:
        for name, draw in drawings.items():
            figures[name] = _write_figure(draw(data), files / name)
            bar.update()

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        wording=wording, listed=listed, sentences=sentences, intervals=by_group.INTERVALS
    )
    hidden = partial(wording.without_folders, known=provenance.known_paths(data))
    environment.filters.update(picture_uri=_picture_uri, without_folders=hidden)
    featured = set(data.featured)
    title = data.run.folder.resolve().name
    if data.run.record.shared_videos:
        title += " (videos shared between splits)"
    page = environment.get_template("page.html").render(
        title=title,
        summary=summary(data),
        basis=basis(data),
        data=data,
        record=data.run.record,
        colours=variant_colours(data),
        headline=next((one for one in gains + comparisons if {one.first, one.second} == featured), None),
        family=by_group.family_note(gains + comparisons),
        difference_cell=by_group.difference_cell,
        warnings=find_warnings(data, comparisons),
        method=method_notes(data),
        tables=tables,
        figures=figures,
        worst=find_worst(data, calls, files / "examples") if calls else {},
        called=CALLED,
        examples=examples,
        provenance=provenance,
    )
    write_text(data.run.folder / REPORT, page)
    return data.run.folder / REPORT


def _write_table(table: Table | None, stem: Path) -> None:
    _write_records(table.records if table else [], stem.with_suffix(".csv"))
    if table:
        write_text(stem.with_suffix(".tex"), format_latex(table, stem.name))
    else:
        stem.with_suffix(".tex").unlink(missing_ok=True)


def _write_records(records: list[dict[str, object]], path: Path) -> None:
    if header := list(dict.fromkeys(key for record in records for key in record)):
        write_table(path, header, (map(record.get, header) for record in records))
    else:
        path.unlink(missing_ok=True)


def _write_figure(figure: Figure | None, stem: Path) -> str | None:
    if figure:
        return _data_uri("png", save_figure(figure, stem))
    for suffix in (".png", ".pdf"):
        stem.with_suffix(suffix).unlink(missing_ok=True)
    return None


def _picture_uri(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=80)
    return _data_uri("jpeg", content.getvalue())


def _data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
