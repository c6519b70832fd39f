"""The commands that read a run folder: `status` and `report`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import endoshot


def configure_status(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")


def status(arguments: Namespace) -> int:
    """Show what is done, running, failed and left in a run folder."""
    from endoshot.engine.run.status import format_status

    print(format_status(endoshot.status(arguments.folder)))
    return 0


def configure_report(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="the folder that train or study wrote")
    add("--all-variants", action="store_true", help="also give test figures for those that lost a sweep")


def report(arguments: Namespace) -> int:
    """Write the report of a run, which may still be going."""
    print(endoshot.write_report(arguments.folder, arguments.all_variants))
    return 0
