"""How much faster a processor runs a dense layer in bf16 than in fp32."""

import time

import torch

from endoshot.kernels.dense.cases import make_case
from endoshot.kernels.dense.primitives import Primitives

TIMED = ("conv1x1", "conv3x3", "conv1x1_backward", "conv3x3_backward")
TIMED_SIZE = 4, 28, 28, 320  # an average layer of DenseNet-121, on a few frames
TIMINGS, TURN_SECONDS = 3, 0.02  # a turn outlasts the tick of a coarse clock


def bf16_lead(primitives: Primitives) -> float:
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
