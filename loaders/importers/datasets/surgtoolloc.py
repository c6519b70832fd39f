"""SurgToolLoc: one table that lists, for each clip, the tools installed on the robot."""

from pathlib import Path

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers.formats.any_table import by_path
from endoshot.loaders.importers.reading import Columns, Dataset, Request, Row
from endoshot.loaders.media.crop import Crop
from endoshot.loaders.tables.csv_io import open_table
from endoshot.loaders.tables.frame_order import in_number_order

COLUMNS = Columns(path="clip_name", labels="tools_present")
BAR = Crop(bottom=15)  # the robot writes the names of its tools there
RUNS = 20  # of neighbouring clips, each of which stands for a video


def read(request: Request) -> Dataset:
    """Every frame that is taken from a clip gets the clip's tools."""
    files = request.label_files("*.csv")
    files = [file for file in files if file.name.lower().startswith("labels")] or files
    dataset = by_path(request, [open_table(file, COLUMNS.named) for file in files], COLUMNS)
    if not dataset.problems and all(row.number is None for row in dataset.rows):
        raise InputError(f"{request.source}: none of its clips is here; give their folder with --images")
    dataset.crop = BAR
    dataset.names = sorted(set(dataset.names))
    dataset.notes.append(f"neighbouring clips count as one video: {_join_neighbours(dataset.rows)} such runs")
    dataset.warnings.append(
        "SurgToolLoc labels the tools that are installed, whether they are in view or not"
    )
    return dataset


def _join_neighbours(rows: list[Row]) -> int:
    """The table names no operations, but an operation's clips are numbered in a row. Returns the number of runs.

    A run is far longer than an operation, and ends only where the tools change.
    """
    tools = {row.path: set(row.labels) for row in rows}
    clips = sorted(tools, key=lambda path: in_number_order(path.stem))
    videos: dict[Path, str] = {}
    start = 0
    for place, clip in enumerate(clips):
        if place - start >= len(clips) / RUNS and tools[clip] != tools[clips[place - 1]]:
            start = place
        videos[clip] = clips[start].stem
    for row in rows:
        row.video = videos[row.path]
    return len(set(videos.values()))
