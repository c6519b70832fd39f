"""The Triton kernel of the ranking loss. kernels/ranking.py has the formula and the launcher."""

import triton
import triton.language as tl


@triton.jit
def ranking_kernel(
    scores: tl.tensor,
    truth: tl.tensor,
    margin: tl.tensor,
    losses: tl.tensor,
    slopes: tl.tensor,
    CLASSES: tl.constexpr,
    PADDED: tl.constexpr,
    RIVALS: tl.constexpr,
) -> None:
    """One program a frame. Each pair is seen from both ends, so no slope needs an atomic."""
    frame = tl.program_id(0).to(tl.int64)
    row = frame * CLASSES
    column = tl.arange(0, PADDED)
    score = tl.load(scores + row + column, mask=column < CLASSES, other=0.0)[None, :]
    is_present = tl.load(truth + row + column, mask=column < CLASSES, other=0) != 0
    present = is_present[None, :]
    gap = tl.load(margin)
    hinges = tl.zeros((RIVALS, PADDED), tl.float32)
    violations = tl.zeros((RIVALS, PADDED), tl.int32)
    for start in range(0, CLASSES, RIVALS):
        rival = start + tl.arange(0, RIVALS)[:, None]
        rival_score = tl.load(scores + row + rival, mask=rival < CLASSES, other=0.0)
        rival_present = tl.load(truth + row + rival, mask=rival < CLASSES, other=0) != 0
        hinge = tl.where(present, (gap + rival_score) - score, (gap + score) - rival_score)
        # Not `hinge > 0`, which would drop a NaN.
        violated = (present != rival_present) & (rival < CLASSES) & ~(hinge <= 0)
        hinges += tl.where(violated & present, hinge, 0.0)
        violations += violated.to(tl.int32)
    count = tl.sum(violations, 0)
    slope = tl.where(is_present, -count, count).to(tl.float32)
    tl.store(slopes + row + column, slope, mask=column < CLASSES)
    tl.store(losses + frame, tl.sum(tl.sum(hinges, 0), 0))
