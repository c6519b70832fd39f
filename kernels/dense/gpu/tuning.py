"""Choose each convolution's tile by timing the candidates on the shapes that a schedule uses."""

import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor
from triton.errors import TritonError

from endoshot.kernels.dense.cases import Case, case_error, make_case
from endoshot.kernels.dense.gpu.primitives import TritonPrimitives
from endoshot.kernels.dense.gpu.stem import exact_cudnn
from endoshot.kernels.dense.gpu.tiles import CANDIDATES, TILES_VERSION, Tiles, tile_key
from endoshot.kernels.dense.primitives import Primitives
from endoshot.kernels.dense.schedule import Schedule

__all__ = ["TILES_VERSION", "Tiles", "graph_seconds", "tune"]

CALLS, REPLAYS = 8, 5


def graph_seconds(call: Callable[[], None]) -> float:
    """The time of one call, already compiled, in a CUDA graph: these kernels are shorter than a launch."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(CALLS):
            call()
    graph.replay()  # the first replay uploads the graph
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / (1000 * CALLS)


def tune(
    build: Callable[[Primitives], Schedule], seconds: Callable[[Callable[[], None]], float] = graph_seconds
) -> Tiles:
    """The fastest tiles for the schedule that `build` makes. Call it before any capture, on an idle device.

    The schedule only lends its shapes: its parameters, gradients and statistics are left alone. A candidate
    that cannot run or disagrees with the reference on any shape is dropped for all, with a warning, and
    RuntimeError is raised if a convolution has none left. fp32 has one tile, so it gives an empty result.
    """
    passing = {name: list(range(len(tiles))) for name, tiles in CANDIDATES.items()}
    times: dict[tuple[str, str], dict[int, float]] = {}
    for key, (name, x) in _convolutions(build).items():
        batch, height, width, channels = x.shape
        case = make_case(name, batch, height, width, channels, x.dtype, x.device)
        times[name, key] = {}
        for index in list(passing[name]):
            primitives = TritonPrimitives({key: index})
            if fault := _fault(primitives, case):
                warnings.warn(f"{key}: dropped {CANDIDATES[name][index]}, which {fault}", stacklevel=2)
                passing[name].remove(index)
            else:
                times[name, key][index] = seconds(partial(case.clone().run, primitives))
        if not passing[name]:
            raise RuntimeError(f"no tile of {name} works on this device")
    # Shapes that were not tuned must not fall back on a candidate that was dropped.
    defaults = {name: left[0] for name, left in passing.items() if len(left) < len(CANDIDATES[name])}
    return defaults | {key: min(passing[name], key=taken.__getitem__) for (name, key), taken in times.items()}


def _fault(primitives: Primitives, case: Case) -> str | None:
    try:
        with exact_cudnn():
            error = case_error(primitives, case)
    except torch.OutOfMemoryError:
        raise
    except (TritonError, RuntimeError) as failure:
        return f"cannot run: {failure}"
    # Rounding the operand and the result comes to about a third of this bound.
    return None if error < torch.finfo(case.arguments[0].dtype).eps else f"is off by {error:.2g}"


def _convolutions(build: Callable[[Primitives], Schedule]) -> dict[str, tuple[str, Tensor]]:
    """The primitive and the input behind each key."""
    found: dict[str, tuple[str, Tensor]] = {}

    def note(name: str, x: Tensor, *_: object) -> None:
        if name in CANDIDATES and x.dtype != torch.float32:
            found[tile_key(name, x)] = name, x

    class Listener:
        def __getattr__(self, name: str) -> Callable[..., None]:
            return partial(note, name)

    schedule = build(cast(Primitives, Listener()))
    schedule.forward(training=False)  # training's shapes, without touching the running statistics
    schedule.backward()
    return found
