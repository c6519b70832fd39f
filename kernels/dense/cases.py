"""Random arguments for one primitive at a time, to check an implementation or to time it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from endoshot.kernels.compare import relative_error
from endoshot.kernels.dense.layout import BOTTLENECK, GROWTH, STEM
from endoshot.kernels.dense.primitives import EPSILON, Norm, Primitives, Sink, Stats
from endoshot.kernels.dense.reference import ReferencePrimitives

FORWARD = ("stem", "max_pool", "conv1x1", "conv3x3", "mean_pool", "project", "global_pool")
NAMES = (*(f"{name}{suffix}" for name in FORWARD for suffix in ("", "_backward")), "norm_backward")
PRODUCTS = ("stem", "conv", "project")  # how the convolutions' names begin

GUARD = 200  # surrounds every tensor; large enough to spoil a result that reads it
MARGIN = 32  # elements of guard
KINK = 0.02  # the least distance of a pre-activation from zero


@dataclass(frozen=True)
class Case:
    """One call of the primitive `name`. `written` holds the positions of the arguments that it writes."""

    name: str
    arguments: tuple[Any, ...]
    written: tuple[int, ...]

    @property
    def outputs(self) -> list[Tensor]:
        return list(tensors(tuple(self.arguments[position] for position in self.written)))

    @property
    def operations(self) -> int:
        """Floating-point operations of the direct algorithm."""
        return operations(self.name, self.arguments)

    @property
    def bytes(self) -> int:
        """The size of all operands, each counted once."""
        return sum(tensor.nbytes for tensor in tensors(self.arguments))

    def clone(self) -> "Case":
        """A copy with the same strides and guards that shares no memory with this one."""
        return replace(self, arguments=tuple(map(_clone, self.arguments)))

    def with_strides_of(self, arguments: tuple[Any, ...]) -> "Case":
        """The same values, with as much room between a map's pixels as in another call of this primitive."""
        return replace(self, arguments=tuple(map(_with_stride, self.arguments, arguments)))

    def run(self, primitives: Primitives) -> None:
        getattr(primitives, self.name)(*self.arguments)


