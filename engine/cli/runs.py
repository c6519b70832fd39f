"""The commands that read a run folder: `status`, `report` and `export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import endoshot
from endoshot.engine.cli.declared import add_model_choice, check_output, say_written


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
    add(
        "--all-variants",
        action="store_true",
        help="give test figures also for the variants that lost a sweep",
    )


def report(arguments: Namespace) -> int:
    """Write the report of a run, which may still be going."""
    from endoshot.engine.train.record import report_run

    print(report_run(arguments.folder, arguments.all_variants))
    return 0


def configure_export(parser: ArgumentParser) -> None:
    add_model_choice(parser, "default: the best on the validation frames")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the .safetensors file to write"
    )


def export(arguments: Namespace) -> int:
    """Write one replicate as a safetensors file that plain torch can use."""
    check_output(arguments.out, arguments.folder)
    variant, replicate = endoshot.export(
        arguments.folder, arguments.out, arguments.variant, arguments.replicate
    )
    say_written(f"Wrote replicate {replicate} of {variant} to {arguments.out}", arguments.out)
    return 0
