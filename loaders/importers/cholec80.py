"""Cholec80 and m2cai16-tool: one table per video, with `Frame` and a 0/1 column per instrument."""

import re

from endoshot.loaders.errors import InputError, refuse
from endoshot.loaders.importers.join import LabelledVideo, join_by_number
from endoshot.loaders.importers.rows import Dataset, Request
from endoshot.loaders.table import Table, name_key, open_table, parse_flag, parse_whole_number

TOOL_FILE = re.compile(r"(video[0-9]+)[-_]tool|(tool_video_[0-9]+)", re.IGNORECASE)
EXPECTED = ("Frame", "Grasper", "Bipolar", "Hook", "Scissors", "Clipper", "Irrigator", "SpecimenBag")


def read(request: Request) -> Dataset:
    """Read `videoNN-tool.txt` or `tool_video_NN.txt` files. Phase and timestamp files are passed over."""
    dataset, videos = Dataset(), []
    for file in request.label_files("*.txt"):
        match = TOOL_FILE.fullmatch(file.stem)
        if match or file == request.source:
            name = (match[1] or match[2]) if match else file.stem
            videos.append(LabelledVideo(file, name, _labels(open_table(file, EXPECTED), dataset)))
    if not videos:
        raise InputError(f"{request.source}: no file named like video01-tool.txt or tool_video_01.txt")
    return join_by_number(request, videos, dataset)


def _labels(table: Table, dataset: Dataset) -> dict[int, list[str]]:
    frame_at = table.column("Frame")
    tools = {name: table.column(name) or 0 for at, name in enumerate(table.header) if name and at != frame_at}
    if dataset.names and set(map(name_key, tools)) != set(map(name_key, dataset.names)):
        table.complain(table.header_row, f"other columns than the first file's: {', '.join(dataset.names)}")
    refuse(table.problems)
    dataset.names = dataset.names or list(tools)
    labels: dict[int, list[str]] = {}
    for row, cells in table.rows():
        frame = parse_whole_number(cells[frame_at or 0])
        flags = {name: parse_flag(cells[at]) for name, at in tools.items()}
        if unclear := [name for name, flag in flags.items() if flag is None]:
            table.complain(row, f"column {unclear[0]!r} holds {cells[tools[unclear[0]]]!r}, not 0 or 1")
        elif frame is None:
            table.complain(row, f"frame {cells[frame_at or 0]!r} is not a whole number in plain digits")
        elif frame in labels:
            table.complain(row, f"frame {frame} is listed twice")
        else:
            labels[frame] = [name for name, flag in flags.items() if flag]
    dataset.problems += table.problems
    return labels
