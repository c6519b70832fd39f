"""Capturing a CUDA graph, and finding out beforehand whether that can work."""

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch

WAIT_ERROR = "synchronizing CUDA operation"  # torch's words


def capture(step: Callable[[], object], **options: Any) -> "torch.cuda.CUDAGraph":
    """`step` must have run before, so that nothing is left to compile. `options` are those of `torch.cuda.graph`.

    The collector stays off meanwhile: if it freed a graph or unloaded a Triton kernel, the capture would fail.
    """
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()
    try:
        _forget_workspaces()
        with torch.cuda.graph(graph, capture_error_mode="thread_local", **options):
            step()
    finally:
        _forget_workspaces()
        if collecting:
            gc.enable()
    return graph


def _forget_workspaces() -> None:
    """So that cuBLAS takes a graph's workspace from the graph's own pool, and keeps it for no other work.

    It has one for each stream, and torch's 32 streams repeat. Freeing a graph frees its stream's workspace, even if
    another graph still writes there (pytorch 193402). torch has no public call for this.
    """
    torch._C._cuda_clearCublasWorkspaces()


def waits_for_device(step: Callable[[], object]) -> bool:
    """Run `step` up to its first wait, if any. A capture that failed on it could break the allocator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if WAIT_ERROR not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False
