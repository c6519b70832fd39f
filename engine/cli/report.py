"""Write the report of a run, which may still be going."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder that train or study wrote")
    parser.add_argument(
        "--all-variants",
        action="store_true",
        help="give test figures also for the variants that lost a sweep",
    )


def run(arguments: Namespace) -> int:
    from endoshot.engine.train.record import report_run

    print(report_run(arguments.folder, arguments.all_variants))
    return 0
