"""Train the paper's six variants, or those of --config. The same command again resumes."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from endoshot.engine.cli.declared import add_declared, add_tables, read_declared, show_results
from endoshot.engine.settings import VARIANT_AXES, Options, Settings
from endoshot.engine.variants import paper_variants, read_variants


def configure(parser: ArgumentParser) -> None:
    add_tables(parser)
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE.toml",
        help="other variants; what it sets overrides the options here",
    )
    add_declared(parser, Settings(), [s.name for s in fields(Settings) if s.name not in VARIANT_AXES])
    add_declared(parser, Options())


def run(arguments: Namespace) -> int:
    base, options = read_declared(arguments, Settings), read_declared(arguments, Options)
    variants = read_variants(arguments.config, base) if arguments.config else paper_variants(base)
    from endoshot.engine.train.study import study

    tables = arguments.frames, arguments.classes
    return show_results(study(*tables, arguments.out, variants, options, command=arguments.command))
