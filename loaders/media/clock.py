"""A frame's second in its video, from timestamps that may be missing, repeated, or from several recordings.

`stamps` has NaN for a frame without one. If the file `may_be_joined`, they are in the order of the frames.
"""

import numpy as np

JOINT_BACK, JOINT_AHEAD = -1.0, 10.0  # seconds. A larger step of the clock is a joint, as for FFmpeg
GUESSED = 0.2  # seconds by which FFmpeg can miss the stamp of a small frame that shares a packet
LATE_START = 0.5  # seconds. A smaller lead of the sound is only its encoder's delay


def true_rate(stamps: np.ndarray, rate: float, may_be_joined: bool) -> float:
    """The header's `rate`, unless that counts fields, or ticks of its clock."""
    known, times = _one_clock(stamps, rate, may_be_joined)
    steps = np.diff(times) / np.diff(known)
    if steps.any() and not 0.75 < rate * (step := float(np.median(steps[steps > 0]))) < 1.25:
        return round(1 / step, 3)
    return rate


def frame_seconds(stamps: np.ndarray, rate: float, may_be_joined: bool, start: float | None) -> np.ndarray:
    """`start` is where the file's clock begins, and a player's with it."""
    known, times = _one_clock(stamps, rate, may_be_joined)
    frames, step = np.arange(len(stamps)), 1 / (rate or 1)
    if not len(known):
        return np.round(frames * step, 9)
    times, first = np.unique(times, return_index=True)
    known = known[first]
    seconds = np.interp(frames, known, times) + (frames - frames.clip(known[0], known[-1])) * step
    late, seconds = 0 if start is None else seconds[0] - start, seconds - seconds[0]
    if len(known) < len(frames) and np.abs(seconds - frames * step).max() < GUESSED:
        seconds = frames * step
    return np.round(seconds + (late if late > LATE_START else 0), 9)


def _one_clock(stamps: np.ndarray, rate: float, may_be_joined: bool) -> tuple[np.ndarray, np.ndarray]:
    """The frames that have a stamp, and their rising times."""
    known = np.flatnonzero(np.isfinite(stamps))
    times = stamps[known]
    if may_be_joined:
        gaps, usual = np.diff(times), np.diff(known) / (rate or 1)
        times[1:] += np.cumsum(np.where((gaps < JOINT_BACK) | (gaps > usual + JOINT_AHEAD), usual - gaps, 0))
    return known, np.sort(times.round(9))
