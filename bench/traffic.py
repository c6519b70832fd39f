"""A model of one fused training step on a GPU: launches, traffic, operations, instructions and the time they need.

Nothing is measured. The real schedule and launchers run on meta tensors, and every launch is counted.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from endoshot.bench.cases.instructions import InstructionCounter
from endoshot.bench.cases.train_task import meta_schedule
from endoshot.engine.model.method import HEAD_WIDTHS
from endoshot.engine.settings import Settings
from endoshot.kernels.dense.cases import operations, tensors
from endoshot.kernels.dense.gpu.launch import recorded
from endoshot.kernels.dense.gpu.primitives import TritonPrimitives
from endoshot.kernels.dense.primitives import Call
from endoshot.kernels.layout import Layout


class Chip(NamedTuple):
    """Data-sheet figures: bytes a second, dense bf16 operations a second, and warp instructions a second."""

    name: str
    bandwidth: float
    peak: float
    issue: float = math.inf

    def floor(self, row: "Row") -> float:
        """Milliseconds."""
        return 1e3 * max(
            row.bytes / self.bandwidth, row.operations / self.peak, row.instructions / self.issue
        )


# Only sm_90 code is counted. Each of an H100's 132 multiprocessors issues four instructions a cycle.
CHIPS = (Chip("A100", 2.039e12, 312e12), Chip("H100", 3.35e12, 989e12, 132 * 4 * 1.755e9))
UPDATE_G = ("_conv1x1_backward", "_newest_backward", "_norm_backward", "_sum_readers")  # read it and write it

CLASS_VECTOR = 768
HEAD_LAUNCHES = 98
# A head's parameter is read forward and backward; its gradient is written, then moved to the flat buffer.
HEAD_BYTES = 20
ADAM_BYTES = 28  # a parameter and two moments are read and written, and a gradient is read
ADAM_OPERATIONS = 12
CUDNN_CHANNELS = 8  # what cuDNN is taken to pad the images to, for the tensor cores

RATES = "; ".join(f"{c.name}: {c.bandwidth / 1e9:,.0f} GB/s, {c.peak / 1e12:.0f} TFLOP/s" for c in CHIPS)
ASSUMPTIONS = f"""\
This is a model, not a measurement.

- Each launch moves each of its operands to or from device memory once, and twice if it updates it in place.
- Reading an operand again within a launch is taken to hit L2. Nothing is taken to stay there between
  launches, not even partial sums.
- Two items are allowances. cuDNN gets two more launches a call, and a copy of the images padded to
  {CUDNN_CHANNELS} channels. Heads and losses get {HEAD_LAUNCHES} launches and {HEAD_BYTES} bytes a parameter.
- Instructions are per warp, from the dense blocks' sm_90 code: all that is outside loops, and each trip of a loop.
  Launches that add up sums and also settle a gradient count as norm_backward.
- A row's floor is the longest of its bytes, its operations and (H100) its instructions at the data-sheet rates
  of the 80 GB SXM cards ({RATES}). Launches take no time."""


@dataclass
class Row:
    """The work of one kind in a step."""

    launches: int = 0
    bytes: int = 0
    operations: int = 0
    instructions: int = 0


def traffic_model(settings: Settings, instructions: bool = False) -> dict[str, Row]:
    """One bf16 training step with the default tiles, by kind of work. Counting `instructions` compiles it."""
    counter = _Counter(InstructionCounter() if instructions else None)
    schedule = meta_schedule(settings, counter)
    with counter:
        schedule.forward(training=True)
        schedule.backward()
    images = schedule.images
    for name in ("stem", "stem_backward"):
        counter.rows[name].launches += 2
        counter.rows[name].bytes += 2 * images.nbytes // 3 * CUDNN_CHANNELS
    heads = sum(
        (inputs + 1) * outputs
        for width in (settings.network.width, CLASS_VECTOR)
        for inputs, outputs in pairwise((width, *HEAD_WIDTHS.values()))
    )
    parameters = Layout(settings.network.shapes()[0]).size + heads
    return {
        "gather": Row(1, images.numel() + images.nbytes, 2 * images.numel()),
        **counter.rows,
        "heads and losses": Row(HEAD_LAUNCHES, HEAD_BYTES * heads, 6 * len(images) * heads),
        "Adam": Row(1, ADAM_BYTES * parameters, ADAM_OPERATIONS * parameters),
    }


def format_traffic(rows: dict[str, Row], frames: int) -> str:
    """A Markdown table with a total, followed by the model's assumptions."""
    columns: dict[str, tuple[str, Callable[[Row], float]]] = {
        "Launches": (",d", lambda row: row.launches),
        "MB a step": (",.0f", lambda row: row.bytes / 1e6),
        "MB a frame": (".1f", lambda row: row.bytes / 1e6 / frames),
        "GFLOP a step": (".1f", lambda row: row.operations / 1e9),
    }
    if any(row.instructions for row in rows.values()):
        columns["M instructions"] = ",.0f", lambda row: row.instructions / 1e6
    columns |= {f"{chip.name} floor, ms": (".2f", chip.floor) for chip in CHIPS}
    lines = [f"| Work (modelled) | {' | '.join(columns)} |", "|---|" + "---:|" * len(columns)]
    for name, summed in [*((name, [row]) for name, row in rows.items()), ("**Total**", [*rows.values()])]:
        cells = (format(sum(map(value, summed)), form) for form, value in columns.values())
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", ASSUMPTIONS])


class _Counter(TorchDispatchMode):
    """Stands in for the primitives, and charges each with its Triton launches and its torch calls."""

    def __init__(self, instructions: InstructionCounter | None) -> None:
        super().__init__()
        self.rows: dict[str, Row] = defaultdict(Row)
        self._instructions = instructions
        self._uncharged: list[Any] = []  # the operands of each launch

    def run_pass(self, calls: Sequence[Call]) -> None:
        self._charge("weight copy, running statistics")
        with recorded() as launches:
            for name in TritonPrimitives().launch_pass(calls):
                for launch in launches:
                    updated = launch.named["g"] if launch.kernel.__name__ in UPDATE_G else None
                    self._uncharged.append((launch.arguments, updated))
                    if self._instructions:
                        self.rows[name].instructions += self._instructions.count(launch)
                launches.clear()
                self._charge(name)
        for name, arguments in calls:
            self.rows[name].operations += operations(name, arguments)

    def __torch_dispatch__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **(kwargs or {}))
        if call is torch.ops.aten.convolution.default:
            # cuDNN keeps the input's layout, which meta tensors do not.
            result = result.contiguous(memory_format=torch.channels_last)
        if not call.is_view and call is not torch.ops.aten.new_empty.default:
            # A copy returns its destination, which it does not read.
            self._uncharged.append((args, None if call is torch.ops.aten.copy_.default else result))
        return result

    def _charge(self, name: str) -> None:
        self.rows[name].launches += len(self._uncharged)
        self.rows[name].bytes += sum(tensor.nbytes for tensor in tensors(tuple(self._uncharged)))
        self._uncharged.clear()
