"""What a reader must know of how a run was made. None of it is a fault, so none of it is a warning."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from endoshot.engine.report.data import Method, ReportData, merged
from endoshot.engine.report.wording import counted, in_a_row
from endoshot.engine.run.pooling import trained_parts
from endoshot.engine.run.validation import choose_variant
from endoshot.loaders.common.errors import listed
from endoshot.loaders.tables.classes import GROUPS

FOLDS = (
    "Each frame has the scores of the fold that tested it. A class's AUROC and average precision are taken within "
    "each fold, and averaged over the folds that define them."
)
UNTRAINED = (
    "The untrained model scores a frame by its cosine to each class's z-scored vector from the model's own text "
    "tower, as --head none does."
)
ROTATIONS = (
    "Each class has its scores from the turn in which it was unseen. The top-k metrics would rank different models' "
    "scores against each other, so they are undefined."
)


def summary(data: ReportData) -> str:
    """What was trained on what, and how it was tested."""
    shown = [one for one in data.variants if one.name not in data.withheld]
    record, parts, source = shown[0].record, trained_parts(data.run), Path(data.run.record.root).name
    records = [next(iter(part.record.variants.values())) for part in parts.values()] or [
        v.record for v in shown
    ]
    least, *_, most = sorted([one.frames.get("train", 0) for one in records] * 2)
    subject = f"{shown[0].title} was" if len(shown) == 1 else f"{len(shown)} methods were"
    if len(shown) > 1 and len(models := {one.title.split(", ")[0] for one in shown}) <= 3:
        subject = f"{len(shown)} methods with {in_a_row(sorted(models))} were"
    if not most or all(one.record.settings.head == "none" for one in shown):
        return f"{subject} tested on {_tested(data)} of {source}, with no training on these data."
    frames = f"{least:,} to {most:,}" if least < most else f"{most:,}"
    text = f"{subject} trained on {frames} frames of {source}{' at a time' if parts else ''}"
    text += f", and tested on {_tested(data)}"
    if data.pooling.folds is not None:
        text += f", by {len(data.fold_rows)}-fold cross-validation"
    elif data.videos is not None and not data.run.record.shared_videos:
        text += " that had no part in training"
    total, unseen = len(record.classes.names), sum(group != "seen" for group in record.classes.groups)
    if data.pooling.is_rotated:
        text += f". Each of the {total} classes is unseen in turn"
    elif len({one.record.classes.groups for one in shown}) > 1:
        text += f". The methods differ in which of the {total} classes are unseen"
    else:
        text += f". Of {counted(total, 'class')}, {unseen or 'none'} {'are' if unseen > 1 else 'is'} unseen"
    shots = [one.record.settings.shots > 0 for one in shown]
    if any(shots):
        whose = "a few example frames" if all(shots) else "the example frames that some methods get"
        return f"{text}, but for {whose} (few-shot)."
    return f"{text} in training (zero-shot)." if unseen else f"{text}."


def basis(data: ReportData) -> str:
    """The end of every caption."""
    counts = sorted({len(one.finished) for one in data.scored if not one.is_other}) or [0]
    replicates = (
        counted(counts[-1], "replicate") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} replicates"
    )
    folds = "one split" if data.pooling.folds is None else counted(len(data.fold_rows), "fold")
    turns = ", each class unseen in turn" if data.pooling.is_rotated else ""
    return f"Tested on {_tested(data)}; {folds}{turns}; {replicates}."


def _tested(data: ReportData) -> str:
    videos = "" if data.videos is None else f" from {counted(data.videos.max() + 1, 'video')}"
    return counted(len(data.frames), "frame") + videos


def method_notes(data: ReportData) -> dict[str, list[str]]:
    """Sentences by topic."""
    variants = [one for one in data.variants if one.name not in data.withheld]
    notes = {
        "Groups": merged(variants, _groups),
        "Unseen text": merged(variants, _unseen_text),
        "Backbone": merged(variants, _backbone),
        "Untrained": [UNTRAINED] if any(one.is_baseline for one in data.scored) else [],
        "Few-shot": merged(variants, _examples),
        "Video context": merged(variants, _context),
        "Shuffled text": merged(variants, _shuffled),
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
    if variant.record.settings.head == "ridge":
        yield "The head is fitted in closed form, without epochs."
    elif not variant.record.settings.trained_epochs and not variant.record.settings.shuffle_text:
        yield "No epoch is trained."


def _examples(variant: Method) -> Iterator[str]:
    if variant.record.settings.shots:
        yield "This is few-shot: each replicate draws example frames of the unseen classes from the training videos."


def _context(variant: Method) -> Iterator[str]:
    if variant.record.settings.context == "video":
        yield "A frame's score uses other frames of its video, without their labels, so it needs the whole recording."


def _shuffled(variant: Method) -> Iterator[str]:
    if variant.record.settings.shuffle_text:
        yield "A control: each class has another's vector, so unseen classes are expected near chance."


def _winners(data: ReportData) -> Iterator[str]:
    parts = trained_parts(data.run).values()
    for variant in data.variants:
        winners = Counter(choose_variant(part, variant.name) for part in parts)
        if winners.keys() - {variant.name}:
            won = ", ".join(f"{own} in {count} of {len(parts)} parts" for own, count in winners.items())
            yield f"The sweep {variant.name} was won on validation by {won}. The settings shown are the first's."
