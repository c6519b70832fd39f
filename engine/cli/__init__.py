"""The `endoshot` command. Commands import torch only when they run, so that --help answers at once."""

import argparse
import gc
import io
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType

import endoshot
from endoshot.engine.cli import cache, check, doctor, import_, models, runs, score, training
from endoshot.engine.errors import FaultyPathError
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import quiet

COMMANDS = {
    "demo": (training.configure_demo, training.demo),
    "train": (training.configure_train, training.train),
    "study": (training.configure_study, training.study),
    "status": (runs.configure_status, runs.status),
    "report": (runs.configure_report, runs.report),
    "score": (score.configure, score.run),
    "predict": (models.configure_predict, models.predict),
    "evaluate": (models.configure_evaluate, models.evaluate),
    "explain": (models.configure_explain, models.explain),
    "export": (models.configure_export, models.export),
    "import": (import_.configure, import_.run),
    "check": (check.configure, check.run),
    "cache": (cache.configure, cache.run),
    "doctor": (doctor.configure, doctor.run),
    "control": (training.configure_control, training.control),
}
"""What declares each one's options, and what carries it out. The latter's docstring, or its module's, is the help."""
RESUMABLE = ("demo", "train", "study", "control")
BAD_INPUT = (
    InputError,
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


class Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a run just as Ctrl-C does."""


def _terminate(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # launchers repeat it, which would cut the last writes short
    raise Terminated


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="endoshot", description=endoshot.__doc__)
    parser.add_argument("--version", action="version", version=f"endoshot {endoshot.__version__}")
    commands = parser.add_subparsers(dest="command_name", metavar="COMMAND", required=True)
    bench = import_module("endoshot.bench.command")  # built on the engine, which needs nothing else of it
    for name, (configure, run) in (COMMANDS | {"bench": (bench.configure, bench.run)}).items():
        text = run.__doc__ or sys.modules[run.__module__].__doc__ or ""
        command = commands.add_parser(name, help=text.splitlines()[0], description=text)
        configure(command)
        command.add_argument("--quiet", action="store_true", help="show only results and warnings")
        command.set_defaults(carry_out=run)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, 1 for another failure, 128 + the signal if stopped."""
    words = sys.argv[1:] if words is None else list(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name must not crash an ASCII terminal
    # By default, a second goes on collecting among torch's imports and a table's rows.
    gc.set_threshold(10_000)
    arguments = make_parser().parse_args(words)
    arguments.command = shlex.join(["endoshot", *words])
    resume = f" To resume:\n  {arguments.command}" if arguments.command_name in RESUMABLE else ""
    handlers = {signal.SIGTERM: _terminate, signal.SIGINT: signal.default_int_handler}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        with quiet(arguments.quiet):
            return int(arguments.carry_out(arguments))
    except BAD_INPUT as error:
        return _stop(f"endoshot: {error}", 2)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _stop(f"endoshot: {error}. What was saved is kept.{resume}", 1)
    except FaultyPathError as error:
        return _stop(f"endoshot: {error}", 1)
    except KeyboardInterrupt as stop:
        number = signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT
        return _stop(f"Stopped.{resume}", 128 + number)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status
