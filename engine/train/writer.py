"""Claims replicates, and writes them on a thread of its own, so that no lane waits for that.

A replicate belongs to whichever process holds its lock. The system releases the lock when that process dies, so
ranks, and two runs started on one folder, share the work with no other coordination.
"""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.plan.jobs import Job
from endoshot.engine.run.checkpoints import Begun, layout_digest, read_checkpoint, write_checkpoint
from endoshot.engine.run.folder import FORMAT, Run, open_run
from endoshot.engine.run.measured import CONSTANT, Measurer, is_constant
from endoshot.engine.run.replicate import Epoch, Outcome, ReplicateFolder
from endoshot.engine.run.tensor_files import read_tensors, write_tensors
from endoshot.engine.run.validation import keep_validation
from endoshot.engine.train.tensorboard import write_curves
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import remove_partials
from endoshot.loaders.common.locks import Lock, try_lock
from endoshot.loaders.common.log import log
from endoshot.loaders.tables.frames import Frames
from endoshot.loaders.tables.scores import write_scores

BACKLOG_BYTES = 1 << 29  # of weights between the lanes and the disk, which a GPU needs pinned
NOTE_SECONDS = 1.0  # an epoch on stored features can take less time than writing its history


def _layout(job: Job) -> str:
    shape = job.variant.shape
    return layout_digest(shape.backbone, shape.head, shape.width if shape.head.digest else 1)


class ReplicateWriter:
    def __init__(self, run: Run, frames: Frames, tensorboard: bool) -> None:
        self._run, self._frames, self._tensorboard = run, frames, tensorboard
        self._measurer = functools.cache(lambda part: Measurer(open_run(run.folder / part)))
        self._thread = ThreadPoolExecutor(1, "replicate writer")
        self._reserved, self._reserving = 0, threading.Lock()
        self._locks: dict[Job, Lock] = {}
        self._histories: dict[Job, list[Epoch]] = {}
        self._noted: dict[Job, float] = {}
        self.stopping = threading.Event()
        """Once it is set, each lane saves its replicate and ends."""
        self._error: BaseException | None = None

    def folder(self, job: Job) -> ReplicateFolder:
        return ReplicateFolder(self._run.folder / job.place)

    def try_reserve(self, size: int) -> bool:
        """Take room on the host for so many bytes, if there is any. One holder is always let in."""
        with self._reserving:
            if self._reserved and self._reserved + size > BACKLOG_BYTES:
                return False
            self._reserved += size
            return True

    def release(self, size: int) -> None:
        with self._reserving:
            self._reserved -= size

    def release_when_written(self, size: int) -> None:
        """Give that room back once all that has been handed over is on the disk."""
        self._later(functools.partial(self.release, size))

    def claim(self, job: Job) -> bool:
        """Take a job, unless it has ended or someone else has it."""
        files = self.folder(job)
        if self.stopping.is_set():
            return False
        if (lock := try_lock(files.lock)) is None:
            return False
        self._locks[job] = lock
        remove_partials(files.folder)
        outcome = files.outcome()
        if files.is_damaged() or (outcome and not outcome.failure and not self._is_whole(job, outcome)):
            log.warning(f"{files.folder} has lost or damaged files; training that replicate again")
        elif outcome:
            files.checkpoint.unlink(missing_ok=True)
            self._locks.pop(job).close()
            return False
        files.reopen()
        return True

    def _is_whole(self, job: Job, outcome: Outcome) -> bool:
        """Weights and validation scores may have been deleted, but not damaged."""
        files = self.folder(job)
        try:
            if files.weights.exists():
                read_tensors(files.weights)
            if not outcome.checksums:
                measured = self._measurer(job.variant.part).replicate(job.variant.name, job.replicate)
                return not measured.contradicts(outcome)
            return not (files.validation_scores.exists() and files.has_changed(files.validation_scores))
        except InputError:
            return False

    def restore(self, job: Job, like: Tensors) -> tuple[Tensors | None, list[Epoch]]:
        """The last checkpoint's state and history, or nothing if there is no valid one."""
        path = self.folder(job).checkpoint
        if not path.exists():
            return None, []
        try:
            state, history = read_checkpoint(path, str(job), _layout(job), like)
        except InputError as error:
            log.warning(f"Checkpoint {error}; training {job.place} again from the start")
            return None, []
        steps = Begun.of(state).steps
        more = f" and {steps:,} step(s)" if steps else ""
        log.info(f"Resuming {job.place} after epoch {len(history)}{more}")
        self._histories[job] = history
        return state, history

    def note(self, job: Job, history: list[Epoch]) -> None:
        """It is written at most every NOTE_SECONDS, and before a checkpoint or the end."""
        self._histories[job] = history
        if time.monotonic() - self._noted.get(job, -NOTE_SECONDS) >= NOTE_SECONDS:
            self._write_history(job)

    def _write_history(self, job: Job) -> None:
        def write() -> None:
            self.folder(job).write_history(history)
            if self._tensorboard:
                write_curves(self._run.folder / "tensorboard" / job.place, history)

        if history := self._histories.pop(job, []):
            self._noted[job] = time.monotonic()
            self._later(write)

    def checkpoint(self, job: Job, state: Tensors, history: list[Epoch]) -> Future[None]:
        path = self.folder(job).checkpoint
        self._write_history(job)
        return self._later(lambda: write_checkpoint(path, str(job), _layout(job), state, history))

    def fail(self, job: Job, cause: str) -> None:
        log.warning(f"Replicate {job.place} failed: {cause}")
        self._write_history(job)
        self._later(lambda: self._conclude(job, failure=cause))

    def finish(self, job: Job, epoch: int, weights: Tensors, scores: Tensor, validation: Tensor) -> None:
        def write() -> None:
            files, (vectors, normalization) = self.folder(job), job.class_vectors()
            text = {
                "class_vectors": vectors,
                "normalization.mean": normalization.mean,
                "normalization.deviation": normalization.std,
            }
            if job.variant.solutions:
                text["class_rows"] = job.solution().rows
            tensors = weights | {name: torch.tensor(array) for name, array in text.items()}
            rows, classes = job.variant.selection, job.variant.classes
            write_tensors(files.weights, tensors, {"format": str(FORMAT)})
            test, validated = self._frames.take(rows.test), self._frames.take(rows.val)
            values = job.variant.in_context("test", scores.numpy())
            checked = job.variant.in_context("val", validation.numpy())
            write_scores(files.scores, test.paths, test.numbers, classes.names, values)
            keep_validation(files, classes, validated, checked, test, values, job.variant.stand_ins)
            if is_constant(values):
                log.warning(f"Warning: replicate {job.place} {CONSTANT}")
            self._conclude(job, best_epoch=epoch)

        self._write_history(job)
        self._later(write)

    def check(self) -> None:
        """Raise what went wrong on the writing thread, such as a full disk."""
        if self._error is not None:
            raise self._error

    def settle(self) -> None:
        """Wait for all writes, and give up the jobs that have not ended."""
        self._thread.submit(lambda: None).result()
        self._reserved = 0  # a lane that was stopped may have held some
        while self._locks:
            self._locks.popitem()[1].close()

    def _conclude(self, job: Job, best_epoch: int | None = None, failure: str | None = None) -> None:
        self.folder(job).conclude(best_epoch, failure)
        self._locks.pop(job).close()

    def _later(self, write: Callable[[], None]) -> Future[None]:
        def done(future: Future[None]) -> None:
            self._error = self._error or future.exception()

        # After one write has failed none follows, so that no replicate ends with a file missing.
        written = self._thread.submit(lambda: None if self._error else write())
        written.add_done_callback(done)
        return written