def tensors(argument: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples."""
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from tensors(item)


def operations(name: str, arguments: tuple[Any, ...]) -> int:
    """Two per product of a direct convolution; for the other primitives, a nominal four per input value."""
    x, *rest = (argument for argument in arguments if isinstance(argument, Tensor))
    if not name.startswith(PRODUCTS):
        return 4 * x.numel()
    w, y = rest[::-1] if name == "stem_backward" else rest[:2]
    passes = 2 if name.endswith("_backward") and name != "stem_backward" else 1
    return 2 * passes * y.shape[:3].numel() * w.numel()


def make_case(
    name: str,
    batch: int,
    height: int,
    width: int,
    channels: int,
    dtype: torch.dtype,
    device: torch.device | str,
    seed: int = 0,
) -> Case:
    """Arguments as the schedule would pass them, for an input of `[batch, height, width, channels]`.

    The stem, the max pool and the 3 x 3 convolution have the widths that DenseNet gives them, and ignore
    `channels`. The mean pool needs at least 2 x 2. Outputs hold NaN unless they are added to.
    """
    if name not in NAMES:
        raise ValueError(f"{name} is not a primitive")
    kind, backward = name.removesuffix("_backward"), name.endswith("_backward")
    channels = {"stem": 3, "max_pool": STEM, "conv3x3": BOTTLENECK}.get(kind, channels)
    draw = _Draw(dtype, torch.device(device), seed)
    pixels, halved = (batch, height, width), (batch, (height + 1) // 2, (width + 1) // 2)
    x, norm = draw.reader((*pixels, channels), sliced=kind not in ("stem", "project"))

    def result(*shape: int, sliced: bool = True, wide: bool = False) -> Tensor:
        """The forward pass's output, or its gradient."""
        return draw.place(draw.normal(*shape) + 0.25 if backward else draw.poison(*shape), sliced, wide)

    def case(inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> Case:
        return Case(name, (*inputs, *outputs), tuple(range(len(inputs), len(inputs) + len(outputs))))

    if kind == "norm":
        g = draw.place(draw.normal(*x.shape), sliced=True)
        sums = (draw.place(draw.normal(channels) * math.prod(pixels), wide=True) for _ in range(2))
        return Case(name, (x, Stats(norm.mean, norm.var), g, *sums), (2,))
    if kind == "stem":
        (w, dw), y = draw.weight(STEM, 7, 3), result(*halved, STEM)
        return case((x, y), (dw,)) if backward else case((x, w), (y, draw.stats(STEM)))
    if kind == "project":
        half = math.ceil(channels / 64) * 32
        (w, dw), y = draw.weight(half, 1, channels), result(*pixels, half)
        if backward:
            return case((x, w, y), (dw, draw.place(draw.poison(*x.shape))))
        return case((x, w), (y, draw.stats(half)))

    sink = draw.sink(x.shape, added=kind == "conv1x1")
    if kind == "max_pool":
        y = result(*halved, STEM)
        winner = _guarded(torch.full_like(y, 255, dtype=torch.uint8), gap=0)
        if not backward:
            return case((x, norm), (y, winner, draw.stats(STEM)))
        ReferencePrimitives().max_pool(x, norm, torch.empty_like(y), winner, None)
        return case((x, norm, winner, y), (sink,))
    if kind in ("conv1x1", "conv3x3"):
        outputs, size = (BOTTLENECK, 1) if kind == "conv1x1" else (GROWTH, 3)
        (w, dw), y = draw.weight(outputs, size, channels), result(*pixels, outputs)
        return case((x, norm, w, y), (dw, sink)) if backward else case((x, norm, w), (y, draw.stats(outputs)))
    if kind == "mean_pool":
        y = result(batch, height // 2, width // 2, channels, sliced=False)
    else:
        y = result(batch, channels, sliced=False, wide=True)
    return case((x, norm, y), (sink,)) if backward else case((x, norm), (y,))


def case_error(primitives: Primitives, case: Case) -> float:
    """The largest relative L2 error of any output against the reference. `case` is left as it was.

    It is infinite if a NaN is left, if a pool's winner differs, or if anything outside the outputs changed.
    """
    got, want = case.clone(), case.clone()
    got.run(primitives)
    want.run(ReferencePrimitives())
    worst = 0.0
    for ours, theirs in zip(got.outputs, want.outputs, strict=True):
        error = relative_error(ours, theirs)
        if error and not ours.is_floating_point():
            return math.inf
        worst = max(worst, error)
    for output, before in zip(got.outputs, case.outputs, strict=True):
        output.copy_(before)
    for after, before in zip(tensors(got.arguments), tensors(case.arguments), strict=True):
        if not torch.equal(_buffer(after).view(torch.uint8), _buffer(before).view(torch.uint8)):
            return math.inf
    return worst


class _Draw:
    """Random tensors, each in a guarded buffer of its own."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        self._dtype, self._wide = dtype, torch.promote_types(dtype, torch.float32)
        self._device, self._generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self._wide, device=self._device)

    def poison(self, *shape: int) -> Tensor:
        return torch.full(shape, math.nan, dtype=self._wide, device=self._device)

    def place(self, values: Tensor, sliced: bool = False, wide: bool = False) -> Tensor:
        return _guarded(values.to(self._wide if wide else self._dtype), gap=MARGIN * sliced)

    def reader(self, shape: tuple[int, ...], sliced: bool) -> tuple[Tensor, Norm]:
        channels = shape[-1]
        mean, deviation = 1.5 * self.normal(channels), 1 + 0.5 * self.normal(channels).tanh()
        gamma = (1 + 0.5 * self.normal(channels).tanh()) * (self.normal(channels) + 1).sign()
        norm = Norm(mean, deviation**2, gamma, 0.5 * self.normal(channels))
        scale = gamma * (norm.var + EPSILON).rsqrt()
        # On a grid, two values in a pool's window are either the same or well apart.
        x = ((mean + deviation * self.normal(*shape)) * 64).round().div(64).to(self._dtype)
        x = torch.where((scale * (x - mean) + norm.beta).abs() < KINK, x + 0.5, x)
        return self.place(x, sliced), Norm(*(self.place(part, wide=True) for part in norm))

    def weight(self, outputs: int, size: int, inputs: int) -> tuple[Tensor, Tensor]:
        w = self.normal(outputs, size, size, inputs) / math.sqrt(size * size * inputs)
        return self.place(w), self.place(self.poison(*w.shape), wide=True)

    def stats(self, channels: int) -> Stats:
        return Stats(*(self.place(self.poison(channels), wide=True) for _ in range(2)))

    def sink(self, shape: torch.Size, added: bool) -> Sink:
        total = self.normal if added else self.poison
        sums = (self.place(fill(shape[-1]), wide=True) for fill in (total, total, self.poison, self.poison))
        return Sink(self.place(total(*shape), sliced=True), *sums)


def _guarded(values: Tensor, gap: int) -> Tensor:
    """A copy with guards before and after it, and `gap` more between its rows."""
    channels = values.shape[-1]
    shape = (*values.shape[:-1], channels + gap)
    buffer = values.new_full((math.prod(shape) + 2 * MARGIN,), GUARD)
    return buffer[MARGIN:-MARGIN].view(shape)[..., :channels].copy_(values)


def _with_stride(argument: Any, like: Any) -> Any:
    if isinstance(argument, Tensor):
        return _guarded(argument, gap=like.stride(2) - like.shape[3]) if argument.dim() == 4 else argument
    return type(argument)(*map(_with_stride, argument, like))


def _buffer(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _clone(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return (
            _buffer(argument).clone().as_strided(argument.shape, argument.stride(), argument.storage_offset())
        )
    return argument and type(argument)(*map(_clone, argument))
