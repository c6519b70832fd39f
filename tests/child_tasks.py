"""What the tests run in child processes."""

import ctypes
import os
import resource
import warnings

from endoshot.loaders.common.log import log


def talk(request):
    print("stray output")
    log.info("working")
    warnings.warn("a tile was dropped", stacklevel=1)
    yield request
    yield os.getpid()


def crash():
    yield "before"
    os.write(2, b"an illegal memory access\n")
    abort()


def abort(*_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def hang(compute=None):
    yield os.getpid()
    ctypes.PyDLL(None).sleep(600)  # holds the interpreter lock


def refuse_other_processes(compute, parent):
    if os.getpid() != parent:
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    yield "here"


def run_out_of_memory(compute):
    import torch

    yield "before"
    raise torch.OutOfMemoryError("CUDA out of memory")
