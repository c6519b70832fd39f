from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

def adam(
    parameters: NDArray[np.float32],
    gradients: NDArray[np.float32],
    first: NDArray[np.float32],
    second: NDArray[np.float32],
    schedule: NDArray[np.float32],
    step: int,
    beta2: float,
    epsilon: float,
    threads: int,
) -> None: ...
def gather(
    frames: NDArray[np.uint8],
    plan: NDArray[np.int64],
    out: NDArray[np.float32],
    mean: tuple[float, float, float],
    deviation: tuple[float, float, float],
    threads: int,
) -> None: ...
def head_steps(
    inputs: NDArray[np.float32],
    truth: NDArray[np.uint8],
    texts: NDArray[np.float32],
    cosines: NDArray[np.float32],
    visual: Sequence[tuple[int, ...]],
    semantic: Sequence[tuple[int, ...]],
    adapter_mean: NDArray[np.float32] | None,
    loss: int,
    constants: tuple[float, float, float, float],
    weights: Sequence[float],
    split: bool,
    parameters: NDArray[np.float32],
    first: NDArray[np.float32],
    second: NDArray[np.float32],
    schedule: NDArray[np.float32],
    beta2: float,
    epsilon: float,
    losses: NDArray[np.float32],
    instructions: str,
) -> None: ...
def left_out_areas(
    keys: NDArray[np.uint64],
    truth: NDArray[np.uint8],
    parts: NDArray[np.int32],
    blocks: NDArray[np.int32],
    areas: NDArray[np.float64],
) -> None: ...
def rank_areas(
    keys: NDArray[np.uint64],
    truth: NDArray[np.uint8],
    rows: NDArray[np.int32],
    parts: NDArray[np.int32],
    areas: NDArray[np.float64],
) -> None: ...
def format_score_rows(starts: bytes, scores: NDArray[np.float64]) -> bytes: ...
def parse_score_rows(starts: bytes, rows: bytes, scores: NDArray[np.float64]) -> bool: ...
def ranking(
    scores: NDArray[np.float32],
    truth: NDArray[np.uint8],
    margin: float,
    losses: NDArray[np.float32],
    slopes: NDArray[np.float32],
) -> None: ...
def topk(
    scores: NDArray[np.float32],
    truth: NDArray[np.uint8],
    members: NDArray[np.uint8],
    hits: NDArray[np.int32],
    strict_hits: NDArray[np.int32],
    picked: NDArray[np.int32],
    correct: NDArray[np.int32],
) -> None: ...
def instruction_sets() -> list[str]: ...

class Dense:
    """One method per primitive, on arrays: see kernels/dense/native.py."""

    def __init__(self, threads: int, instructions: str, /) -> None: ...
    def spin(self, steps: int, bf16: bool, /) -> int: ...
    def __getattr__(self, primitive: str) -> Callable[..., None]: ...

class VitKernels:
    """See kernels/vit.py, and kernels/native/vit/kernels.h for the numbers."""

    panel: int
    narrow_sum: int
    levels: int
    def __getattr__(self, operation: str) -> Callable[..., None]: ...

def vit_kernels(instructions: str, precision: str, /) -> VitKernels: ...
