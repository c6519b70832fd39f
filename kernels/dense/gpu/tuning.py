"""Choose each convolution's tile by timing the candidates on the shapes that a schedule uses."""

import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from triton.errors import TritonError

from endoshot.kernels.dense.cases import Case, case_error, make_case
from endoshot.kernels.dense.gpu.backward.conv_backward import (
    Convolution,
    empty_parts,
    launch_conv1x1_backward,
    launch_conv_backward,
)
from endoshot.kernels.dense.gpu.forward.affine import affine_table
from endoshot.kernels.dense.gpu.forward.conv1x1 import Newest
from endoshot.kernels.dense.gpu.forward.conv3x3 import launch_conv3x3
from endoshot.kernels.dense.gpu.forward.merged_forward import FEW_TILES, LAUNCHERS
from endoshot.kernels.dense.gpu.launch import pixels
from endoshot.kernels.dense.gpu.primitives import TritonPrimitives
from endoshot.kernels.dense.gpu.tiles import CANDIDATES, Tile, Tiles, choose_tile, tile_key
from endoshot.kernels.dense.layout import GROWTH
from endoshot.kernels.dense.primitives import Call, Norm, Primitives
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.gpu.capture import capture

CALLS, REPLAYS = 8, 5
COPIES, COPY_BYTES = 16, 1 << 29  # the most that run at once; large maps fill the chip with fewer


def graph_seconds(call: Callable[[], None]) -> float:
    """The time of one call, already compiled, in a CUDA graph: these kernels are shorter than a launch."""

    def calls() -> None:
        for _ in range(CALLS):
            call()

    graph = capture(calls)
    graph.replay()  # the first replay uploads the graph
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / (1000 * CALLS)


def tune(schedule: Schedule, seconds: Callable[[Callable[[], None]], float] = graph_seconds) -> Tiles:
    """The fastest tiles for this schedule. Call it before any capture, on an idle device.

    A block's layers share the tile that is fastest on its middle layer. The schedule only lends its shapes: its
    parameters, gradients and statistics are left alone. A candidate that cannot run or disagrees with the
    reference in any block is dropped for all, with a warning, and RuntimeError is raised if a convolution has
    none left. fp32 has fixed tiles, so it gives an empty result.
    """
    passing = {name: list(range(len(tiles))) for name, tiles in CANDIDATES.items()}
    times: dict[tuple[str, str], dict[int, float]] = {}
    for (name, _), layers in _convolutions(schedule).items():
        key, middle = sorted(layers.items(), key=lambda item: item[1].arguments[0].shape[3])[len(layers) // 2]
        x = middle.arguments[0]
        batch, height, width, channels = x.shape
        case = make_case(name, batch, height, width, channels, x.dtype, x.device)
        if name == "conv3x3_backward":  # compiled for its strides, so only then is it training's own code
            case = case.with_strides_of(middle.arguments)
        copies = [case.clone() for _ in range(max(2, min(COPIES, COPY_BYTES // case.bytes)))]
        newest = _newest(case) if name == "conv1x1" else None
        taken: dict[int, float] = {}
        for index in list(passing[name]):
            tile = CANDIDATES[name][index]
            calls = [_as_in_training(copy, tile, newest) for copy in copies]
            if fault := _fault(TritonPrimitives({key: index}), case, calls[0]):
                warnings.warn(f"{key}: dropped {tile}, which {fault}", stacklevel=2)
                passing[name].remove(index)
            else:
                taken[index] = seconds(partial(_side_by_side, calls, x.device))
        if not passing[name]:
            raise RuntimeError(f"no tile of {name} works on this device")
        times |= {(name, layer): taken for layer in layers}
    # Shapes that were not tuned must not fall back on a candidate that was dropped.
    defaults = {name: left[0] for name, left in passing.items() if len(left) < len(CANDIDATES[name])}
    return defaults | {key: min(passing[name], key=taken.__getitem__) for (name, key), taken in times.items()}


def _newest(case: Case) -> Newest | None:
    """On small maps, a 1 x 1 convolution also merges the moments that the layer before it has left."""
    like = case.arguments[0]
    batch, height, width, _ = like.shape
    x, norm, w, out, stats = make_case("conv3x3", batch, height, width, 0, like.dtype, like.device).arguments
    moments = launch_conv3x3(x, affine_table(norm), w, out, True, choose_tile({}, "conv3x3", x))
    reader = Norm(stats.mean, stats.var, norm.gamma[:GROWTH], norm.beta[:GROWTH])
    return Newest(moments, reader) if len(moments.values) <= FEW_TILES else None


def _as_in_training(case: Case, tile: Tile, newest: Newest | None) -> Callable[[], object]:
    """The launch that the tile decides."""
    if case.name in LAUNCHERS:
        x, norm, w, out, _ = case.arguments
        merging = {"newest": newest} if newest else {}
        return partial(LAUNCHERS[case.name], x, affine_table(norm), w, out, True, tile, **merging)
    layer = Convolution(*case.arguments)
    if case.name == "conv3x3_backward":
        return partial(launch_conv_backward, layer, tile)
    pair = [layer, layer._replace(dy=layer.dy.clone())]
    return partial(launch_conv1x1_backward, pair, [empty_parts(layer.dw, layer.x) for _ in pair], tile)


def _side_by_side(calls: Sequence[Callable[[], object]], device: torch.device) -> None:
    """Each call on a stream of its own, as lanes run. Alone, the tile that spreads over most of the chip would win."""
    if device.type != "cuda":
        for call in calls:
            call()
        return
    current, streams = torch.cuda.current_stream(device), [torch.cuda.Stream(device) for _ in calls]
    for stream in streams:
        stream.wait_stream(current)
    for stream, call in zip(streams, calls, strict=True):
        with torch.cuda.stream(stream):
            call()
    for stream in streams:
        current.wait_stream(stream)


def _fault(primitives: Primitives, case: Case, timed: Callable[[], object]) -> str | None:
    try:
        timed()  # also compiles it, which must come before a capture
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            error = case_error(primitives, case)
    except torch.OutOfMemoryError:
        raise
    except (TritonError, RuntimeError) as failure:
        return f"cannot run: {failure}"
    # Rounding the operand and the result comes to about a third of this bound.
    return None if error < torch.finfo(case.arguments[0].dtype).eps else f"is off by {error:.2g}"


def _convolutions(schedule: Schedule) -> dict[tuple[str, int], dict[str, Call]]:
    """For each primitive and map size, the call behind each key."""
    found: dict[tuple[str, int], dict[str, Call]] = {}
    forward, backward = schedule.passes[True]
    for call in forward + backward:
        name, x = call.name, call.arguments[0]
        if name in CANDIDATES and x.dtype != torch.float32:
            found.setdefault((name, pixels(x)), {})[tile_key(name, x)] = call
    return found
