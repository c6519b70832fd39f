"""The cosines between the class vectors, before and after z-scoring."""

from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from endoshot.engine.model import method
from endoshot.engine.report.data import Method, ReportData
from endoshot.engine.report.plots.drawing import INK, class_label, new_figure, variant_label
from endoshot.engine.report.wording import MINUS, in_a_row
from endoshot.loaders.vectors import fit_normalization

NAMED_CLASSES, NUMBERED_CLASSES = 32, 10  # beyond these, names and figures no longer fit


class Cosines(NamedTuple):
    """One set of class vectors, and the variants that use it."""

    variants: list[Method]
    kind: str
    before: np.ndarray
    after: np.ndarray


def find_cosines(data: ReportData) -> list[Cosines]:
    """The z-score is fitted as in training. A `raw` variant is shown with what `zscore` would give."""
    found: dict[tuple[str, bytes, bytes], Cosines] = {}
    for variant in data.variants:
        settings, vectors = variant.record.settings, variant.vectors
        if vectors is None or variant.name in data.withheld:
            continue
        kind = "zscore" if settings.normalize == "raw" else settings.normalize
        fitted = (np.array(variant.record.classes.groups) != "s2") | (not settings.no_s2_text)
        key = kind, vectors.tobytes(), fitted.tobytes()
        if key not in found:
            after = fit_normalization(vectors[fitted], kind).apply(vectors)
            found[key] = Cosines([], kind, _cosines(vectors), _cosines(after))
        found[key].variants.append(variant)
    return list(found.values())


def cosine_figure(data: ReportData) -> Figure | None:
    sets = find_cosines(data)
    if not sets:
        return None
    figure = new_figure(4.0 * len(sets))
    for panel, cosines in zip(figure.subfigures(len(sets), squeeze=False).flat, sets, strict=True):
        users = in_a_row([variant_label(data, variant) for variant in cosines.variants], 2)
        panel.suptitle(f"Class vectors of {users}", fontsize=10, color=INK)
        pair = panel.subplots(1, 2)
        _matrix(pair[0], data, cosines.before, "As encoded")
        after = "Z-scored" + (" within each vector" if cosines.kind == "zscore-vector" else "")
        bar = panel.colorbar(_matrix(pair[1], data, cosines.after, after), ax=pair, shrink=0.8, aspect=28)
        bar.set_ticks([-1, -0.5, 0, 0.5, 1])
        bar.ax.tick_params(labelsize=8, length=2)
        bar.outline.set_visible(False)
    return figure


def _cosines(vectors: np.ndarray) -> np.ndarray:
    wide = torch.tensor(vectors, dtype=torch.float64)
    return method.cosines(wide, wide).numpy()


def _matrix(axes: Axes, data: ReportData, cosines: np.ndarray, title: str) -> AxesImage:
    count = len(cosines)
    edges = (0.5, count + 0.5, count + 0.5, 0.5)
    image = axes.imshow(cosines, cmap="RdBu_r", vmin=-1, vmax=1, extent=edges, interpolation="nearest")
    if count > 1:
        title += f": mean between classes {_number(cosines[~np.eye(count, dtype=bool)].mean())}"
    axes.set_title(title, fontsize=9, color=INK)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=8 if count <= 16 or count > NAMED_CLASSES else 5.5)
    if count <= NAMED_CLASSES:
        names = [class_label(data, c) for c in range(count)]
        axes.set_xticks(range(1, count + 1), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(1, count + 1), names)
    else:
        axes.set_xlabel("Class, in table order", fontsize=8)
    if count <= NUMBERED_CLASSES:
        for (y, x), value in np.ndenumerate(cosines):
            colour = "white" if abs(value) > 0.6 else INK
            axes.text(x + 1, y + 1, _number(value), ha="center", va="center", fontsize=6.5, color=colour)
    return image


def _number(value: float) -> str:
    return f"{value:z.2f}".replace("-", MINUS)
