"""Train on synthetic frames and write a report, in a few minutes and with no data set."""

from argparse import ArgumentParser, Namespace

from endoshot.engine.cli.declared import add_showcase, read_declared, show_results
from endoshot.engine.settings import Options, Settings
from endoshot.engine.train.showcases import DEMO, DEMO_OPTIONS, demo


def configure(parser: ArgumentParser) -> None:
    add_showcase(parser, "endoshot-demo", DEMO, DEMO_OPTIONS)


def run(arguments: Namespace) -> int:
    settings, options = read_declared(arguments, Settings), read_declared(arguments, Options)
    return show_results(demo(arguments.out, settings, options, arguments.command))
