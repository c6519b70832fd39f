"""Putting the simulated device in place. Only endoshot's own modules see it as `torch.cuda`."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from simulated_cuda.card import PACKAGE, Card, Clock, Event, Fault
from simulated_cuda.graphs import Graph, capture, new_pool
from simulated_cuda.kernels import DensePrimitives, launch_triton
from simulated_cuda.tensors import Calls, Operations

MEMORY = 80 << 30
NAMES_A_DEVICE = re.compile(r"^import torch$.*torch\.(cuda|autocast|Generator)\b", re.MULTILINE | re.DOTALL)


class Torch:
    """torch, apart from what would ask for the driver."""

    def __init__(self, card):
        self.cuda = SimpleNamespace(
            is_available=lambda: True,
            device_count=lambda: 1,
            set_device=lambda device: None,
            get_device_capability=lambda device=None: (9, 0),
            get_device_properties=lambda device: SimpleNamespace(name="Simulated GPU", total_memory=MEMORY),
            mem_get_info=lambda device=None: (MEMORY, MEMORY),
            empty_cache=lambda: None,
            synchronize=card.synchronize,
            get_sync_debug_mode=lambda: 2 if card.refuses_waits else 0,
            set_sync_debug_mode=lambda mode: setattr(card, "refuses_waits", mode in ("error", 2)),
            Stream=card.new_stream,
            stream=card.on,
            current_stream=lambda device=None: card.host.stream,
            Event=type("Event", (Event,), {"__init__": lambda event, **_: Event.__init__(event, card)}),
            CUDAGraph=partial(Graph, card),
            graph=partial(capture, card),
            graph_pool_handle=partial(new_pool, card),
        )

    def autocast(self, device_type, *args, **kwargs):
        return torch.autocast("cpu", *args, **kwargs)

    def Generator(self, device=None):
        return torch.Generator()

    def from_dlpack(self, lent):
        """What stands in for another library's memory is a tensor already."""
        return lent

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def simulated_cuda():
    """Yields the `Card`. At the end it raises the first fault, even one that the engine has caught."""
    from triton.runtime import KernelInterface

    from endoshot.engine.device import tuning_cache
    from endoshot.kernels.dense.gpu.primitives import TritonPrimitives

    card, submit = Card(), ThreadPoolExecutor.submit

    def submit_with_device(pool, task, /, *args, **kwargs):
        """A task knows as much of the device's progress as the thread that handed it over."""
        known = Clock(card.host.known)

        def run():
            card.host.known.join(known)
            with Calls(card), Operations(card):
                return task(*args, **kwargs)

        return submit(pool, run)

    def primitives(tiles=None):
        return DensePrimitives(card, TritonPrimitives(tiles))

    replaced = {f"{module}.torch": Torch(card) for module in _modules_that_name_a_device()} | {
        "endoshot.kernels.dense.gpu.tuning.TritonPrimitives": primitives,
        "endoshot.kernels.dense.gpu.primitives.TritonPrimitives": primitives,
        "endoshot.engine.backends.fast.compiled": lambda function: function,
        "endoshot.engine.backends.compiled.compiled": lambda function: function,
        "endoshot.engine.device.isolation.needs_child": lambda device: False,
        "concurrent.futures.ThreadPoolExecutor.submit": submit_with_device,
    }
    with ExitStack() as patches:
        for target, stand_in in replaced.items():
            patches.enter_context(mock.patch(target, stand_in))
        # Only a CPU build may lack this private call.
        clear = "torch._C._cuda_clearCublasWorkspaces"
        patches.enter_context(mock.patch(clear, card.clear_workspaces, create=not torch.version.cuda))
        launcher = mock.patch.object(
            KernelInterface, "__getitem__", lambda kernel, grid: partial(launch_triton, card, kernel)
        )
        patches.enter_context(launcher)
        tuning_cache._setup.cache_clear()  # it remembers the card's name
        patches.callback(tuning_cache._setup.cache_clear)
        try:
            with Calls(card), Operations(card):
                yield card
        finally:
            if card.faults:
                raise Fault(card.faults[0])


@cache
def _modules_that_name_a_device():
    files = [
        file for top in ("engine", "kernels", "loaders", "bench") for file in Path(PACKAGE, top).rglob("*.py")
    ]
    paths = [file.relative_to(PACKAGE) for file in files if NAMES_A_DEVICE.search(file.read_text())]
    names = [".".join(("endoshot", *path.with_suffix("").parts)) for path in paths]
    return [import_module(name).__name__ for name in names]
