"""When a replicate's checkpoint is taken: as time passes, and when a signal asks the run to stop."""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from types import FrameType

from endoshot.engine.lanes.device_data import download
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import T, Task, Work, Yield, result_of
from endoshot.engine.plan.jobs import Job
from endoshot.engine.run.checkpoints import Begun
from endoshot.engine.run.replicate import Epoch
from endoshot.engine.train.writer import ReplicateWriter

RETRY_SECONDS = 0.01


class StoppedError(Exception):
    """A lane has saved its replicate, and takes no further step."""


def reserve(lane: Lane, writer: ReplicateWriter, size: int) -> Work:
    """Wait until the writer has room for so many bytes, while the other lanes go on."""
    while not writer.try_reserve(size):
        yield from result_of(lane.stream.aside(partial(time.sleep, RETRY_SECONDS)))
        yield Yield.QUEUED


class Saver:
    """Follows one replicate's place: its `history`, and the `steps` of the next epoch."""

    def __init__(
        self, lane: Lane, job: Job, writer: ReplicateWriter, every: float, history: list[Epoch], begun: Begun
    ) -> None:
        self._lane, self._job, self._writer, self._every = lane, job, writer, every
        self.history, self.steps = history, begun.steps
        self._saved_at, self._saved_place = time.monotonic(), self._place
        self._started = self._saved_at - begun.seconds
        self._written: Future[None] | None = None

    @property
    def seconds(self) -> float:
        """Spent on the epoch that is under way."""
        return time.monotonic() - self._started

    def pausing(self, work: Task[T]) -> Task[T]:
        """`work`, with a checkpoint after any of its turns at which one is due. An allowance of 0 means none."""
        while True:
            try:
                turn = next(work)
            except StopIteration as end:
                return end.value
            yield turn
            if self._lane.pauses:
                yield from self._save_if(0 < self._every < time.monotonic() - self._saved_at)

    def end_epoch(self, history: list[Epoch]) -> Work:
        """Save now if another epoch would put more than the allowance at risk."""
        self.history, self.steps, self._started = history, 0, time.monotonic()
        yield from self._save_if(self._started - self._saved_at + history[-1].seconds > self._every)

    @property
    def _place(self) -> tuple[int, int]:
        return len(self.history), self.steps

    def _save_if(self, due: bool) -> Work:
        """A replicate has one checkpoint on its way at most, so a kill loses little more than the allowance."""
        stopping = self._writer.stopping.is_set()
        if (due or stopping) and self._place != self._saved_place:
            buffers = self._lane.buffers
            if self._written is not None:
                yield from result_of(self._written)
            yield from reserve(self._lane, self._writer, buffers.state_bytes)
            state = download(buffers.state | {"sums": buffers.loss_sums})
            yield Yield.DRAIN
            begun = Begun(self.steps, self.seconds, tuple(state.pop("sums").tolist()))
            self._written = self._writer.checkpoint(self._job, state | begun.tensors(), self.history)
            self._writer.release_when_written(buffers.state_bytes)
            self._saved_at, self._saved_place = time.monotonic(), self._place
        if stopping:
            raise StoppedError


@contextmanager
def deferring_signals(stopping: threading.Event) -> Iterator[None]:
    """SIGTERM and Ctrl-C only set `stopping`, and take their usual course afterwards. A second Ctrl-C does at once."""
    received: list[int] = []

    def defer(number: int, frame: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        stopping.set()

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    heard = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, defer) for number in heard}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # the caller's own handler has returned, but the lanes have stopped
