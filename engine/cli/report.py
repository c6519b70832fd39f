"""Write the report of a run, which may still be going."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder that train or study wrote")


def run(arguments: Namespace) -> int:
    from endoshot.engine.train.record import report_run

    print(report_run(arguments.folder))
    return 0
