"""Where a lane's work runs: a CUDA stream with its graphs, or a thread on the CPU.

A lane's work is a generator that yields after each step. `interleave` gives the lanes a turn each, over and over:
queueing one lane's whole epoch would make them run one after another. On a GPU one thread feeds all lanes, so work
never blocks: it yields what it is waiting for.
"""

import copy
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from functools import cache
from typing import Any, Protocol, TypeVar

import torch

from endoshot.engine.device.machine import Compute
from endoshot.kernels.gpu.capture import capture, waits_for_device

STEPS_AHEAD = 3  # keeps a stream fed without filling the driver's queue, where a launch would block all lanes
WARM_UPS = 2


class Yield(Enum):
    """What a lane's work yields."""

    QUEUED = "one more step is queued"
    DRAIN = "go on only when all that is queued has run"


T = TypeVar("T")
Task = Generator[Yield | Future[Any], None, T]
Work = Task[None]
Step = Callable[[], None]


class Stream(Protocol):
    poll_seconds: float

    def current(self) -> AbstractContextManager[None]:
        """A context in which the calling thread's torch calls go to this stream. Autograd is on there."""

    def capture(self, step: Step, rewind: Step) -> Step | None:
        """Warm `step` up, calling `rewind` before each try, and return its graph's replay.

        A CPU has no graphs, and a step that waits for the device gets none.
        """

    def aside(self, call: Callable[[], T]) -> Future[T]:
        """Start host work that must not hold up the other lanes. `result_of` waits for it."""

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
        # A forked child has none of its parent's threads.
        self._thread = cache(
            lambda pid: ThreadPoolExecutor(1, "lane", torch.set_num_threads, (compute.threads,))
        )
        self._turn: Future[Yield | Future[Any] | None] | None = None

    def current(self) -> AbstractContextManager[None]:
        return torch.enable_grad()

    def capture(self, step: Step, rewind: Step) -> Step | None:
        if self._compiles:  # now, as the compiler is not safe beside running lanes
            rewind()
            step()
        return None

    def aside(self, call: Callable[[], T]) -> Future[T]:
        """At once, as the lane has a thread to itself."""
        done: Future[T] = Future()
        done.set_result(call())
        return done

    def is_ready(self) -> bool:
        return self._turn is None or self._turn.done()

    def advance(self, work: Work, wake: threading.Event) -> bool:
        last, self._turn = self._turn, None
        if last is not None and last.result() is None:
            return False
        self._turn = self._thread(os.getpid()).submit(next, work, None)
        self._turn.add_done_callback(lambda _: wake.set())
        return True

    def synchronize(self) -> None:
        if self._turn is not None:
            wait([self._turn])
            self._turn = None

    def beside(self) -> "ThreadStream":
        return ThreadStream(self._compute)


class CudaStream:
    """Everything of a lane happens on its own stream: allocation, warm-up, capture and replay."""

    poll_seconds = 0.0002

    def __init__(self, compute: Compute) -> None:
        self._stream = torch.cuda.Stream(compute.device)
        self._stream.wait_stream(torch.cuda.current_stream(compute.device))  # for the frame store's upload
        # A lane's graphs never run at once and leave their results in its buffers, so they can share memory.
        self._pool = torch.cuda.graph_pool_handle()
        self._device = compute.device
        self._begin_turns()

    def _begin_turns(self) -> None:
        self._queued: deque[torch.cuda.Event] = deque()
        self._allowed = STEPS_AHEAD
        self._awaited: Future[Any] | None = None
        # Without its device, a thread that pins memory would open the first GPU.
        self._aside = ThreadPoolExecutor(1, "aside", torch.cuda.set_device, (self._device,))

    @contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream), torch.enable_grad():
            yield

    def capture(self, step: Step, rewind: Step) -> Step | None:
        for _ in range(WARM_UPS):  # compiling, or choosing a cuDNN algorithm, would fail during capture
            rewind()
            step()
        rewind()
        if waits_for_device(step):
            return None
        return capture(step, pool=self._pool, stream=self._stream).replay

    def aside(self, call: Callable[[], T]) -> Future[T]:
        return self._aside.submit(call)

    def is_ready(self) -> bool:
        while self._queued and self._queued[0].query():
            self._queued.popleft()
        return len(self._queued) < self._allowed and (self._awaited is None or self._awaited.done())

    def advance(self, work: Work, wake: threading.Event) -> bool:
        with self.current():
            turn = next(work, None)
        self._queued.append(self._stream.record_event())
        self._allowed = 1 if turn is Yield.DRAIN else STEPS_AHEAD
        self._awaited = turn if isinstance(turn, Future) else None
        return turn is not None

    def synchronize(self) -> None:
        if self._awaited is not None:
            wait([self._awaited])
        self._stream.synchronize()

    def beside(self) -> "CudaStream":
        other = copy.copy(self)
        other._begin_turns()
        return other


def result_of(future: Future[T]) -> Task[T]:
    """Within a lane's work, `yield from` this. The other lanes go on meanwhile."""
    if not future.done():
        yield future
    return future.result()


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
