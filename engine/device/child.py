"""Running a function in a child process, so that a crash or a hang there leaves this one able to go on.

An illegal address spoils a process's CUDA context for good. The child is a new interpreter. Unlike those of
multiprocessing, it imports nothing of the caller's script or notebook.
"""

import contextlib
import ctypes
import logging
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import IO, TypeVar

from endoshot.engine.errors import FaultyPathError
from endoshot.loaders.common.log import log

T = TypeVar("T")
SET_PARENT_DEATH_SIGNAL = 1  # prctl's PR_SET_PDEATHSIG
LAST_WORDS = 500  # characters of a crashed child's output
LONGEST_CAUSE = 600


def in_child(task: Callable[[], Iterator[T]], silence: float) -> Iterator[T]:
    """Yield what `task` yields; both travel by pickle. The child is killed after `silence` seconds without a word.

    Any failure there raises FaultyPathError, with its `cause` as the message.
    """
    ours, theirs = Pipe()
    with ours, tempfile.TemporaryFile() as output:
        with theirs:
            ours.send(task)
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # with the compilers that it starts
            )
        try:
            while ours.poll(silence):
                match ours.recv():
                    case "log", level, text:
                        log.log(level, text)
                    case "result", result:
                        yield result
                    case "error", text:
                        raise FaultyPathError(text)
                    case "done":
                        return
            raise FaultyPathError(f"its dry run made no progress for {silence:g} s, and was stopped")
        except (EOFError, ConnectionError):
            raise FaultyPathError(_crash(child.wait(silence), output)) from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def cause(error: Exception) -> str:
    """Why a dry run failed, on one line."""
    text = " ".join(str(error).split())[:LONGEST_CAUSE].rstrip(".")
    return text if isinstance(error, FaultyPathError) else f"{type(error).__name__}: {text}"


def _crash(status: int, output: IO[bytes]) -> str:
    output.seek(0)
    words = " ".join(output.read().decode(errors="replace").split())[-LAST_WORDS:]
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"its dry run crashed ({ending})" + (f": {words}" if words else "")


def _serve(descriptor: int, parent: int) -> None:
    # This works even while a hung call holds the interpreter lock.
    ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)

    def forward(record: logging.LogRecord) -> bool:
        pipe.send(("log", record.levelno, record.getMessage()))
        return False

    log.addFilter(forward)
    warnings.showwarning = lambda message, *_, **__: log.warning(f"Warning: {message}")
    try:
        for result in pipe.recv()():
            pipe.send(("result", result))
    except Exception as error:
        pipe.send(("error", cause(error)))
    else:
        pipe.send("done")


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
