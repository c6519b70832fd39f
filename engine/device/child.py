"""Running a function in a child process, so that a crash or a hang there leaves this one able to go on.

An illegal address spoils a process's CUDA context for good. The child is a new interpreter that gets and sends
only JSON, so it imports nothing of the caller's script or notebook.
"""

import contextlib
import ctypes
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import IO, Any

from endoshot.engine.errors import FaultyPathError
from endoshot.loaders.common.log import log

Task = Callable[[Any], Iterator[Any]]
"""A generator at the top level of a module. Its request and all that it yields must suit JSON."""

SET_PARENT_DEATH_SIGNAL = 1  # prctl's PR_SET_PDEATHSIG
LAST_WORDS = 500  # characters of a crashed child's output


class ChildError(FaultyPathError):
    """The child crashed or fell silent; or it raised an exception, whose class is named by `kind`."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


def in_child(task: Task, request: Any, silence: float) -> Iterator[Any]:
    """Yield what `task` yields. The child is killed if it sends nothing for `silence` seconds."""
    reading, writing = os.pipe()
    order = json.dumps([task.__module__, task.__name__, request, writing, os.getpid()])
    messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(reading, messages), daemon=True).start()
    with tempfile.TemporaryFile() as output:
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, order],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # with the compilers that it starts
            )
        finally:
            os.close(writing)
        try:
            while True:
                match messages.get(timeout=silence):
                    case "log", [level, text]:
                        log.log(level, text)
                    case "result", result:
                        yield result
                    case "error", [text, kind]:
                        raise ChildError(text, kind)
                    case "done", _:
                        return
                    case _:
                        raise ChildError(_crash(child.wait(silence), output))
        except (queue.Empty, subprocess.TimeoutExpired):
            raise ChildError(f"its trial made no progress for {silence:g} s, and was stopped") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _listen(descriptor: int, messages: queue.SimpleQueue[tuple[str, Any]]) -> None:
    with open(descriptor, "rb") as lines, contextlib.suppress(ValueError):  # a crash may cut the last line
        for line in lines:
            messages.put(json.loads(line))
    messages.put(("closed", None))


def _crash(status: int, output: IO[bytes]) -> str:
    output.seek(0)
    words = " ".join(output.read().decode(errors="replace").split())[-LAST_WORDS:]
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"its trial crashed ({cause}){': ' * bool(words)}{words}"


def _serve(module: str, name: str, request: Any, descriptor: int, parent: int) -> None:
    if sys.platform == "linux":  # works even while a hung call holds the interpreter lock
        ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.set_inheritable(descriptor, False)
    with open(descriptor, "w", buffering=1) as pipe:

        def send(kind: str, content: Any) -> None:
            pipe.write(json.dumps([kind, content]) + "\n")

        def forward(record: logging.LogRecord) -> bool:
            send("log", [record.levelno, record.getMessage()])
            return False

        log.addFilter(forward)
        warnings.showwarning = lambda message, *_, **__: log.warning(f"Warning: {message}")
        try:
            for result in getattr(import_module(module), name)(request):
                send("result", result)
        except Exception as error:
            send("error", [str(error), type(error).__name__])
        else:
            send("done", None)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
