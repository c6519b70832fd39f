"""What a candidate offers to be timed, and what comes of it."""

import math
import statistics
from collections.abc import Callable, Generator
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple


@dataclass
class Measurement:
    """One row of the results. `work`, `operations` and `bytes` are those of one repetition."""

    case: str
    repeat: Callable[[], object] | None = None
    """One repetition, which may leave work queued on a GPU. It stays in the candidate's process."""
    work: float = 1
    unit: str = ""
    """What `work` counts. Without a unit, the row shows a time."""
    _: KW_ONLY
    candidate: str = ""
    """By default the name of the candidate that offers it."""
    operations: float = 0
    bytes: float = 0
    against: str = ""
    """The case whose peers this one is compared with, if not its own."""
    lanes: int = 0
    """The lanes that the process holds, and with `store_bytes` what they share on a GPU."""
    store_bytes: int = 0
    checked: float = 0
    """The largest error against the reference, as a share of what is allowed."""
    cosine: float | None = None
    over_eager: float | None = None
    """For a frozen model: the features' least cosine to those of eager fp32, and the speed over its."""

    # The harness fills in the rest.
    peer: bool = False
    precision: str = ""
    seconds: list[float] = field(default_factory=list)
    host_peak: int = 0
    gpu_peak: int = 0
    failure: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def rate(self) -> float:
        return self.work / self.median

    @property
    def lane_peak(self) -> float:
        return (self.gpu_peak - self.store_bytes) / self.lanes if self.gpu_peak and self.lanes else 0


Offers = Generator[list[Measurement], None, None]


class Candidate(NamedTuple):
    """`prepare` runs in the candidate's process. It checks, warms up and yields once; the rest is clean-up."""

    name: str
    prepare: Callable[[], Offers]
    peer: bool = False
    precision: str = ""
    """Set where it is not the benchmark's own."""


class Target(NamedTuple):
    text: str
    value: float | None
    relation: str
    goal: float


@dataclass
class Results:
    measurements: list[Measurement]
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class WrongResultError(Exception):
    """A candidate disagrees with the reference, so it is not timed."""


def within(name: str, error: float, bound: float) -> float:
    """The share of its bound that an error takes. Raises WrongResultError past it."""
    if not error <= bound < math.inf:
        raise WrongResultError(f"{name} is off by {error:.2g}, and {bound:.2g} is allowed")
    return error / bound if error else 0.0


def fastest(measurements: list[Measurement], case: str, *candidates: str) -> Measurement | None:
    """Of these candidates, or else of all peers, if any has been timed on the case."""
    timed = [m for m in measurements if m.case == case and not m.failure]
    among = [m for m in timed if (m.candidate in candidates if candidates else m.peer)]
    return max(among, key=lambda m: m.rate, default=None)


def speedup(ours: Measurement | None, theirs: Measurement | None) -> float | None:
    return ours.rate / theirs.rate if ours and theirs else None
