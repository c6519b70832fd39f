"""Where a lane's work runs: a CUDA stream with its graphs, or a thread on the CPU.

A lane's work is a generator that yields after each step. `interleave` gives the lanes a turn each, over and over:
queueing one lane's whole epoch would make them run one after another.
"""

import copy
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from typing import Protocol

import torch

from endoshot.engine.device.machine import Compute

STEPS_AHEAD = 3  # keeps a stream fed without filling the driver's queue, where a launch would block all lanes
WARM_UPS = 2


class Turn(Enum):
    """What a lane's work yields."""

    QUEUED = "one more step is queued"
    DRAIN = "go on only when all that is queued has run"


Work = Generator[Turn, None, None]
Step = Callable[[], None]


class Stream(Protocol):
    poll_seconds: float

    def current(self) -> AbstractContextManager[None]:
        """A context in which the calling thread's torch calls go to this stream."""

    def capture(self, step: Step, rewind: Step) -> Step | None:
        """Warm `step` up, calling `rewind` before each try, and return its graph's replay, if any."""

    def is_ready(self) -> bool:
        """Whether the lane can take another turn."""

    def advance(self, work: Work, wake: threading.Event) -> bool:
        """Give `work` a turn. False once it has ended."""

    def synchronize(self) -> None: ...

    def beside(self) -> "Stream":
        """For another lane, whose work the device takes in one order with this one's."""


class ThreadStream:
    """One thread, with its own team of `threads` workers. The kernels release the interpreter lock."""

    poll_seconds = 0.2

    def __init__(self, compute: Compute) -> None:
        self._compute, self._compiles = compute, compute.backend == "compiled"
        self._thread = ThreadPoolExecutor(1, "lane", torch.set_num_threads, (compute.threads,))
        self._turn: Future[Turn | None] | None = None

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def capture(self, step: Step, rewind: Step) -> Step | None:
        if self._compiles:  # now, as the compiler is not safe beside running lanes
            rewind()
            step()
        return None

    def is_ready(self) -> bool:
        return self._turn is None or self._turn.done()

    def advance(self, work: Work, wake: threading.Event) -> bool:
        last, self._turn = self._turn, None
        if last is not None and last.result() is None:
            return False
        self._turn = self._thread.submit(next, work, None)
        self._turn.add_done_callback(lambda _: wake.set())
        return True

    def synchronize(self) -> None:
        if self._turn is not None:
            wait([self._turn])
            self._turn = None

    def beside(self) -> "ThreadStream":
        return ThreadStream(self._compute)


class CudaStream:
    """Everything of a lane happens on its own stream: allocation, warm-up, capture and replay.

    Graphs captured on one stream share a cuBLAS workspace, so two lanes must never capture on the same one.
    """

    poll_seconds = 0.0002

    def __init__(self, compute: Compute) -> None:
        self._stream = torch.cuda.Stream(compute.device)
        self._stream.wait_stream(torch.cuda.current_stream(compute.device))  # for the frame store's upload
        # A lane's graphs never run at once and leave their results in its buffers, so they can share memory.
        self._pool = torch.cuda.graph_pool_handle()
        self._queued: deque[torch.cuda.Event] = deque()
        self._allowed = STEPS_AHEAD

    @contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            yield

    def capture(self, step: Step, rewind: Step) -> Step | None:
        for _ in range(WARM_UPS):  # compiling, or choosing a cuDNN algorithm, would fail during capture
            rewind()
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            step()
        return graph.replay

    def is_ready(self) -> bool:
        while self._queued and self._queued[0].query():
            self._queued.popleft()
        return len(self._queued) < self._allowed

    def advance(self, work: Work, wake: threading.Event) -> bool:
        with self.current():
            turn = next(work, None)
        self._queued.append(self._stream.record_event())
        self._allowed = 1 if turn is Turn.DRAIN else STEPS_AHEAD
        return turn is not None

    def synchronize(self) -> None:
        self._stream.synchronize()

    def beside(self) -> "CudaStream":
        other = copy.copy(self)
        other._queued = deque()
        return other


class Meeting:
    """Lanes on one stream that do a piece of work together, as soon as all that have work are waiting for it."""

    def __init__(self, stream: Stream, together: Step) -> None:
        self._stream, self._together = stream, together
        self._seats: list[Seat] = []

    def seat(self) -> "Seat":
        self._seats.append(Seat(self, self._stream.beside()))
        return self._seats[-1]

    def hold_if_complete(self) -> None:
        if all(seat.waiting for seat in self._seats if seat.working):
            with self._stream.current():
                self._together()
            for seat in self._seats:
                seat.waiting = False


class Seat:
    """The stream of one lane of a meeting."""

    def __init__(self, meeting: Meeting, stream: Stream) -> None:
        self._meeting, self._stream, self.poll_seconds = meeting, stream, stream.poll_seconds
        self.current, self.capture, self.beside = stream.current, stream.capture, stream.beside
        self.working = self.waiting = False

    def wait(self) -> None:
        """The lane's next turn comes after the meeting."""
        self.waiting = True

    def is_ready(self) -> bool:
        if not self._stream.is_ready():
            return False
        if self.waiting:
            self._meeting.hold_if_complete()
        return not self.waiting

    def advance(self, work: Work, wake: threading.Event) -> bool:
        self.working = self._stream.advance(work, wake)
        return self.working

    def synchronize(self) -> None:
        self._stream.synchronize()
        self.working = self.waiting = False


def make_stream(compute: Compute) -> Stream:
    return CudaStream(compute) if compute.device.type == "cuda" else ThreadStream(compute)


def interleave(
    works: Sequence[tuple[Stream, Work]],
    between: Callable[[], None] = lambda: None,
    at_once: int | None = None,
) -> None:
    """Run each work on its stream until all have ended. `between` is called often, and may raise to stop them.

    With `at_once`, only so many are busy at a time, and the one whose last turn began earliest goes next.
    """
    going = list(works)
    wake = threading.Event()
    try:
        while going:
            wake.clear()
            ready = [(stream, work) for stream, work in going if stream.is_ready()]
            if at_once is not None:
                del ready[at_once - (len(going) - len(ready)) :]
            for stream, work in ready:
                going.remove((stream, work))
                if stream.advance(work, wake):
                    going.append((stream, work))
            between()
            if not ready:
                wake.wait(going[0][0].poll_seconds)
    finally:
        for stream, work in works:
            stream.synchronize()
            work.close()
