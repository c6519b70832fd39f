"""SurgToolLoc: one table that lists, for each clip, the tools installed on the robot."""

from endoshot.loaders.errors import InputError
from endoshot.loaders.importers.columns import Columns
from endoshot.loaders.importers.rows import Dataset, Request
from endoshot.loaders.importers.table import by_path
from endoshot.loaders.table import open_table

COLUMNS = Columns(path="clip_name", labels="tools_present")


def read(request: Request) -> Dataset:
    """Every frame that is taken from a clip gets the clip's tools."""
    files = request.label_files("*.csv")
    files = [file for file in files if file.name.lower().startswith("labels")] or files
    dataset = by_path(request, [open_table(file, COLUMNS.named) for file in files], COLUMNS)
    if not dataset.problems and all(row.number is None for row in dataset.rows):
        raise InputError(f"{request.source}: none of its clips is here; give their folder with --images")
    dataset.names = sorted(set(dataset.names))
    dataset.warnings.append(
        "a tool that is installed need not be in view, so frames have labels too many; and clips of one operation "
        "may lie in two splits, as the table does not say which belong together"
    )
    return dataset
