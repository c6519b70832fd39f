"""The commands that train: `train`, `study`, `demo` and `control`."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

import endoshot
from endoshot.engine.cli.declared import add_declared, declared_values, read_declared
from endoshot.engine.settings import VARIANT_AXES, Options, Settings
from endoshot.engine.train.demos import CONTROL, CONTROL_OPTIONS, DEMO, DEMO_OPTIONS
from endoshot.engine.variants import paper_variants, read_variants

if TYPE_CHECKING:
    from endoshot.engine.run.folder import Run

OF_THE_TABLE = ("root", "crop", "skip_unreadable", "allow_shared_videos", "independent_frames")
SHARED_SETTINGS = [setting.name for setting in fields(Settings) if setting.name not in VARIANT_AXES]


def configure_train(parser: ArgumentParser) -> None:
    _add_files(parser)
    add_declared(parser, Settings())
    add_declared(parser, Options())


def train(arguments: Namespace) -> int:
    """Train the bootstrap replicates of one variant. The same command again resumes."""
    files, declared = (arguments.frames, arguments.classes, arguments.out), _declared(arguments)
    return show_results(endoshot.train(*files, *declared, command=arguments.command))


def configure_study(parser: ArgumentParser) -> None:
    _add_files(parser)
    text = "other variants; what it sets overrides the options here"
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help=text)
    add_declared(parser, Settings(), SHARED_SETTINGS)
    add_declared(parser, Options())


def study(arguments: Namespace) -> int:
    """Train the paper's six variants, or those of --config. The same command again resumes."""
    files, options = (arguments.frames, arguments.classes, arguments.out), read_declared(arguments, Options)
    given = declared_values(arguments, Settings)
    variants = (
        read_variants(arguments.config, **given) if arguments.config else paper_variants(Settings(**given))
    )
    return show_results(endoshot.study(*files, variants, options, command=arguments.command))


def configure_demo(parser: ArgumentParser) -> None:
    _add_synthetic(parser, "endoshot-demo", DEMO, DEMO_OPTIONS)


def demo(arguments: Namespace) -> int:
    """Train on synthetic frames and write a report, in a few minutes and with no data set."""
    return show_results(endoshot.demo(arguments.out, *_declared(arguments), arguments.command))


def configure_control(parser: ArgumentParser) -> None:
    _add_synthetic(parser, "endoshot-control", CONTROL, CONTROL_OPTIONS)


def control(arguments: Namespace) -> int:
    """Show zero-shot transfer on synthetic frames: true sentences against shuffled ones."""
    return show_results(endoshot.control(arguments.out, *_declared(arguments), arguments.command))


def _add_files(parser: ArgumentParser) -> None:
    parser.add_argument("frames", type=Path, metavar="FRAMES", help="the frames table")
    parser.add_argument("--classes", type=Path, required=True, help="the classes table")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run folder")


def _add_synthetic(parser: ArgumentParser, out: str, settings: Settings, options: Options) -> None:
    parser.add_argument("--out", type=Path, default=Path(out), metavar="DIR", help="(default: %(default)s)")
    add_declared(parser, settings, set(SHARED_SETTINGS) - {"shuffle_text"})
    add_declared(parser, options, [s.name for s in fields(Options) if s.name not in OF_THE_TABLE])


def _declared(arguments: Namespace) -> tuple[Settings, Options]:
    return read_declared(arguments, Settings), read_declared(arguments, Options)


def show_results(run: "Run") -> int:
    """Print the closing table, on one rank. The status is 1 if no replicate at all came through."""
    from endoshot.engine.device.machine import find_rank
    from endoshot.engine.run.folder import REPORT
    from endoshot.engine.run.results import summary

    if find_rank().number == 0:
        print(f"{summary(run)}\nReport: {run.folder / REPORT}")
    return 0 if any(map(run.finished, run.record.variants)) else 1
