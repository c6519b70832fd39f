"""What `--precision auto` means. On a CPU that is found out once per machine, by checking and timing bf16."""

import time
from collections.abc import Callable
from typing import Any

import torch

from endoshot.engine.kernel_checks import ROUNDING
from endoshot.engine.machine import find_precision, hardware
from endoshot.engine.settings import AUTO
from endoshot.engine.tuned import remembered
from endoshot.kernels.dense.cases import NAMES, case_error, make_case
from endoshot.kernels.dense.native import NativePrimitives, has_bf16_instructions

TIMED = ("conv1x1", "conv3x3", "conv1x1_backward", "conv3x3_backward")
TIMED_SIZE = 4, 28, 28, 320  # an average layer of DenseNet-121, on a few frames
TIMINGS, TURN_SECONDS = 3, 0.02  # a turn outlasts the tick of a coarse clock
# Some processors take as long for a bf16 product as for two in fp32. They stay well under this lead.
WORTHWHILE = 1.15


def choose_precision(name: str, device: torch.device, backend: str, say: Callable[[str], None]) -> str:
    """As `find_precision`, but `auto` also takes bf16 on a processor where it is faster. `say` hears why."""
    precision = find_precision(name, device, backend)
    if device.type != "cpu":
        return precision
    if not has_bf16_instructions():
        if precision == "bf16":
            say("This processor has no AVX-512 bf16 instructions, so bf16 is emulated and slower than fp32")
        return precision
    if name != AUTO or backend == "reference":
        return precision
    machine = hardware(device)
    found = remembered("precision", device, [machine["processor"], machine["instructions"]], _try_bf16)
    if found["faulty"]:
        say(f"Taking fp32: in bf16, {found['faulty'][0]} disagrees with its reference on this processor")
        return "fp32"
    precision = "bf16" if found["lead"] >= WORTHWHILE else "fp32"
    say(f"Taking {precision}: on this processor a dense layer is {found['lead']:.2f} times as fast in bf16")
    return precision


def _try_bf16() -> dict[str, Any]:
    primitives = NativePrimitives(1)
    errors = {n: case_error(primitives, make_case(n, 2, 6, 6, 64, torch.bfloat16, "cpu")) for n in NAMES}
    faulty = [name for name, error in errors.items() if not error <= ROUNDING["bf16"]]
    return {"faulty": faulty, "lead": _lead(primitives), "provisional": bool(faulty)}


def _lead(primitives: NativePrimitives) -> float:
    """The speed of bf16 over fp32, by this thread's own clock and its best turn, which other work hardly moves."""
    cases = [
        make_case(name, *TIMED_SIZE, dtype, "cpu")
        for name in TIMED
        for dtype in (torch.float32, torch.bfloat16)
    ]
    best = [float("inf")] * len(cases)
    for _ in range(TIMINGS):
        for index, case in enumerate(cases):
            started, runs = time.thread_time(), 0
            while (spent := time.thread_time() - started) < TURN_SECONDS:
                case.run(primitives)
                runs += 1
            best[index] = min(best[index], spent / max(runs, 1))
    return sum(best[::2]) / sum(best[1::2])
