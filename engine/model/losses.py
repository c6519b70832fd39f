"""The table of losses. The history, the curves and the weighting follow from it; method.py has the formulas."""

from typing import NamedTuple

from endoshot.engine.settings import Settings


class Loss(NamedTuple):
    title: str
    weight: str
    """The setting that weights it."""
    side: str
    """What it trains under `--optimizer split`: `visual`, which includes the backbone, or `semantic`."""


LOSS_TABLE = {
    "ranking": Loss("Ranking loss", "ranking_weight", "visual"),
    "alignment": Loss("Alignment loss", "alignment_weight", "visual"),
    "consistency": Loss("Consistency loss", "consistency_weight", "semantic"),
}
LOSSES = tuple(LOSS_TABLE)


def loss_weights(settings: Settings) -> list[float]:
    return [float(getattr(settings, loss.weight)) for loss in LOSS_TABLE.values()]
