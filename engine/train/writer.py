"""Claims replicates and writes their files, on a thread of its own so that no lane waits for a disk.

A replicate belongs to whichever process holds its lock. The system releases the lock when that process dies, so
ranks, and two runs started on one folder, share the work with no other coordination.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.metrics import named_values
from endoshot.engine.notices import Notify
from endoshot.engine.plan.jobs import Job
from endoshot.engine.run.checkpoints import layout_digest, read_checkpoint, write_checkpoint
from endoshot.engine.run.folder import Epoch, Outcome, ReplicateFolder, Run, open_run
from endoshot.engine.run.tensor_files import write_tensors
from endoshot.engine.run.tensorboard import write_curves
from endoshot.engine.run.validation import keep_validation
from endoshot.loaders.errors import InputError
from endoshot.loaders.files import remove_partials
from endoshot.loaders.frame_order import video_numbers
from endoshot.loaders.frames import Frames
from endoshot.loaders.scores import write_scores

BACKLOG_PER_LANE = 3  # a history, a checkpoint and a result; beyond it lanes wait, which bounds host memory


def _layout(job: Job) -> str:
    shape = job.variant.shape
    return layout_digest(shape.backbone, shape.head, shape.width if shape.head.digest else 1)


class Archive:
    def __init__(self, run: Run, lanes: int, tensorboard: bool, notify: Notify) -> None:
        self._run, self._tensorboard, self._notify = run, tensorboard, notify
        self._part = functools.cache(lambda part: open_run(run.folder / part) if part else run)
        self._test = functools.cache(lambda part: self._part(part).test_frames())
        self._validated = functools.cache(lambda part, name: self._part(part).validation_frames(name))
        self._writer = ThreadPoolExecutor(1, "archive")
        self._room = threading.Semaphore(BACKLOG_PER_LANE * lanes)
        self._locks: dict[Job, BaseFileLock] = {}
        self._error: BaseException | None = None

    def folder(self, job: Job) -> ReplicateFolder:
        return ReplicateFolder(self._run.folder / job.place)

    def test_videos(self, job: Job) -> np.ndarray | None:
        return video_numbers(self._test(job.variant.part))

    def claim(self, job: Job) -> bool:
        """Take a job, unless it has ended or someone else has it."""
        files = self.folder(job)
        files.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(files.lock, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        remove_partials(files.folder)
        if files.outcome() is not None:
            files.checkpoint.unlink(missing_ok=True)
            lock.release()
            return False
        if files.is_damaged():
            self._notify(f"{files.folder} has lost or damaged files; training that replicate again")
            files.reopen()
        self._locks[job] = lock
        return True

    def restore(self, job: Job, like: Tensors) -> tuple[Tensors | None, list[Epoch]]:
        """The last checkpoint's state and history, or nothing if there is no sound one."""
        path = self.folder(job).checkpoint
        if not path.exists():
            return None, []
        try:
            state, history = read_checkpoint(path, str(job), _layout(job), like)
        except InputError as error:
            self._notify(f"Checkpoint {error}; training {job.place} again from the start")
            return None, []
        self._notify(f"Resuming {job.place} after epoch {len(history)}")
        return state, history

    def note(self, job: Job, history: list[Epoch]) -> None:
        def write() -> None:
            self.folder(job).write_history(history)
            if self._tensorboard:
                write_curves(self._run.folder / "tensorboard" / job.place, history)

        self._later(write)

    def checkpoint(self, job: Job, state: Tensors, history: list[Epoch]) -> None:
        path = self.folder(job).checkpoint
        self._later(lambda: write_checkpoint(path, str(job), _layout(job), state, history))

    def fail(self, job: Job, cause: str) -> None:
        self._notify(f"Replicate {job.place} failed: {cause}")
        self._later(lambda: self._conclude(job, Outcome(failure=cause)))

    def finish(
        self,
        job: Job,
        epoch: int,
        weights: Tensors,
        scores: Tensor,
        metrics: np.ndarray,
        validation: Tensor | None = None,
    ) -> None:
        def write() -> None:
            files, (vectors, normalization) = self.folder(job), job.class_vectors()
            text = {
                "class_vectors": vectors,
                "normalization.mean": normalization.mean,
                "normalization.deviation": normalization.deviation,
            }
            tensors = weights | {name: torch.tensor(array) for name, array in text.items()}
            part, name, classes = job.variant.part, job.variant.name, job.variant.classes
            write_tensors(
                files.weights, tensors, {"format": str(self._part(part).record.variants[name].format)}
            )
            test: Frames = self._test(part)
            write_scores(files.scores, test.paths, test.numbers, classes.names, scores.numpy())
            if validation is not None:
                keep_validation(
                    files, classes, self._validated(part, name), validation.numpy(), test, scores.numpy()
                )
            sizes = {path.name: path.stat().st_size for path in (files.weights, files.scores)}
            self._conclude(job, Outcome(best_epoch=epoch, metrics=named_values(metrics), sizes=sizes))

        self._later(write)

    def check(self) -> None:
        """Raise what went wrong on the writing thread, such as a full disk."""
        if self._error is not None:
            raise self._error

    def settle(self) -> None:
        """Wait for all writes, and give up the jobs that have not ended."""
        self._writer.submit(lambda: None).result()
        while self._locks:
            self._locks.popitem()[1].release()

    def _conclude(self, job: Job, outcome: Outcome) -> None:
        self.folder(job).conclude(outcome)
        self._locks.pop(job).release()

    def _later(self, write: Callable[[], None]) -> None:
        def done(future: Future[None]) -> None:
            self._error = self._error or future.exception()
            self._room.release()

        self._room.acquire()
        # After one write has failed none follows, so that no replicate ends with a file missing.
        self._writer.submit(lambda: None if self._error else write()).add_done_callback(done)
