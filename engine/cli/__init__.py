"""The `endoshot` command. Commands import torch only when they run, so that --help answers at once."""

import argparse
import io
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType

import endoshot
from endoshot.engine.errors import FaultyPathError
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import quiet

COMMANDS = (
    *("demo", "train", "study", "status", "report", "score", "predict", "export"),
    *("import_", "check", "cache", "doctor", "control", "bench"),
)
"""Each is a module here, whose `configure` declares its options and whose `run` carries it out."""
ELSEWHERE = {"bench": "endoshot.bench.command"}  # built on the engine, which needs nothing of it
RESUMABLE = ("demo", "train", "study", "control")


class Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a run just as Ctrl-C does."""


def _terminate(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # launchers repeat it, which would cut the last writes short
    raise Terminated


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="endoshot", description=endoshot.__doc__)
    parser.add_argument("--version", action="version", version=f"endoshot {endoshot.__version__}")
    commands = parser.add_subparsers(dest="command_name", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(ELSEWHERE.get(name, f"{__name__}.{name}"))
        text = module.__doc__ or ""
        command = commands.add_parser(name.rstrip("_"), help=text.splitlines()[0], description=text)
        module.configure(command)
        command.add_argument(
            "--quiet", action="store_true", help="show no progress, only results and warnings"
        )
        command.set_defaults(carry_out=module.run)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, 1 for another failure, 128 + the signal if stopped."""
    words = sys.argv[1:] if words is None else list(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name must not crash an ASCII terminal
    arguments = make_parser().parse_args(words)
    arguments.command = shlex.join(["endoshot", *words])
    resume = f" To resume:\n  {arguments.command}" if arguments.command_name in RESUMABLE else ""
    handlers = {signal.SIGTERM: _terminate, signal.SIGINT: signal.default_int_handler}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        with quiet(arguments.quiet):
            return int(arguments.carry_out(arguments))
    except InputError as error:
        return _stop(f"endoshot: {error}", 2)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (
        FileNotFoundError,
        FileExistsError,
        IsADirectoryError,
        NotADirectoryError,
        PermissionError,
    ) as error:
        return _stop(f"endoshot: {error}", 2)
    except OSError as error:
        return _stop(f"endoshot: {error}. What was saved is kept.{resume}", 1)
    except FaultyPathError as error:
        return _stop(f"endoshot: {error}", 1)
    except KeyboardInterrupt as stop:
        return _stop(
            f"Stopped.{resume}", 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
        )
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status
