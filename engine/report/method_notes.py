"""What a reader must know of how a run was made. None of it is a fault, so none of it is a warning."""

from collections import Counter
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import numpy as np

from endoshot.engine.report.data import Method, ReportData, merged
from endoshot.engine.report.titles import model_title
from endoshot.engine.report.wording import counted
from endoshot.engine.run.folder import MEAN, VariantRecord
from endoshot.loaders.common.errors import listed
from endoshot.loaders.tables.classes import GROUPS

FOLDS = (
    "Each frame has the scores of the fold that tested it. A class's AUROC and average precision are taken within "
    "each fold, and averaged over the folds that define them."
)
MEANINGS = {
    "Backbone": "Unseen means unseen in this training: a pretrained backbone may have seen those classes or videos.",
    "Untrained": "An untrained model scores a frame by its cosine to each class's vector, as --head none does.",
    "Ridge": "The ridge head is fitted in closed form, so it has no epochs and no loss curves.",
    "Few-shot": "Such a method also learns from example frames of the unseen classes, drawn from the training videos.",
    "Video context": (
        "With video context, a frame's score uses other frames of its video, without their labels. It needs the "
        "whole recording."
    ),
    "Shuffled text": (
        "A control: each class has another's vector. Unseen classes are expected near chance, except with the ridge "
        "head, which also uses any examples and the evidence that no seen class explains a frame."
    ),
    "Ensemble": "The ensemble is the mean of all replicates' scores, which endoshot predict gives.",
    "Added classes": "What is said here of training does not hold for a class that was added or reworded afterwards.",
    "Rotations": (
        "Each class has its scores from the turn in which it was unseen, so all are in the group s2. The top-k metrics "
        "would rank different models' scores against each other, and are left out."
    ),
}


def summary(data: ReportData) -> str:
    """What was trained on what, and how it was tested."""
    shown = [one for one in data.variants if one.name not in data.withheld]
    shown = [one for one in shown if one.record.settings.head != "none"] or shown
    record, source = shown[0].record, Path(data.run.record.root).name
    least, *_, most = sorted([own.frames.get("train", 0) for one in shown for own in one.records] * 2)
    subject = f"{shown[0].title} was" if len(shown) == 1 else f"{len(shown)} methods were"
    models = {model_title(settings.backbone) for one in shown for settings in one.by_part}
    if len(shown) > 1 and len(models) <= 3:
        subject = f"{len(shown)} methods with {' and '.join(sorted(models))} were"
    if not most or shown[0].record.settings.head == "none":
        return f"{subject} tested on {_tested(data)} of {source}, with no training on these data."
    frames = f"{least:,} to {most:,}" if least < most else f"{most:,}"
    text = f"{subject} trained on {frames} frames of {source}{' at a time' if data.parts else ''}"
    text += f", and tested on {_tested(data)}"
    if data.pooling.folds is not None:
        text += f", by {len(data.fold_rows)}-fold cross-validation"
    elif data.videos is not None and not data.run.record.shared_videos:
        is_started = any(settings.init for one in shown for settings in one.by_part)
        text += f" that had no part in {'this ' if is_started else ''}training"
    total, unseen = len(record.classes.names), sum(group != "seen" for group in record.classes.groups)
    if data.pooling.is_rotated:
        text += f". Each of the {total} classes is unseen in turn"
    elif len({tuple(one.members("seen")) for one in shown}) > 1:
        text += f". The methods differ in which of the {total} classes are unseen"
    else:
        text += f". Of {counted(total, 'class')}, {unseen or 'none'} {'are' if unseen > 1 else 'is'} unseen"
    if any(one.record.settings.shots for one in shown):
        is_all = all(one.record.settings.shots for one in shown)
        whose = "a few example frames (few-shot)" if is_all else "the example frames of the few-shot methods"
        return f"{text}, but for {whose}."
    return f"{text} in training (zero-shot)." if unseen else f"{text}."


def basis(data: ReportData) -> str:
    """The end of every caption."""
    counts = sorted({len(one.finished) for one in data.scored if not one.is_other}) or [0]
    replicates = (
        counted(counts[-1], "replicate") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} replicates"
    )
    others = (one for one in data.scored if one.is_other and not one.is_untrained and one.name != MEAN)
    if unlike := [f"{len(one.finished)} for {one.title}" for one in others if [len(one.finished)] != counts]:
        replicates += f" ({listed(unlike)})"
    if (runs := data.variants[0].record.runs) > 1:
        replicates += f", each the mean of up to {runs} folds' models"
    folds = "one split" if data.pooling.folds is None else counted(len(data.fold_rows), "fold")
    turns = ", each class unseen in turn" if data.pooling.is_rotated else ""
    return f"Tested on {_tested(data)}; {folds}{turns}; {replicates}."


