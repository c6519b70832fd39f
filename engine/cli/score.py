"""Print the metrics of any model's scores, as CSV."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "scores", type=Path, metavar="SCORES", help="a table of `path` and one column per class"
    )
    parser.add_argument("--frames", type=Path, required=True, help="the frames table")
    parser.add_argument("--classes", type=Path, required=True, help="the classes table")
    parser.add_argument(
        "--root", type=Path, metavar="DIR", help="folder that the table's paths are relative to"
    )


def run(arguments: Namespace) -> int:
    from endoshot.engine.inference.score import score
    from endoshot.loaders.table import format_table

    values = score(arguments.scores, arguments.frames, arguments.classes, arguments.root)
    print(
        format_table(("group", "metric", "value"), [(*key, value) for key, value in values.items()]), end=""
    )
    return 0
