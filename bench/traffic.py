"""A model of one fused training step on a GPU: each kernel's launches, traffic and operations, and their time.

Nothing is measured. The real schedule and launchers run on meta tensors, and every launch is counted.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from endoshot.bench.cases.train_task import meta_schedule
from endoshot.engine.model.heads import MLP, Widths
from endoshot.engine.settings import Settings
from endoshot.kernels.dense.cases import PRODUCTS, operations, tensors
from endoshot.kernels.dense.gpu.launch import recorded
from endoshot.kernels.dense.gpu.primitives import TritonPrimitives
from endoshot.kernels.layout import Layout

CHIPS = {"A100": (2.039e12, 312e12), "H100": (3.35e12, 989e12)}  # bytes and dense bf16 operations a second
UPDATE_G = ("conv1x1_backward", "newest_backward", "norm_backward", "sum_readers")  # read it and write it
KERNEL_OF = {"project": "conv1x1", "project_backward": "weight_gradient"}

CLASS_VECTOR = 768
HEAD_LAUNCHES = 98
# A head's parameter is read forward and backward; its gradient is written, then moved to the flat buffer.
HEAD_BYTES = 20
ADAM_BYTES = 28  # a parameter and two moments are read and written, and a gradient is read
ADAM_OPERATIONS = 12

RATES = "; ".join(f"{name}: {b / 1e9:,.0f} GB/s, {o / 1e12:.0f} TFLOP/s" for name, (b, o) in CHIPS.items())
ASSUMPTIONS = f"""\
This is a model, not a measurement.

- Each launch moves each of its operands to or from device memory once, and twice if it updates it in place.
- Reading an operand again within a launch is taken to hit L2. Nothing is taken to stay there between
  launches, not even partial sums.
- Heads and losses get an allowance of {HEAD_LAUNCHES} launches and {HEAD_BYTES} bytes a parameter.
- In the backbone only products count as operations, and a convolution's all go to its main kernel.
- A row's floor is the longer of its bytes and its operations at the data-sheet rates of the 80 GB SXM cards
  ({RATES}). Launches take no time."""


@dataclass
class Row:
    """One kernel's work in a step."""

    launches: int = 0
    bytes: int = 0
    operations: int = 0

    def launched(self, *operands: Any) -> None:
        self.launches += 1
        self.bytes += sum(tensor.nbytes for tensor in tensors(operands))


class _TorchCalls(TorchDispatchMode):
    """Counts what is launched outside Triton."""

    def __init__(self, rows: dict[str, Row]) -> None:
        super().__init__()
        self._rows = rows

    def __torch_dispatch__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **(kwargs or {}))
        if not call.is_view and call is not torch.ops.aten.new_empty.default:
            row = self._rows["torch: copies, running statistics"]
            # A copy returns its destination, which it does not read.
            row.launched(args, None if call is torch.ops.aten.copy_.default else result)
        return result


def traffic_model(settings: Settings) -> dict[str, Row]:
    """One bf16 training step with the default tiles, by kernel."""
    schedule, rows = meta_schedule(settings, TritonPrimitives()), defaultdict[str, Row](Row)
    images = schedule.images
    rows["gather"] = Row(1, images.numel() + images.nbytes, 2 * images.numel())
    with recorded() as launches, _TorchCalls(rows):
        schedule.forward(training=True)
        schedule.backward()
    for launch in launches:
        name = launch.kernel.__name__.removeprefix("_")
        rows[name].launched(launch.arguments, launch.named["g"] if name in UPDATE_G else None)
    for name, arguments in chain(*schedule.passes[True]):
        if name.startswith(PRODUCTS):
            rows[KERNEL_OF.get(name, name)].operations += operations(name, arguments)
    heads = Layout(MLP.shapes(Widths(settings.network.width, CLASS_VECTOR))[0]).size
    parameters = Layout(settings.network.shapes()[0]).size + heads
    rows["heads and losses"] = Row(HEAD_LAUNCHES, HEAD_BYTES * heads, 6 * len(images) * heads)
    rows["Adam"] = Row(1, ADAM_BYTES * parameters, ADAM_OPERATIONS * parameters)
    return dict(rows)


def format_traffic(rows: dict[str, Row], frames: int) -> str:
    """A Markdown table with a total, followed by the model's assumptions."""
    header = ["Launches", "MB a step", "MB a frame", "GFLOP a step", *(f"{chip} floor, ms" for chip in CHIPS)]
    table = {}
    for name, row in rows.items():
        floors = (1e3 * max(row.bytes / moves, row.operations / peak) for moves, peak in CHIPS.values())
        table[name] = [row.launches, row.bytes / 1e6, row.bytes / 1e6 / frames, row.operations / 1e9, *floors]
    table["**Total**"] = np.sum(list(table.values()), 0)
    lines = [f"| Kernel (modelled) | {' | '.join(header)} |", "|---|" + "---:|" * len(header)]
    for name, values in table.items():
        cells = map(format, values, (",.0f", ",.0f", ".1f", ".1f", *[".2f"] * len(CHIPS)))
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", ASSUMPTIONS])
