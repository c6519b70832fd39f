"""Print the metrics of any model's scores, as CSV."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import endoshot
from endoshot.engine.cli.declared import call_with
from endoshot.loaders.tables.csv_io import format_table
from endoshot.loaders.tables.frames import SPLITS


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("scores", type=Path, metavar="SCORES", help="a table of `path` and one column per class")
    add("--frames", type=Path, required=True, help="the frames table")
    add("--classes", type=Path, required=True, help="the classes table")
    add("--root", type=Path, metavar="DIR", help="folder that the table's paths are relative to")
    add("--split", type=str.lower, choices=(*SPLITS, "all"), help="default: test; all needs no such column")
    add("--allow-missing", action="store_true", help="score SCORES though it lacks some test frames")
    add("--into", type=Path, metavar="DIR", help="add the scores to this run's results and report")
    add("--name", help="what --into calls the method")
    add("--replicate", type=int, default=0, metavar="I", help="for a method that has several, in order")


def run(arguments: Namespace) -> int:
    rows = [(*key, value) for key, value in call_with(endoshot.score, vars(arguments)).items()]
    print(format_table(("group", "metric", "value"), rows), end="")
    return 0
