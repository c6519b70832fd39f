"""Train the bootstrap replicates of one variant. The same command again resumes."""

from argparse import ArgumentParser, Namespace

from endoshot.engine.cli.declared import add_declared, add_tables, read_declared, show_results
from endoshot.engine.settings import Options, Settings


def configure(parser: ArgumentParser) -> None:
    add_tables(parser)
    add_declared(parser, Settings())
    add_declared(parser, Options())


def run(arguments: Namespace) -> int:
    settings, options = read_declared(arguments, Settings), read_declared(arguments, Options)
    from endoshot.engine.train.study import train

    tables = arguments.frames, arguments.classes
    return show_results(train(*tables, arguments.out, settings, options, command=arguments.command))
