"""What produced a run: its frames, its settings and the epochs that it kept."""

import contextlib
import re
import shlex
from statistics import median

from endoshot.engine.report.data import Method, ReportData
from endoshot.loaders.tables.classes import sentences

USED = {
    "examples": "example frames",
    "train": "training frames used",
    "val": "validation frames used",
    "test": "test frames used",
}

Facts = dict[str, list[str]]
"""By name, one value if all variants agree, or else one for each variant."""


def frame_counts(data: ReportData) -> Facts:
    def counts(variant: Method) -> dict[str, str]:
        used = {USED.get(split, split): n for split, n in variant.record.frames.items()}
        left_out = {f"left out: {reason}": n for reason, n in variant.record.left_out.items()}
        return {name: f"{n:,}" for name, n in (used | left_out).items()}

    return _side_by_side([counts(variant) for variant in data.variants], "0")


def settings(data: ReportData) -> Facts:
    def texts(variant: Method) -> dict[str, str]:
        values: dict[str, object] = {"replicates": variant.record.replicates}
        parts = [one.in_use for one in variant.by_part]
        for name in vars(variant.record.settings):
            if own := dict.fromkeys(_text(part[name]) for part in parts if name in part):
                values[name] = " or ".join(own)
        if data.pooling.is_rotated:  # each turn has its own, and the notes on the method give the rule
            values.pop("groups", None)
        if variant.record.init_digest:
            values["fingerprint of init"] = variant.record.init_digest
        if models := dict.fromkeys(str(one.pretrained) for one in variant.records if one.pretrained):
            values["pretrained model"] = " or ".join(models)
        values |= {f"fingerprint of {name}": digest for name, digest in variant.record.sources.items()}
        return {name: _text(value) for name, value in values.items()}

    columns = [texts(variant) for variant in data.variants]
    facts = _side_by_side(columns, "none")
    for name in facts.keys() & vars(data.variants[0].record.settings).keys():
        if len(used := {column[name] for column in columns if name in column}) == 1:
            facts[name] = list(used)
    return facts


def known_paths(data: ReportData) -> list[str]:
    """Texts that may be absolute paths."""
    record, words = data.run.record, []
    with contextlib.suppress(ValueError):  # a Python call may record any text as its command
        words = [word.partition("=")[2] if word[:2] == "--" else word for word in shlex.split(record.command)]
    values = {str(value) for one in data.variants for own in one.by_part for value in vars(own).values()}
    apart = [path for text in (*words, *values) for path in re.split(r" ?\+ ?(?=/)", text)]  # as in A+B
    return [f"{record.root}/...", f"{data.run.folder.absolute()}/...", *apart]


def chosen_epochs(data: ReportData) -> list[str]:
    found = []
    for variant in data.variants:
        epochs = sorted(outcome.best_epoch for outcome in variant.finished.values() if outcome.best_epoch)
        if epochs and variant.name not in data.withheld:
            span = f" (from {epochs[0]} to {epochs[-1]})" if epochs[0] < epochs[-1] else ""
            found.append(f"{variant.title}: {median(epochs):g} of {variant.record.settings.epochs}{span}")
    return found


def _side_by_side(columns: list[dict[str, str]], absent: str) -> Facts:
    rows = {name: [column.get(name, absent) for column in columns] for column in columns for name in column}
    return {name: row[:1] if len(set(row)) == 1 else row for name, row in rows.items()}


def _text(value: object) -> str:
    if isinstance(value, dict):
        return (
            ", ".join(f"{name}: {' '.join(sentences(text))}" for name, text in value.items())
            or "as in the table"
        )
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else str(value)
