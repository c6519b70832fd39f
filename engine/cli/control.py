"""Show zero-shot transfer on synthetic frames: true sentences against shuffled ones."""

from argparse import ArgumentParser, Namespace

from endoshot.engine.cli.declared import add_showcase, read_declared, show_results
from endoshot.engine.settings import Options, Settings
from endoshot.engine.train.showcases import CONTROL, CONTROL_OPTIONS, control


def configure(parser: ArgumentParser) -> None:
    add_showcase(parser, "endoshot-control", CONTROL, CONTROL_OPTIONS)


def run(arguments: Namespace) -> int:
    settings, options = read_declared(arguments, Settings), read_declared(arguments, Options)
    return show_results(control(arguments.out, settings, options, arguments.command))
