"""Print the metrics of any model's scores, as CSV."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    add, splits = parser.add_argument, ("train", "val", "test", "all")
    add("scores", type=Path, metavar="SCORES", help="a table of `path` and one column per class")
    add("--frames", type=Path, required=True, help="the frames table")
    add("--classes", type=Path, required=True, help="the classes table")
    add("--root", type=Path, metavar="DIR", help="folder that the table's paths are relative to")
    add(
        "--split",
        type=str.lower,
        choices=splits,
        help="the frames to score (default: test); all needs no column `split`",
    )
    add(
        "--allow-missing",
        action="store_true",
        help="score the test frames that SCORES has, though it lacks some",
    )
    add("--into", type=Path, metavar="DIR", help="add the scores to this run's results and report")
    add("--name", help="what --into calls the method")
    add("--replicate", type=int, default=0, metavar="I", help="for a method that has several, in order")


def run(arguments: Namespace) -> int:
    from endoshot.engine.inference.score import score
    from endoshot.loaders.tables.csv_io import format_table

    more = {key: getattr(arguments, key) for key in ("split", "allow_missing", "into", "name", "replicate")}
    values = score(arguments.scores, arguments.frames, arguments.classes, arguments.root, **more)
    rows = [(*key, value) for key, value in values.items()]
    print(format_table(("group", "metric", "value"), rows), end="")
    return 0
