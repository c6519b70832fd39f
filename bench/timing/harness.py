"""Each candidate in a process of its own. They take turns, so a machine's drift falls on all alike."""

import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import Pipe
from typing import Any, Self, TypeVar

from endoshot.bench.setup import Setup
from endoshot.bench.timing import worker
from endoshot.bench.timing.results import Candidate, Measurement
from endoshot.loaders.common.log import log

T = TypeVar("T")
EXIT_SECONDS = 20
SETTLE_SECONDS = 0.03  # the last candidate's OpenMP threads spin for a moment before they sleep
QUICK_ROUNDS, QUICK_SECONDS = 2, 0.002


class CandidateError(Exception):
    """A candidate raised, or its process died."""


class Process:
    """A fresh interpreter. multiprocessing's own would change how a peer's DataLoader starts its workers."""

    def __init__(self) -> None:
        # Here, as it loads torch, and candidates import this module.
        from endoshot.engine.backends.torch_compile import compile_cache

        self._pipe, theirs = Pipe()
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-Pc", f"from {worker.__name__} import serve; serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # whatever a library prints is not a result
                env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(compile_cache())},
            )

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            self._pipe.send_bytes(pickle.dumps(partial(function, *arguments)))
            while not self._pipe.poll(1):
                if self.child.poll() is not None:  # its own children may keep the pipe open
                    raise EOFError
            answer, failure = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise CandidateError(f"its process ended with status {self.child.wait()}") from None
        if failure:
            raise CandidateError(failure)
        return answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None = None, *_: object) -> None:
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(0 if error else EXIT_SECONDS)
        self.child.kill()
        self.child.wait()


class Harness(ExitStack):
    """A turn lasts one repetition, or `seconds`. A candidate keeps its process from race to race."""

    def __init__(self, setup: Setup, rounds: int, seconds: float) -> None:
        super().__init__()
        if setup.quick:
            rounds, seconds = min(rounds, QUICK_ROUNDS), min(seconds, QUICK_SECONDS)
        self._setup, self._rounds, self._seconds = setup, setup.rounds or rounds, seconds
        self._processes: dict[str, Process] = {}

    def race(self, title: str, candidates: Sequence[Candidate]) -> list[Measurement]:
        """The measurements of all candidates, case by case. One that fails gets a measurement that says why."""
        entries = [entry for candidate in candidates for entry in self._prepare(title, candidate)]
        for number in range(self._rounds):
            # There and back, so that no candidate always follows the same other one.
            for process, index, measurement in entries[:: -1 if number % 2 else 1]:
                if not measurement.failure:
                    self._turn(process, index, measurement)
        for process, index, m in entries:
            if self._setup.trace and not m.peer and not m.failure:
                name = re.sub(r"\W+", "-", f"{m.case} {m.candidate}")
                try:
                    process.call(worker.trace, index, self._setup.out / "traces" / f"{name}.json.gz")
                except CandidateError as error:
                    log.warning(f"No trace of {name}: {error}")
        cases = [m.case for *_, m in entries]
        return sorted((m for *_, m in entries), key=lambda m: (cases.index(m.case), m.peer))

    def _prepare(self, title: str, candidate: Candidate) -> list[tuple[Process, int, Measurement]]:
        suffix = f", {candidate.precision}" if candidate.precision else ""
        name = candidate.name + suffix
        log.info(f"{title}: checking {name}")
        if name not in self._processes or self._processes[name].child.poll() is not None:
            self._processes[name] = self.enter_context(Process())
        process = self._processes[name]
        try:
            offered = process.call(worker.prepare, candidate.prepare)
        except CandidateError as error:
            log.warning(f"{title}: {name} failed: {error}")
            offered = [Measurement(title, failure=str(error))]
            process.__exit__()  # it may hold much memory, or a broken CUDA context
        for m in offered:
            m.candidate = (m.candidate or candidate.name) + suffix
            m.peer, m.precision = candidate.peer, candidate.precision
        return [(process, index, m) for index, m in enumerate(offered)]

    def _turn(self, process: Process, index: int, m: Measurement) -> None:
        time.sleep(SETTLE_SECONDS)
        try:
            seconds, host, gpu = process.call(worker.turn, index, self._seconds)
        except CandidateError as error:
            m.failure = str(error)
            return
        m.seconds.append(seconds)
        m.host_peak, m.gpu_peak = max(m.host_peak, host), max(m.gpu_peak, gpu)
        if self._seconds >= 1 and m.unit:  # so that a run that is cut short leaves its figures
            log.info(f"Round {len(m.seconds)}: {m.case}, {m.candidate}: {m.work / seconds:,.1f} {m.unit}/s")
