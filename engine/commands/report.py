"""Write the report of a run, which may still be going."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder that train or study wrote")


def run(arguments: Namespace) -> int:
    from endoshot.engine.report import write_report
    from endoshot.engine.results import write_results
    from endoshot.engine.runs import open_run

    write_results(open_run(arguments.folder))
    print(write_report(arguments.folder))
    return 0
