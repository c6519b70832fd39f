"""CUDA graphs. A capture computes nothing, and a replay knows only addresses: no Python of the step runs again."""

import ctypes
import gc
import weakref
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only

from simulated_cuda.card import Memory
from simulated_cuda.memory import memory_of, on_the_values


class Graph:
    def __init__(self, card):
        self.card, self.kernels, self.reads, self.writes = card, [], set(), set()
        self.owned = []
        """What was allocated during the capture. It keeps nothing else alive."""
        self.scratch = []
        self.origin, self.forks = None, set()

    def __del__(self):
        """As in torch 2.14, whichever other graph uses that workspace (pytorch 193402)."""
        if self.origin:
            self.origin.workspace = None

    def record(self, kernel, arguments, reads, writes):
        if self.card.host.stream not in (self.origin, *self.forks):
            self.card.fail("work goes to a stream that is not part of the capture")
        if not all(memory.on_device for memory in reads | writes):
            self.card.fail("a graph copies from or to the host")
        with on_the_values(self.card):
            self.kernels.append((kernel, tree_map_only(torch.Tensor, by_address, arguments)))
        self.reads |= set(map(weakref.ref, reads))
        self.writes |= set(map(weakref.ref, writes))

    def wait_stream(self, waiting, awaited):
        """Another stream enters the capture by waiting for it, and must be waited for in turn."""
        if waiting is self.origin:
            self.forks.discard(awaited)
        elif awaited is self.origin:
            self.forks.add(waiting)

    def replay(self):
        reads, writes = ([reference() for reference in some] for some in (self.reads, self.writes))
        if None in reads + writes:
            self.card.fail("a graph uses memory that has been freed")
        self.card.enqueue(reads, writes + self.scratch)
        self.card.replays += 1
        with on_the_values(self.card), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for kernel, arguments in self.kernels:
                kernel(*arguments)


@contextmanager
def capture(card, graph, pool=None, stream=None, capture_error_mode="global"):
    if gc.isenabled():
        card.fail("the garbage collector may free a graph or a kernel during this capture")
    if capture_error_mode != "thread_local":
        card.fail("a CUDA call on another thread would spoil this capture")
    card.synchronize()
    graph.origin = stream = stream or card.default_stream
    if not stream.workspace:
        stream.workspace = Memory(card, on_device=False)
        graph.owned.append(stream.workspace)
    graph.writes.add(weakref.ref(stream.workspace))
    graph.scratch = [pool or new_pool(card)]
    card.host.capture = graph
    try:
        with card.on(stream):
            yield
    finally:
        card.host.capture = None
    if graph.forks:
        card.fail("a capture ends without waiting for a stream that entered it")


def new_pool(card):
    """Graphs that share one reuse each other's temporaries, so each replay counts as writing it."""
    return Memory(card, on_device=False)


def by_address(tensor):
    """The same elements without owning them. A number from the host is frozen, as a kernel's arguments are."""
    storage = tensor.untyped_storage()
    if memory_of(tensor) is None or not storage.nbytes():
        return tensor.detach().clone()
    raw = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    alias = torch.frombuffer(raw, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=tensor.dtype).set_(
        alias, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
