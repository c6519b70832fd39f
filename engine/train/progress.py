"""Progress on standard error: a bar on a terminal, and plain lines without one."""

import logging
import threading
import time
from collections.abc import Sequence

from tqdm import tqdm

from endoshot.engine.plan.jobs import Job
from endoshot.engine.run.folder import Run
from endoshot.engine.run.replicate import ReplicateFolder
from endoshot.loaders.common.log import FIRST_LINE_SECONDS, LINE_SECONDS, log

BAR_SECONDS, SURVEY_SECONDS = 0.5, 10.0


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def frames_per_epoch(job: Job) -> int:
    batch = job.variant.settings.batch_size
    return len(job.variant.selection.train) // batch * batch


class Progress:
    """Follows this process's lanes step by step, and other ranks through the run folder.

    The rate counts training frames against all the time that passes, validation and saving included. The time
    left also has the seconds that the command needs `afterwards`.
    """

    def __init__(self, run: Run, jobs: Sequence[Job], shown: bool, afterwards: float = 0.0) -> None:
        self.afterwards = afterwards
        self._run, self._shown = run, shown and log.isEnabledFor(logging.INFO)
        self._totals = {job: frames_per_epoch(job) * job.variant.settings.trained_epochs for job in jobs}
        self._frames: dict[Job, int] = dict.fromkeys(jobs, 0)
        self._own: set[Job] = set()
        self._ended: set[Job] = set()
        self._lock = threading.Lock()
        self._trained = 0
        self._survey()
        self._bar = tqdm(
            total=sum(self._totals.values()), bar_format="{desc} |{bar}|", disable=not self._shown or None
        )
        self.start()

    def start(self) -> None:
        """Count the rate from now, unless a job has begun."""
        if self._own:
            return
        self._trained = 0
        self._started = self._surveyed = time.monotonic()
        self._due = self._started + (FIRST_LINE_SECONDS if self._bar.disable else 0)

    def begin(self, job: Job, epochs_behind: int, steps: int) -> None:
        with self._lock:
            self._own.add(job)
            self._frames[job] = (
                epochs_behind * frames_per_epoch(job) + steps * job.variant.settings.batch_size
            )

    def step(self, job: Job, steps: int) -> None:
        with self._lock:
            self._frames[job] += steps * job.variant.settings.batch_size
            self._trained += steps * job.variant.settings.batch_size

    def end(self, job: Job) -> None:
        with self._lock:
            self._ended.add(job)
            self._frames[job] = self._totals[job]

    def frames_left(self, job: Job) -> int:
        return self._totals[job] - self._frames[job]

    def show(self) -> None:
        now = time.monotonic()
        if not self._shown or now < self._due:
            return
        self._due = now + (LINE_SECONDS if self._bar.disable else BAR_SECONDS)
        if now - self._surveyed >= SURVEY_SECONDS:
            self._surveyed = now
            self._survey()
        done, rate = sum(self._frames.values()), self._trained / (now - self._started)
        epochs = sum(frames // frames_per_epoch(job) for job, frames in self._frames.items() if frames)
        line = f"replicates {len(self._ended)}/{len(self._totals)}"
        if total := sum(job.variant.settings.trained_epochs for job in self._totals):
            line += f", epochs {epochs}/{total}, {rate:,.1f} frames/s"
        if rate:
            line += f", {duration((sum(self._totals.values()) - done) / rate + self.afterwards)} left"
        if self._bar.disable:
            log.info(line)
        else:
            self._bar.n = done
            self._bar.set_description_str(line)

    def close(self, finished: bool) -> None:
        self._bar.leave = False
        self._bar.close()
        if self._shown and finished and self._trained:
            seconds = time.monotonic() - self._started
            log.info(
                f"Trained on {self._trained:,} frames in {duration(seconds)}: {self._trained / seconds:,.1f} frames/s"
            )

    def _survey(self) -> None:
        for job in self._totals.keys() - self._own - self._ended:
            files = ReplicateFolder(self._run.folder / job.place)
            ended = files.outcome() is not None
            frames = self._totals[job] if ended else len(files.history()) * frames_per_epoch(job)
            with self._lock:
                if job not in self._own:
                    self._trained += max(0, frames - self._frames[job])
                    self._frames[job] = frames
                    if ended:
                        self._ended.add(job)
