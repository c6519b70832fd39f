"""Where a configuration has its dry run: on a GPU in a child process, with a time limit."""

import os
from collections.abc import Callable, Iterator
from functools import partial

import torch

from endoshot.engine.device.child import T, in_child
from endoshot.engine.device.machine import Compute
from endoshot.engine.errors import FaultyPathError
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log

SILENT_SECONDS = {"fused": 600, "compiled": 1800, "reference": 600}  # for one stage, compiling included
LIMIT_VARIABLE = "ENDOSHOT_TRIAL_SECONDS"
EXCLUSIVE = "busy or unavailable"  # CUDA's words to a second process on a card in exclusive mode
OUT_OF_MEMORY = f"{torch.OutOfMemoryError.__name__}: "


def needs_child(device: torch.device) -> bool:
    return device.type == "cuda"


def isolated(task: Callable[[Compute], Iterator[T]], compute: Compute, here: bool = False) -> Iterator[T]:
    """Yield what `task` yields. `here` keeps it in this process, as a user's code may exist in no other."""
    if needs_child(compute.device) and not here:
        try:
            yield from in_child(partial(_on_device, task, compute), _silence(compute.backend))
            return
        except FaultyPathError as error:
            if str(error).startswith(OUT_OF_MEMORY):
                raise torch.OutOfMemoryError(str(error).removeprefix(OUT_OF_MEMORY)) from None
            if EXCLUSIVE not in str(error):
                raise
        log.warning(
            "This GPU admits one process at a time, so the dry run stays in this one, where a crash is final"
        )
    yield from task(compute)


def _on_device(task: Callable[[Compute], Iterator[T]], compute: Compute) -> Iterator[T]:
    if compute.device.type == "cuda":
        torch.cuda.set_device(compute.device)
    return task(compute)


def _silence(backend: str) -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(SILENT_SECONDS[backend])
    if not text.isdecimal() or not 1 <= int(text) <= 10**6:
        raise InputError(f"{LIMIT_VARIABLE} must be a whole number from 1 to 1000000, not {text!r}")
    return int(text)
