"""The Triton kernel of the top-k counts. kernels/topk.py has the formula and the launcher."""

import triton
import triton.language as tl


@triton.jit
def _pick(keys: tl.tensor, eligible: tl.tensor, present: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    """Mark each frame's k best eligible classes. One round a pick, since k is far below C in practice."""
    SPENT: tl.constexpr = -0x7FFFFFFF  # below the key of -inf
    column = tl.arange(0, PADDED)[None, :]
    wanted = tl.sum((present & eligible).to(tl.int32), 1)
    keys = tl.where(eligible, keys, SPENT)
    rounds = tl.max(wanted, 0)
    while rounds > 0:
        best = tl.max(keys, 1)
        earliest = tl.min(tl.where(keys == best[:, None], column, PADDED), 1)
        earliest = tl.where(wanted >= rounds, earliest, PADDED)
        keys = tl.where(column == earliest[:, None], SPENT, keys)
        rounds -= 1
    return eligible & (keys == SPENT)


@triton.jit
def topk_kernel(
    scores: tl.tensor,
    truth: tl.tensor,
    members: tl.tensor,
    hits: tl.tensor,
    strict_hits: tl.tensor,
    picked: tl.tensor,
    correct: tl.tensor,
    frames: tl.int64,
    tiles: tl.int64,
    GROUPS: tl.constexpr,
    CLASSES: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program for ROWS frames of a replicate. Integer atomics give the same sums in any order."""
    program = tl.program_id(0).to(tl.int64)
    replicate = program // tiles
    first = program % tiles * ROWS
    row = tl.arange(0, ROWS)
    column = tl.arange(0, PADDED)
    live = row < tl.minimum(frames - first, ROWS).to(tl.int32)
    inside = live[:, None] & (column < CLASSES)[None, :]
    cell = row[:, None] * CLASSES + column[None, :]
    score = tl.load(scores + (replicate * frames + first) * CLASSES + cell, mask=inside, other=0.0)
    present = tl.load(truth + first * CLASSES + cell, mask=inside, other=0) != 0

    # Integers in the order of the scores, with one key for both zeros and one for every NaN.
    bits = score.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    keys = tl.where(magnitude > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -magnitude, magnitude))

    right_overall = _pick(keys, inside, present, PADDED) & present
    for group in range(GROUPS):
        member = tl.load(members + group * CLASSES + column, mask=column < CLASSES, other=0) != 0
        picks = _pick(keys, member[None, :], present, PADDED)
        right = (picks & present).to(tl.int32)
        strictly_right = (right_overall & member[None, :]).to(tl.int32)
        slot = replicate * GROUPS + group
        tl.store(hits + slot * frames + first + row, tl.sum(right, 1), mask=live)
        tl.store(strict_hits + slot * frames + first + row, tl.sum(strictly_right, 1), mask=live)
        times_picked = tl.sum(picks.to(tl.int32), 0)
        tl.atomic_add(picked + slot * CLASSES + column, times_picked, mask=member, sem="relaxed")
        tl.atomic_add(correct + slot * CLASSES + column, tl.sum(right, 0), mask=member, sem="relaxed")
