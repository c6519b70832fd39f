"""Cholec80 and m2cai16-tool: one table per video, with `Frame` and a 0/1 column per instrument."""

import re
from pathlib import Path

from endoshot.loaders.importers.columns import Columns
from endoshot.loaders.importers.join import join_by_number
from endoshot.loaders.importers.known_classes import CHOLEC80
from endoshot.loaders.importers.rows import Dataset, Request
from endoshot.loaders.importers.table import by_frame, with_meanings
from endoshot.loaders.table import open_table, plain_name

TOOL_FILE = re.compile(r"(video[0-9]+)[-_]tool|(tool_video_[0-9]+)", re.IGNORECASE)
EXPECTED = ("Frame", *CHOLEC80)


def read(request: Request) -> Dataset:
    """Read `videoNN-tool.txt` or `tool_video_NN.txt` files. Phase and timestamp files are passed over."""
    files = request.label_files("*.txt", TOOL_FILE, "video01-tool.txt or tool_video_01.txt")
    tables = (open_table(file, EXPECTED) for file in files)
    return join_by_number(request, *by_frame(tables, with_meanings(Columns(frame="Frame"), request), _video))


def _video(file: Path) -> str:
    match = TOOL_FILE.fullmatch(stem := plain_name(file).stem)
    return (match[1] or match[2]) if match else stem
