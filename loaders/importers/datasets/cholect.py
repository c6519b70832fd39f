"""CholecT45 and CholecT50, which label each second with triplets of an instrument, a verb and a target."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.formats.any_table import by_frame
from endoshot.loaders.importers.matching.by_number import FramesByNumber, LabelledVideo
from endoshot.loaders.importers.matching.naming import video_number
from endoshot.loaders.importers.matching.numbering import FPS, Counting
from endoshot.loaders.importers.reading import Columns, Dataset, Request, Row, read_json
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.csv_io import open_bare_table, plain_name, text_lines

VIDEO_FILE = re.compile(r"VID[0-9]+", re.IGNORECASE)
COUNTING = Counting("from-0", in_seconds=True)
KINDS = ("instrument", "triplet", "verb", "target")
TRIPLET, INSTRUMENT = 0, 1  # their places among a triplet's 15 numbers in CholecT50
NO_INSTRUMENT = -1
LEAST_VIDEOS = 3  # that show an unseen triplet, so that each split can
IDLE = "null_verb"
FOLDS = {  # the official ones (Nwoye and Padoy, arXiv 2204.05235); CholecT45 lacks each one's last video
    "1": (79, 2, 51, 6, 25, 14, 66, 23, 50, 111),
    "2": (80, 32, 5, 15, 40, 47, 26, 48, 70, 96),
    "3": (31, 57, 36, 18, 52, 68, 10, 8, 73, 103),
    "4": (42, 29, 60, 27, 65, 75, 22, 49, 12, 110),
    "5": (78, 43, 62, 35, 74, 1, 56, 4, 13, 92),
}


def read_t45(request: Request) -> Dataset:
    """Read `instrument/VIDNN.txt`, with a flag for each entry of `dict/instrument.txt`; or the same for `triplet`."""
    kind = "triplet" if request.triplets else "instrument"
    found = request.label_files("*.txt", VIDEO_FILE, "VID01.txt")
    files = [file for file in found if file.parent.name.lower() not in set(KINDS) - {kind}]
    if not files:
        raise InputError(
            f"{request.source}: has no folder {kind}; --triplets chooses between instrument and triplet"
        )
    top = files[0].parent.parent if files[0].parent.name.lower() == kind else files[0].parent
    dictionary = next((f for f in files_below(top, (".txt",)) if f.name.lower() == f"{kind}.txt"), None)
    if dictionary is None:
        raise InputError(f"{top}: has no dict/{kind}.txt, which names the columns")
    entries = _entries(dictionary)
    names = list(map(_as_words, entries))
    tables = (open_bare_table(file, ["frame", *names]) for file in files)
    request = replace(request, images=request.images or top)
    dataset = by_frame(request, tables, Columns(frame="frame"), COUNTING)
    dataset.read.add(dictionary)
    _add_folds(dataset)
    return _draft_triplets(dataset, entries) if request.triplets else dataset


def read_t50(request: Request) -> Dataset:
    """Read `VIDNN.json` files, keeping each triplet or its instrument."""
    dataset, videos, entries = Dataset(), [], dict[str, None]()
    kind, column = ("triplet", TRIPLET) if request.triplets else ("instrument", INSTRUMENT)
    for file in request.label_files("*.json"):
        if video_number(file.stem) is None and file != request.source:
            continue
        content, video = read_json(file), LabelledVideo(file, plain_name(file).stem)
        dataset.read.add(file)
        with dataset.parsing(file, "not as CholecT50 writes it"):
            names = {int(key): str(name) for key, name in content["categories"][kind].items()}
            for second, triplets in content["annotations"].items():
                with dataset.parsing(f"{file}, frame {second}", "not as CholecT50 writes it"):
                    shown = {triplet[column] for triplet in triplets} - {NO_INSTRUMENT}
                    video.rows[int(second) * FPS] = Row([_as_words(names[number]) for number in shown])
            entries |= dict.fromkeys(names[key] for key in sorted(names) if key != NO_INSTRUMENT)
            videos.append(video)
    if not videos and not dataset.problems:
        dataset.problems.append(f"{request.source}: no file named like VID01.json")
    dataset.names = list(map(_as_words, entries))
    FramesByNumber(request, dataset, COUNTING).join(videos)
    _add_folds(dataset)
    return _draft_triplets(dataset, list(entries)) if request.triplets else dataset


def _add_folds(dataset: Dataset) -> None:
    """Only where they can be used: each video has one, and each has a video."""
    homes = {number: fold for fold, numbers in FOLDS.items() for number in numbers}
    folds = {video: homes.get(video_number(video) or 0, "") for video in {row.video for row in dataset.rows}}
    if set(folds.values()) != set(FOLDS):
        dataset.notes.append("folds: none, as these videos do not fit the five official ones")
        return
    for row in dataset.rows:
        row.fold = folds[row.video]
    dataset.notes.append(f"folds: the official ones, with {len(folds)} videos; --folds 5 uses them")


def _entries(file: Path) -> list[str]:
    entries = {}
    for row, line in enumerate(text_lines(file), 1):
        if match := re.fullmatch(r"(-?[0-9]+)\s*:\s*(.+)", line.strip()):
            entries[int(match[1])] = match[2]
        elif line.strip():
            raise InputError(f"{file}, row {row}: needs a number and a name, as in 0:grasper")
    entries.pop(-1, None)  # stands for none
    if sorted(entries) != list(range(len(entries))):
        raise InputError(f"{file}: its numbers do not run from 0 without a gap")
    return [entries[number] for number in sorted(entries)]


def _as_words(entry: str) -> str:
    """`grasper,retract,cystic_duct` as words."""
    return " ".join(part.strip() for part in entry.split(","))


def _draft_triplets(dataset: Dataset, entries: Sequence[str]) -> Dataset:
    """Below the commonest quarter, every third triplet becomes unseen if each of its parts stays in a seen one."""
    parts = {_as_words(entry): [part.strip() for part in entry.split(",")] for entry in entries}
    frames = Counter(name for row in dataset.rows for name in set(row.labels))
    videos = Counter(name for name, _ in {(name, row.video) for row in dataset.rows for name in row.labels})
    least = min(LEAST_VIDEOS, len({row.video for row in dataset.rows}))
    shown = sorted(frames, key=lambda name: (-frames[name], name))
    holders = Counter(part for name in shown for part in parts[name])
    groups, turns = dict.fromkeys(parts, "seen"), itertools.cycle(("s2", "s1"))
    for name in shown[len(shown) // 4 :: 3]:
        parts_stay_seen = all(holders[part] > 1 for part in parts[name])
        if parts_stay_seen and videos[name] >= least and IDLE not in parts[name]:
            groups[name] = next(turns)
            holders.subtract(parts[name])
    dataset.draft = Classes(tuple(parts), tuple(groups.values()), tuple(map(_sentence, parts.values())))
    return dataset


def _sentence(parts: list[str]) -> str:
    instrument, *action = (part.replace("_", " ") for part in parts)
    if IDLE in parts or len(action) != 2:
        return f"The {instrument} is in view and does nothing."
    return f"The {instrument} is used to {action[0]} the {action[1]}."
