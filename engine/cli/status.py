"""Show what is done, running, failed and left in a run folder."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")


def run(arguments: Namespace) -> int:
    from endoshot.engine.run.status import format_status, status

    print(format_status(status(arguments.folder)))
    return 0