def _tested(data: ReportData) -> str:
    videos = "" if data.videos is None else f" from {counted(data.videos.max() + 1, 'video')}"
    patients = f" of {counted(data.patients, 'patient')}" if data.patients else ""
    return counted(len(data.frames), "frame") + videos + patients


def method_notes(data: ReportData) -> dict[str, list[str]]:
    """Sentences by topic."""
    variants = [one for one in data.variants if one.name not in data.withheld]
    used = [settings for one in variants for settings in one.by_part]
    applying = {
        "Backbone": any(one.is_pretrained or one.init for one in used),
        "Untrained": any(one.is_untrained for one in data.scored),
        "Ridge": any(one.head == "ridge" for one in used),
        "Few-shot": any(one.shots for one in used),
        "Video context": any(one.context == "video" for one in used),
        "Shuffled text": any(one.shuffle_text for one in used),
        "Ensemble": data.run.record.is_evaluation and MEAN in data.run.other_methods(),
        "Added classes": data.run.record.is_evaluation and any(one.head != "none" for one in used),
        "Rotations": data.pooling.is_rotated,
    }
    notes = {
        "Groups": merged(variants, _groups_between_turns if data.pooling.is_rotated else _groups),
        "Unseen text": merged(variants, _unseen_text),
        **{topic: [MEANINGS[topic]] for topic, applies in applying.items() if applies},
        "Folds": list(_folds(data)),
        "Sweeps": list(_winners(data)),
    }
    return {topic: sentences for topic, sentences in notes.items() if sentences}


def _groups(variant: Method) -> Iterator[str]:
    yield " ".join(f"In {group}: {listed(own)}." for group in GROUPS if (own := variant.members(group)))


def _groups_between_turns(variant: Method) -> Iterator[str]:
    is_s1 = np.any([np.equal(one.classes.groups, "s1") for one in variant.records], 0)
    s1 = listed(compress(variant.record.classes.names, is_s1))
    rule = f"these are in s1, and the others seen: {s1}" if s1 else "all classes are seen"
    yield f"Outside their turns, {rule}."


def _unseen_text(variant: Method) -> Iterator[str]:
    parts = len(variant.records)
    for text, count in Counter(text for one in variant.records for text in _routes(one)).items():
        yield f"{text}." if count == parts else f"{text} ({count} of {parts} parts)."


def _routes(record: VariantRecord) -> Iterator[str]:
    routes, settings, used = [], record.settings, record.classes.groups
    if settings.consistency_weight > 0 and not settings.compares_directly:
        routes.append("the consistency loss")
    if settings.normalize == "zscore":
        routes.append("the z-score statistics")
    elif settings.head in ("adapter", "ridge"):
        routes.append("the mean over classes")
    groups = [group for group in (("s1",) if settings.no_s2_text else ("s1", "s2")) if group in used]
    if routes and groups and settings.head != "none":
        withheld = "; that of s2 is kept out" if settings.no_s2_text and "s2" in used else ""
        yield f"The text of {' and '.join(groups)} enters training through {' and '.join(routes)}{withheld}"


def _folds(data: ReportData) -> Iterator[str]:
    if data.pooling.folds is None:
        return
    yield FOLDS
    shares = np.stack([data.frames.labels[rows].mean(0) for rows in data.fold_rows])
    counts = zip(data.variants[0].record.classes.names, ((shares > 0) & (shares < 1)).sum(0), strict=True)
    if fewer := [f"{name} ({count})" for name, count in counts if 0 < count < len(shares)]:
        yield f"Fewer than {len(shares)} folds define the AUROC of {listed(fewer, 40)}."


def _winners(data: ReportData) -> Iterator[str]:
    """A part has a winner once a replicate of it has finished."""
    for variant in data.variants:
        counts = Counter(name for part, name in variant.won if part.finished(name))
        if counts.keys() - {variant.name}:
            won = ", ".join(
                f"{own} in {count} of {len(data.parts)} parts" for own, count in counts.most_common()
            )
            yield f"The sweep {variant.name} went to {won}."
