"""Each contender in a process of its own. They take turns, so a machine's drift falls on all alike."""

import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self, TypeVar

from endoshot.bench.timing.trials import Contender, Figure
from endoshot.loaders.common.log import log

T = TypeVar("T")
EXIT_SECONDS = 20
SETTLE_SECONDS = 0.03  # the last contender's OpenMP threads spin for a moment before they sleep


class ContenderError(Exception):
    """A contender raised, or its process died."""


class Process:
    """A fresh interpreter. multiprocessing's own would change how a peer's DataLoader starts its workers."""

    def __init__(self) -> None:
        from endoshot.engine.backends.torch_compile import (
            compile_cache,  # loads torch, which a contender may not need
        )

        self._pipe, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "endoshot.bench.timing.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # whatever a library prints is not a result
                env={"TORCHINDUCTOR_CACHE_DIR": str(compile_cache()), **_environment()},
            )

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, method: str, *arguments: Any) -> Any:
        try:
            self._pipe.send_bytes(pickle.dumps((method, arguments)))
            while not self._pipe.poll(1):
                if not self.alive:  # its own children may keep the pipe open
                    raise EOFError
            answer, failure = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise ContenderError(f"its process ended with status {self._child.wait()}") from None
        if failure:
            raise ContenderError(failure)
        return answer

    def close(self, patience: float = EXIT_SECONDS) -> None:
        self._pipe.close()
        try:
            self._child.wait(patience)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()


class Harness:
    """A turn lasts one repetition, or `least` seconds. A contender keeps its process from race to race."""

    def __init__(self, rounds: int, least: float, traces: Path | None = None) -> None:
        self._rounds, self._least, self._traces = rounds, least, traces
        self._processes: dict[str, Process] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for process in self._processes.values():
            process.close(0 if error else EXIT_SECONDS)

    def apart(self, function: Callable[[], T]) -> T:
        """Call a function in a process that then ends."""
        process = self._processes[""] = Process()
        answer: T = process.ask("call", function)
        process.close()
        return answer

    def race(self, title: str, contenders: Sequence[Contender]) -> list[Figure]:
        """The figures of all contenders. One that fails gets a figure that says why."""
        figures: list[Figure] = []
        entries: list[tuple[Process, int, Figure]] = []
        for name, prepare, peer in contenders:
            log.info(f"{title}: checking {name}")
            if name not in self._processes or not self._processes[name].alive:
                self._processes[name] = Process()
            process = self._processes[name]
            try:
                offered: list[Figure] = process.ask("prepare", prepare)
            except ContenderError as error:
                log.warning(f"{title}: {name} failed: {error}")
                figures.append(Figure(title, name, peer=peer, failure=str(error)))
                process.close()  # it may hold much memory, or a broken CUDA context
                continue
            for index, figure in enumerate(offered):
                figure.contender, figure.peer = figure.contender or name, peer
                figures.append(figure)
                entries.append((process, index, figure))
        for number in range(self._rounds):
            if self._least >= 1:
                log.info(f"{title}: round {number + 1} of {self._rounds}")
            # There and back, so that no contender always follows the same other one.
            for entry in entries[:: -1 if number % 2 else 1]:
                self._turn(*entry)
        for entry in entries:
            self._trace(*entry)
        return figures

    def _turn(self, process: Process, index: int, figure: Figure) -> None:
        if figure.failure:
            return
        time.sleep(SETTLE_SECONDS)
        try:
            seconds, host, gpu = process.ask("turn", index, self._least)
        except ContenderError as error:
            figure.failure = str(error)
        else:
            figure.seconds.append(seconds)
            figure.host_peak, figure.gpu_peak = max(figure.host_peak, host), max(figure.gpu_peak, gpu)
            if self._least >= 1 and figure.unit:  # so that a run that is cut short leaves its figures
                log.info(f"  {figure.case}, {figure.contender}: {figure.work / seconds:,.1f} {figure.unit}/s")

    def _trace(self, process: Process, index: int, figure: Figure) -> None:
        if self._traces is None or figure.peer or figure.failure:
            return
        name = re.sub(r"\W+", "-", f"{figure.case} {figure.contender}")
        try:
            process.ask("trace", index, self._traces / f"{name}.json.gz")
        except ContenderError as error:
            log.warning(f"No trace of {name}: {error}")


def _environment() -> dict[str, str]:
    """This process's, without the temporary compile cache that importing torch's compiler fills in."""
    return {
        key: value
        for key, value in os.environ.items()
        if not (key == "TORCHINDUCTOR_CACHE_DIR" and Path(value).name.startswith("torchinductor_"))
    }
