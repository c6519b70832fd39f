"""Training losses and validation macro-F1 by epoch, a row for each variant and a line for each replicate."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from endoshot.engine.report.data import ReportData
from endoshot.engine.report.plots.drawing import INK, new_figure, tidy, variant_colours, variant_label
from endoshot.engine.settings import LOSSES

PANELS = (*LOSSES, "val_macro_f1")


def curves(data: ReportData) -> Figure | None:
    variants = [v for v in data.variants if v.histories and v.name not in data.withheld]
    colours = variant_colours(data)
    if not variants:
        return None
    figure = new_figure(0.6 + 1.55 * len(variants))
    grid = figure.subplots(len(variants), len(PANELS), squeeze=False, width_ratios=[1] * len(LOSSES) + [1.4])
    for row, variant in zip(grid, variants, strict=True):
        opacity = max(0.25, len(variant.histories) ** -0.4)
        for axes, column in zip(row, PANELS, strict=True):
            validation = column == "val_macro_f1"
            for replicate, history in variant.histories.items():
                epochs = np.array([epoch.epoch for epoch in history])
                values = np.array([getattr(epoch, column) for epoch in history]) * (100 if validation else 1)
                outcome = variant.finished.get(replicate)
                style = ("." if len(history) == 1 else "") + ("-" if outcome else ":")
                axes.plot(epochs, values, style, color=colours[variant], linewidth=1, alpha=opacity)
                if validation and outcome:
                    kept = epochs == outcome.best_epoch
                    axes.plot(epochs[kept], values[kept], "o", color=INK, markersize=3, zorder=3)
            last = variant.record.settings.epochs
            axes.set_xlim(0.7 - 0.03 * last, 0.3 + 1.03 * last)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
            axes.ticklabel_format(axis="y", useOffset=False)
            tidy(axes)
            titles = [
                "Validation macro-F1 (%)" if validation else v.record.settings.loss_title(column)
                for v in (variant, *variants)
            ]
            if variant is variants[0] or len(set(titles)) > 1:
                axes.set_title(titles[0], fontsize=9, loc="left", color=INK)
            if variant is variants[-1]:
                axes.set_xlabel("Epoch", fontsize=8)
        row[0].set_ylabel(variant_label(data, variant, 22), fontsize=8, color=colours[variant])
    figure.align_ylabels(grid[:, 0])
    return figure
