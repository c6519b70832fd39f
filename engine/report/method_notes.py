"""What a reader must know of how a run was made. None of it is a fault, so none of it is a warning."""

from collections.abc import Iterator

from endoshot.engine.report.data import Method, ReportData, merged
from endoshot.engine.run.folder import Run
from endoshot.engine.run.pooling import open_parts
from endoshot.engine.run.validation import choose_variant
from endoshot.loaders.common.errors import listed
from endoshot.loaders.tables.classes import GROUPS

FOLDS = (
    "Each frame has the scores of the fold that tested it. A class's AUROC and average precision are taken within "
    "each fold, and averaged over the folds that define them."
)
ROTATIONS = (
    "Each class has its scores from the turn in which it was unseen. The top-k metrics would rank different models' "
    "scores against each other, so they are undefined."
)


def method_notes(data: ReportData) -> dict[str, list[str]]:
    """Sentences by topic."""
    notes = {
        "Groups": merged(data.variants, _groups),
        "Unseen text": merged(data.variants, _unseen_text),
        "Backbone": merged(data.variants, _backbone),
        "Shuffled text": merged(data.variants, _shuffled),
        "Folds": [] if data.pooling.folds is None else [FOLDS],
        "Rotations": [ROTATIONS] if data.pooling.is_rotated else [],
        "Sweeps": list(_winners(data)),
    }
    return {topic: sentences for topic, sentences in notes.items() if sentences}


def _groups(variant: Method) -> Iterator[str]:
    yield " ".join(f"In {group}: {listed(own)}." for group in GROUPS if (own := variant.members(group)))


def _unseen_text(variant: Method) -> Iterator[str]:
    settings, routes = variant.record.settings, []
    if settings.consistency_weight > 0 and not settings.compares_directly:
        routes.append("the consistency loss")
    if settings.normalize == "zscore":
        routes.append("the z-score statistics")
    elif settings.head == "adapter":
        routes.append("the mean over classes")
    groups = [group for group in (("s1",) if settings.no_s2_text else ("s1", "s2")) if variant.has(group)]
    if routes and groups and settings.trained_epochs:
        withheld = "; that of s2 is kept out" if settings.no_s2_text and variant.has("s2") else ""
        yield f"The text of {' and '.join(groups)} enters training through {' and '.join(routes)}{withheld}."


def _backbone(variant: Method) -> Iterator[str]:
    if variant.record.settings.is_pretrained:
        yield "Unseen means unseen in this training: the backbone's own training data may show those classes."
    if not variant.record.settings.trained_epochs and not variant.record.settings.shuffle_text:
        yield "No epoch is trained."


def _shuffled(variant: Method) -> Iterator[str]:
    if variant.record.settings.shuffle_text:
        yield "A control: each class has another's vector, so unseen classes are expected near chance."


def _winners(data: ReportData) -> Iterator[str]:
    parts = _trained_parts(data.run)
    for variant in data.variants:
        winners = {folder: choose_variant(part, variant.name) for folder, part in parts.items()}
        if set(winners.values()) - {variant.name}:
            won = ", ".join(f"{own} in {folder}" for folder, own in winners.items())
            yield f"The sweep {variant.name} was won on validation by {won}. The settings shown are the first's."


def _trained_parts(run: Run) -> dict[str, Run]:
    """With folds and rotations together, each turn of each fold."""
    found: dict[str, Run] = {}
    for folder, part in open_parts(run).items():
        found |= {f"{folder}/{name}": turn for name, turn in open_parts(part).items()} or {folder: part}
    return found
