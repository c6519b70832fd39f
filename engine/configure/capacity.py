"""How many lanes fit, how many finish a study first, and how a CPU's cores are divided among them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from endoshot.engine.device.machine import Compute
from endoshot.engine.plan.jobs import LaneShape

MOST_LANES = 25
SCRATCH_BYTES = 64 << 20
THREAD_LOSS = 0.1  # share of a step that a second thread does not speed up; see docs/performance.md


def lane_bytes(shape: LaneShape, compute: Compute) -> int:
    """An estimate of one lane's memory, from the maps that it keeps for the backward pass."""
    values = shape.backbone.kept_values(shape.size, compute.backend)
    # Five flat buffers, their rounded or autograd copy, and a checkpoint on its way out.
    weights = shape.layouts[0].size * 4 * (7 if compute.device.type == "cuda" else 14)
    scores = shape.scored * shape.classes * 4
    return int(values * shape.batch * compute.dtype.itemsize) + weights + scores + SCRATCH_BYTES


def quickest_lanes(rates: Mapping[int, float], jobs: Sequence[int], worthwhile: float) -> int:
    """The fewest lanes that finish within a factor `worthwhile` of the shortest time.

    `rates` is by number of lanes, and `jobs` counts the jobs of each shape. These run in rounds, and a last round
    that is nearly empty runs at the rate of few lanes: 25 jobs end sooner as 9 + 9 + 7 than as 8 + 8 + 8 + 1.
    """
    timed = sorted(rates)

    def one_round(lanes: int) -> float:
        return float(np.interp(lanes, [0, *timed], [0, *(count / rates[count] for count in timed)]))

    times = {
        lanes: sum(count // lanes * one_round(lanes) + one_round(count % lanes) for count in jobs)
        for lanes in range(timed[0], timed[-1] + 1)
    }
    return min(lanes for lanes, time in times.items() if time <= worthwhile * min(times.values()))


def spare_lanes(jobs: int, lanes: int, room: int) -> int:
    """The jobs that a CPU's last full round takes on as well, if there is `room` for that many lanes in all.

    All of them then share the cores step by step, and end together: 3 jobs on 2 cores take 1.5 rounds, not 2.
    """
    left_over = jobs % lanes if jobs > lanes else 0
    return left_over if lanes + left_over <= room else 0


def threads_per_replicate(cores: int, jobs: int, most_lanes: int, room: int) -> int:
    """The division that finishes first. Lanes side by side lose less than threads do, but can leave cores idle."""

    def time(threads: int) -> float:
        lanes = max(1, min(cores // threads, most_lanes))
        rounds = jobs / lanes if spare_lanes(jobs, lanes, room) else math.ceil(jobs / lanes)
        return rounds * (THREAD_LOSS + (1 - THREAD_LOSS) / threads)

    return min(range(1, cores + 1), key=time)
