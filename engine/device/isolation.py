"""Where a configuration is first tried: on a GPU in a child process, with a time limit."""

import os
from collections.abc import Iterator
from typing import Any

import torch

from endoshot.engine.device.child import ChildError, Task, in_child
from endoshot.engine.device.machine import Compute
from endoshot.engine.errors import FaultyPathError
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log

SILENT_SECONDS = {"fused": 600, "compiled": 1800, "reference": 600}  # for one stage, compiling included
LIMIT_VARIABLE = "ENDOSHOT_TRIAL_SECONDS"
EXCLUSIVE = "busy or unavailable"  # CUDA's words to a second process on a card in exclusive mode
LONGEST_CAUSE = 600


def needs_child(device: torch.device) -> bool:
    return device.type == "cuda"


def isolated(task: Task, compute: Compute, details: dict[str, Any], here: bool = False) -> Iterator[Any]:
    """Yield what `task` yields. Its request holds `details`, and `compute` for `requested_compute`.

    `here` keeps it in this process, for details that no other could be given.
    """
    request = details | {
        "compute": [str(compute.device), compute.backend, compute.precision, compute.threads]
    }
    if needs_child(compute.device) and not here:
        try:
            yield from in_child(task, request, _silence(compute.backend))
            return
        except ChildError as error:
            if error.kind == torch.OutOfMemoryError.__name__:
                raise torch.OutOfMemoryError(str(error)) from None
            if error.kind == FaultyPathError.__name__:
                raise FaultyPathError(str(error)) from None
            if EXCLUSIVE not in str(error):
                raise
        log.warning(
            "This GPU admits one process at a time, so the trial runs in this one, where a crash is final"
        )
    yield from task(request)


def requested_compute(request: dict[str, Any]) -> Compute:
    device, backend, precision, threads = request["compute"]
    compute = Compute(torch.device(device), backend, precision, threads)
    if compute.device.type == "cuda":
        torch.cuda.set_device(compute.device)
    return compute


def cause(error: Exception) -> str:
    """Why a trial failed, on one line."""
    kind = error.kind if isinstance(error, ChildError) else type(error).__name__
    text = " ".join(str(error).split())[:LONGEST_CAUSE].rstrip(".")
    return text if kind in ("", FaultyPathError.__name__) else f"{kind}: {text}"


def _silence(backend: str) -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(SILENT_SECONDS[backend])
    if not text.isdecimal() or not 1 <= int(text) <= 10**6:
        raise InputError(f"{LIMIT_VARIABLE} must be a whole number from 1 to 1000000, not {text!r}")
    return int(text)
