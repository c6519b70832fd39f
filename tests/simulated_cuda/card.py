"""The order of work on the device, and what each host thread knows of it.

Each piece of work gets the next number of its stream. A `Clock` holds, for each stream, the last number that is sure
to have run. Two uses of one block of memory, of which one writes, must be ordered by such a clock.
"""

import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import endoshot

PACKAGE = str(Path(endoshot.__file__).parent)
STREAMS = 32  # as in torch's pool, which then hands out the same ones again
POLLS = 3  # an event completes when it is asked about for this many times


class Fault(RuntimeError):
    """A real card would fail here, or might give a wrong result."""


class Clock(dict):
    def join(self, other):
        for stream, number in list(other.items()):
            self[stream] = max(number, self.get(stream, 0))

    def covers(self, other):
        return all(number <= self.get(stream, 0) for stream, number in list(other.items()))


class Memory:
    """One block on the device, or pinned on the host."""

    def __init__(self, card, on_device=True):
        self.card, self.on_device, self.owner = card, on_device, card.host.stream
        self.written, self.read = Clock(), Clock()

    def is_ordered(self, clock, writing):
        return clock.covers(self.written) and (not writing or clock.covers(self.read))

    def __del__(self):
        """torch gives a freed block to the next tensor of the stream that allocated it."""
        safe = Clock(self.card.finished)
        safe.join(self.owner.clock)
        if self.on_device and not self.is_ordered(safe, writing=True):
            self.card.faults.append(f"memory was freed while another stream may still use it, at {place()}")


class Host(threading.local):
    def __init__(self, stream):
        self.stream, self.known = stream, Clock()
        self.capture = None
        self.in_kernel = False
        self.allocates_on_device = False


class Card:
    def __init__(self):
        self.faults = []
        self.waits = []
        """The place of each call that blocked its thread until the device had caught up."""
        self.uploaded = 0
        """Bytes copied from the host."""
        self.launches = []
        """The name of each Triton kernel that Python launched or captured."""
        self.replays = 0
        self.refuses_waits = False
        self.finished = Clock()
        self.default_stream, *self._pool = (Stream(self) for _ in range(1 + STREAMS))
        self.host = Host(self.default_stream)

    def fail(self, cause):
        """The fault is also kept, since the engine may catch it and go on by another path."""
        self.faults.append(f"{cause}, at {place()}")
        raise Fault(self.faults[-1])

    def new_stream(self, device=None):
        self._pool.append(self._pool.pop(0))
        return self._pool[-1]

    @contextmanager
    def on(self, stream):
        before, self.host.stream = self.host.stream, stream
        try:
            yield
        finally:
            self.host.stream = before

    def enqueue(self, reads, writes):
        stream = self.host.stream
        stream.workspace = stream.workspace or Memory(self, on_device=False)
        stream.clock.join(self.host.known)
        stream.clock[stream] = number = stream.clock.get(stream, 0) + 1
        for blocks, writing in ((reads, False), (writes, True)):
            if not all(memory.is_ordered(stream.clock, writing) for memory in blocks):
                self.fail("two streams use the same memory with no order between them")
        for memory in reads:
            memory.read[stream] = number
        for memory in writes:
            memory.written, memory.read = Clock({stream: number}), Clock()

    def use_on_host(self, memory, writing):
        if not self.host.known.covers(memory.written):
            self.fail("the host uses a download that may not have arrived")
        if not memory.is_ordered(self.host.known, writing):
            self.fail("the host overwrites an upload that may not have left")

    def wait(self, *clocks):
        if self.host.capture:
            self.fail("the host waits for the device inside a capture")
        if self.refuses_waits:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.waits.append(place())
        for clock in clocks:
            self.learn(clock)

    def learn(self, clock):
        self.host.known.join(clock)
        self.finished.join(clock)

    def clear_workspaces(self):
        for stream in (self.default_stream, *self._pool):
            stream.workspace = None

    def synchronize(self, device=None):
        self.wait(*(stream.clock for stream in (self.default_stream, *self._pool)))


class Stream:
    def __init__(self, card):
        self.card, self.clock = card, Clock()
        self.workspace = None
        """cuBLAS's. Any work may allocate it, and a graph that is captured meanwhile writes to it."""

    def wait_stream(self, other):
        if self.card.host.capture:
            self.card.host.capture.wait_stream(self, other)
        else:
            self.clock.join(other.clock)

    def record_event(self):
        event = Event(self.card)
        event.record(self)
        return event

    def synchronize(self):
        self.card.wait(self.clock)


class Event:
    def __init__(self, card):
        self.card, self.clock, self.polls = card, Clock(), 0

    def record(self, stream=None):
        self.clock, self.polls = Clock((stream or self.card.host.stream).clock), 0

    def query(self):
        self.polls += 1
        if self.polls >= POLLS:
            self.card.learn(self.clock)
        return self.card.host.known.covers(self.clock)

    def synchronize(self):
        self.card.wait(self.clock)

    def elapsed_time(self, later):
        """There is no time here: a piece of work counts as a millisecond."""
        if not self.card.host.known.covers(later.clock):
            self.card.fail("an event is timed before it has completed")
        return sum(later.clock.values()) - sum(self.clock.values())


def place():
    """The innermost line of endoshot that is running on this thread."""
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    if frame is None:
        return "no line of endoshot"
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
