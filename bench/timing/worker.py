"""A candidate's process: it calls the functions that the harness sends, and sleeps on the pipe in between."""

import contextlib
import math
import pickle
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from endoshot.bench.timing.results import Measurement, Offers

_prepared = contextlib.ExitStack()
_repeats: dict[int, Callable[[], object]] = {}


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the harness hears Ctrl-C, and ends this process
    with Connection(descriptor) as pipe, _prepared, contextlib.suppress(EOFError, BrokenPipeError):
        while message := pipe.recv_bytes():
            try:
                answer = pickle.loads(message)(), ""
            except Exception as error:  # whatever a candidate raises, the others go on
                traceback.print_exc()
                answer = None, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            pipe.send_bytes(pickle.dumps(answer))


def prepare(offers: Callable[[], Offers]) -> list[Measurement]:
    _repeats.clear()
    _prepared.close()
    offered = next(_prepared.enter_context(contextlib.closing(offers())))
    _repeats.update({index: m.repeat for index, m in enumerate(offered) if m.repeat})
    return [replace(m, repeat=None) for m in offered]


def turn(index: int, least: float) -> tuple[float, int, int]:
    """The mean time of as many repetitions as fill `least` seconds, and the peaks of host and GPU memory meanwhile.

    The peaks start afresh, so that neither the check nor the compiler counts in them.
    """
    torch = sys.modules.get("torch")  # a candidate that needs no torch should not carry its memory
    cuda = torch.cuda if torch and torch.cuda.is_initialized() else None
    with contextlib.suppress(OSError):  # some containers forbid it; the peak is then the lifetime's
        Path("/proc/self/clear_refs").write_text("5")
    if cuda:
        cuda.reset_peak_memory_stats()
        cuda.synchronize()
    repeat, started, done, batch = _repeats[index], time.perf_counter(), 0, 1
    while batch > 0:
        for _ in range(batch):
            repeat()
        if cuda:
            cuda.synchronize()
        done, spent = done + batch, time.perf_counter() - started
        batch = min(4 * done, math.ceil((least - spent) * done / spent))
    # Reserved rather than allocated, which would leave out what CUDA graphs hold.
    return spent / done, _resident_peak(), cuda.max_memory_reserved() if cuda else 0


def trace(index: int, path: Path) -> None:
    from torch._C._profiler import _ExperimentalConfig
    from torch.profiler import profile

    with profile(experimental_config=_ExperimentalConfig(profile_all_threads=True)) as profiler:
        turn(index, 0)
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))


def _resident_peak() -> int:
    """VmHWM, or 0 where there is none. getrusage would not do: its peak is inherited from the parent."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else 0
