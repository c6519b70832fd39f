"""Folds and rotations: the ordinary runs that one command stands for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from endoshot.engine.plan.inputs import variant_classes
from endoshot.engine.run.folder import RECORD, Parts, open_run
from endoshot.engine.settings import Options, Settings
from endoshot.loaders.common.errors import InputError, refuse
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.frames import Frames, repeated_frames, video_names
from endoshot.loaders.tables.patients import by_patient

VALIDATED = 1 / 5  # of the videos that a fold does not test


class Part(NamedTuple):
    folder: str
    """Within the run folder; empty for a run that has no parts."""
    table: Frames
    variants: dict[str, Settings]


def plan_parts(
    table: Frames, classes: Classes, variants: Mapping[str, Settings], options: Options, first_rules: bool
) -> tuple[list[Part], dict[str, Parts]]:
    """The runs that train; and by folder those that pool others, the innermost first."""
    parts, pools = [Part("", table, dict(variants))], dict[str, Parts]()
    if options.folds:
        tables = fold_tables(table, options.folds, options.independent_frames, first_rules=first_rules)
        parts = [Part(f"fold-{k}", own, dict(variants)) for k, own in enumerate(tables)]
        pools[""] = Parts("folds", [part.folder for part in parts])
    if options.rotate_unseen:
        turns = {
            f"unseen-{column}": {name: _rotated(name, s, classes, column) for name, s in variants.items()}
            for column in range(len(classes.names))
        }
        pools = {part.folder: Parts("rotations", list(turns)) for part in parts} | pools
        parts = [
            Part(str(Path(part.folder, name)), part.table, own)
            for part in parts
            for name, own in turns.items()
        ]
    names = {name.casefold() for own, settings in variants.items() for name in (own, settings.sweep or "")}
    if taken := names.intersection(folder for pool in pools.values() for folder in pool.folders):
        raise InputError(f"variant name {min(taken)!r} is the folder of a fold or rotation; choose another")
    return parts, pools


def compare_parts(out: Path, pools: Mapping[str, Parts]) -> None:
    """Refuse a folder that was divided otherwise."""
    for folder in reversed(list(pools) or [""]):
        if (out / folder / RECORD).exists() and (was := open_run(out / folder).record.parts) != pools.get(
            folder
        ):
            had = f"{len(was.folders)} {was.kind}" if was else "no folds or rotations"
            raise InputError(
                f"{out / folder} holds a different run, with {had}. Restore --folds and --rotate-unseen to resume, "
                "or choose another --out."
            )


def fold_tables(
    table: Frames, count: int, independent_frames: bool, first_rules: bool = False
) -> list[Frames]:
    """The table with each fold's splits. For `first_rules`, see `Record.has_first_rules`."""
    videos = video_names(table) if first_rules else by_patient(table)
    if "" in videos and not independent_frames:
        raise InputError(
            f"{table.where(videos.index(''))}: --folds divides by video, and this row names none. Fill the column "
            "'video', or give --independent-frames if no two such frames come from one video or patient"
        )
    videos = [video or path for video, path in zip(videos, table.paths, strict=True)]
    refuse(repeated_frames(replace(table, splits=np.full(len(table), "test"))))
    sizes, tables = Counter(videos), []
    folds = _given_folds(table, videos, count) if any(table.folds) else _even_folds(table, sizes, count)
    for k, tested in enumerate(folds):
        if sum(map(len, others := folds[k + 1 :] + folds[:k])) < 2:
            raise InputError(
                f"{table.table}: beside fold {k}, too few videos are left to train and to validate on"
            )
        splits = dict.fromkeys(_validated(others, sizes, first_rules), "val") | dict.fromkeys(tested, "test")
        tables.append(replace(table, splits=np.array([splits.get(video, "train") for video in videos])))
    return tables


def _validated(folds: list[list[str]], sizes: Mapping[str, int], first_rules: bool) -> list[str]:
    """At even steps through the first folds. A fold's first videos are its longest, or all from one class's folder.

    A video that alone has twice the validation's share of the frames is left to train.
    """
    lengths = [sizes[video] for fold in folds for video in fold]
    count, videos = max(1, round(VALIDATED * len(lengths))), list[str]()
    longest = max(2 * VALIDATED * sum(lengths), min(lengths))
    for fold in folds:
        if len(videos) < count:
            videos += [video for video in fold if first_rules or sizes[video] <= longest]
    return videos[:count] if first_rules else [videos[i * len(videos) // count] for i in range(count)]


def _even_folds(table: Frames, sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """The longest video first, each into the fold with the fewest frames. No label has a say."""
    folds = [list[str]() for _ in range(count)]
    if len(sizes) < count:
        units = "videos or patients" if any(table.patients) else "videos"
        raise InputError(f"--folds {count}: {table.table} has only {len(sizes)} {units}")
    frames = np.zeros(count, int)
    for video in sorted(sizes, key=lambda video: (-sizes[video], video)):
        folds[k := int(frames.argmin())].append(video)
        frames[k] += sizes[video]
    return folds


def _given_folds(table: Frames, videos: list[str], count: int) -> list[list[str]]:
    homes: dict[str, str] = {}
    for row, (video, fold) in enumerate(zip(videos, table.folds, strict=True)):
        if not fold:
            raise InputError(f"{table.where(row)}: no fold, though other rows have one")
        if homes.setdefault(video, fold) != fold:
            who = f"video {video} or its patient" if any(table.patients) else f"video {video}"
            raise InputError(f"{table.where(row)}: {who} is in fold {fold} here, and in {homes[video]} above")
    names = sorted(set(homes.values()), key=lambda name: (len(name), name))
    if len(names) != count:
        raise InputError(
            f"--folds {count}: the column 'fold' of {table.table} has {len(names)}: {', '.join(names[:20])}"
        )
    return [sorted(video for video, home in homes.items() if home == name) for name in names]


def _rotated(name: str, settings: Settings, classes: Classes, column: int) -> Settings:
    """That class alone is `s2`. The other `s1` classes stay so, for the choice of epoch, and the rest are seen."""
    groups = [group if group == "s1" else "seen" for group in variant_classes(classes, name, settings).groups]
    groups[column] = "s2"
    return replace(settings, groups=dict(zip(classes.names, groups, strict=True)))
