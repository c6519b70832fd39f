"""Why a model said that: how far a score falls when a part of the frame is hidden. It works behind any backbone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from endoshot.engine.inference.classes import column_of
from endoshot.engine.inference.in_use import InUse
from endoshot.engine.inference.pictures.timeline import check_picture
from endoshot.engine.report.plots.drawing import INK, WIDTH, drawable, new_figure, own_style, save_picture
from endoshot.loaders.media.resize import resize

CELLS, WINDOW = 8, 2  # the frame's side and the hidden square's, in cells
PANELS_A_ROW, MOST_PANELS = 3, 24
LONGEST = 960  # pixels of the picture that is shown


@dataclass(frozen=True, repr=False)
class HeatMaps:
    """Of one frame, after its crop."""

    picture: Image.Image
    names: tuple[str, ...]
    scores: np.ndarray
    cells: np.ndarray
    """`[classes, CELLS, CELLS]`: the mean fall of the score over the squares that hide each cell."""
    in_use: InUse

    def __repr__(self) -> str:
        return f"HeatMaps, with peaks at (x, y): { {name: self.peak(name) for name in self.names} }"

    def values(self, name: str) -> np.ndarray:
        """`[height, width]` of `picture`."""
        cells = Image.fromarray(self.cells[column_of(name, self.names)].astype(np.float32))
        return np.asarray(cells.resize(self.picture.size, Image.Resampling.BICUBIC))

    def peak(self, name: str) -> tuple[int, int]:
        """(x, y) in `picture`."""
        y, x = divmod(int(self.values(name).argmax()), self.picture.width)
        return x, y

    @own_style()
    def save(self, path: Path | str) -> None:
        """A panel for each class, or for those that score highest, as PNG, PDF or SVG."""
        check_picture(Path(path))
        shown = sorted(np.argsort(-self.scores)[:MOST_PANELS])
        columns = min(len(shown), PANELS_A_ROW)
        rows, picture = math.ceil(len(shown) / columns), self.picture.copy()
        picture.thumbnail((LONGEST, LONGEST))
        figure = new_figure(rows * (WIDTH / columns * min(picture.height / picture.width, 1) + 0.3) + 0.8)
        # One scale for all panels, so that a class for which nothing speaks stays pale.
        most, panels = max(self.cells[shown].max(), 1e-9), figure.subplots(rows, columns, squeeze=False)
        for axes in panels.flat:
            axes.set_axis_off()
        extent = 0, self.picture.width, self.picture.height, 0
        for axes, c in zip(panels.flat, shown, strict=False):
            axes.imshow(picture.convert("L"), cmap="gray", vmin=0, vmax=255, extent=extent)
            heat = np.asarray(Image.fromarray(self.values(self.names[c])).resize(picture.size))
            drawn = axes.imshow(
                heat, cmap="autumn", vmin=0, vmax=most, alpha=0.6 * (heat / most).clip(0, 1), extent=extent
            )
            axes.plot(*self.peak(self.names[c]), "+", color="cyan", markersize=10)
            axes.set_title(
                f"{drawable(self.names[c], f'class {c + 1}')}: {self.scores[c]:.3f}", fontsize=9, color=INK
            )
        bar = figure.colorbar(drawn, ax=panels, location="bottom", shrink=0.5, aspect=50, pad=0.02)
        bar.set_label("Fall of the score when this part is hidden. Cross: the peak", fontsize=8)
        bar.ax.tick_params(labelsize=7)
        with self.in_use.output(path) as file:
            save_picture(figure, file)


def occlusion(
    picture: Image.Image, size: int, score: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The `scores` and `cells` of `HeatMaps`. `score` takes uint8 `[N, size, size, 3]`.

    A square is hidden by blurring it, which leaves no hard edge.
    """
    frame, edges = resize(picture, size), np.linspace(0, size, CELLS + 1).round().astype(int)
    frames, blurred = [frame], gaussian_filter(frame, (size / CELLS, size / CELLS, 0))
    # Squares also hang over the border, so that as many hide a cell there as anywhere.
    spans = [(max(end - WINDOW, 0), min(end, CELLS)) for end in range(1, CELLS + WINDOW)]
    hidden = np.zeros((len(spans) ** 2, CELLS, CELLS))
    for mask, ((top, bottom), (left, right)) in zip(hidden, product(spans, spans), strict=True):
        square = np.s_[edges[top] : edges[bottom], edges[left] : edges[right]]
        frames.append(frame.copy())
        frames[-1][square], mask[top:bottom, left:right] = blurred[square], 1
    whole, *others = score(np.stack(frames))
    return whole, np.einsum("nc,nyx->cyx", whole - others, hidden) / WINDOW**2
