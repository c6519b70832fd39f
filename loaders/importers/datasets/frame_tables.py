"""Datasets with a table for each video: a frame's number, and a 0/1 column for each instrument."""

import re
from dataclasses import replace
from pathlib import Path

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers.formats.any_table import by_frame
from endoshot.loaders.importers.known_classes import CHOLEC80
from endoshot.loaders.importers.matching.numbering import Counting
from endoshot.loaders.importers.reading import Columns, Dataset, Request
from endoshot.loaders.tables.csv_io import open_bare_table, open_table

CHOLEC80_FILE = re.compile(r"^(video[0-9]+)[-_]tool$|^(tool_video_[0-9]+)$", re.IGNORECASE)
CATARACTS_FILE = re.compile(r"(?:train|test|dev)[0-9]+", re.IGNORECASE)
HEICHOLE_FILE = re.compile(r"(.+)_Annotation_Instrument", re.IGNORECASE)
COLUMNS = Columns(frame="Frame")
EVALUATED = "to_be_evaluated"


def read_cholec80(request: Request) -> Dataset:
    """Read `videoNN-tool.txt`, or m2cai16-tool's `tool_video_NN.txt`. Phase and timestamp files are passed over."""
    files = request.label_files("*.txt", CHOLEC80_FILE, "video01-tool.txt or tool_video_01.txt")
    tables = (open_table(file, ["Frame", *CHOLEC80]) for file in files)
    return by_frame(request, tables, COLUMNS, Counting(), lambda stem: CHOLEC80_FILE.sub(r"\1\2", stem))


def read_cataracts(request: Request) -> Dataset:
    """Read `train01.csv` and its like, whose names give the split. 0.5 means that its experts disagree.

    Three editions share those names. 2017's labels tools, 2018's does so again and adds the tray, and 2020's steps.
    """
    files = request.label_files("*.csv", CATARACTS_FILE, "train01.csv")
    files = [file for file in files if "2017" in request.below_source(file)] or files
    tables = [
        open_table(file, ["Frame"]) for file in files if "tray" not in request.below_source(file).lower()
    ]
    if not (tables := [table for table in tables if not table.has("Steps")]):
        raise InputError(
            f"{request.source}: labels no tools under the microscope; give the edition of 2017 or 2018"
        )
    tables = [table for table in tables if not table.has(EVALUATED)] or tables
    keep = EVALUATED if tables[0].has(EVALUATED) else None
    columns = Columns(frame="Frame", keep=keep, first_frame=1, half="skip")
    for micro in filter(Path.is_dir, (request.image_root / "micro", request.image_root / "videos/micro")):
        request = replace(request, images=micro)  # the tray's videos lie beside it, under the same names
    counting = Counting("frame-from-1", rates=(30, 29.18), is_native=True, is_dense=True)
    dataset = by_frame(request, tables, columns, counting)
    for row in dataset.rows:
        if row.video.lower().startswith("dev"):
            row.split = "val"
    return dataset


def read_heichole(request: Request) -> Dataset:
    """Read the tables of 21 instrument categories, which have no header. The detailed ones are passed over."""
    tools = ("grasper", "clipper", "coagulation", "scissors", "suction-irrigation", "specimen bag", "stapler")
    reserved = [f"reserved {number}" for number in range(7, 20)]
    files = request.label_files("*.csv", HEICHOLE_FILE, "Hei-Chole1_Annotation_Instrument.csv")
    tables = (open_bare_table(file, ["frame", *tools, *reserved, "undefined shaft"]) for file in files)
    counting = Counting(rates=(25, 50), is_native=True, is_dense=True)
    return by_frame(request, tables, COLUMNS, counting, lambda stem: HEICHOLE_FILE.sub(r"\1", stem), reserved)
