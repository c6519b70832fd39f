"""The one place where torch.compile is applied."""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from endoshot.loaders.common.files import cache_dir

MOST_SHAPES = 256  # each shape of a study compiles for training and for evaluation; torch's limit is 8


def compile_cache() -> Path:
    """A folder for each vector width. torch's keys leave that out, and code made for one is wrong on another."""
    return cache_dir("compiled") / torch.backends.cpu.get_cpu_capability().lower()


@functools.cache
def compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """One compilation for all lanes, since weights are arguments; kept on disk between runs.

    The mode is the default one. `reduce-overhead` would put every lane's graph into one memory pool, and graphs
    that share a pool must not run at once.
    """
    from torch._dynamo import config
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch fills this variable in with a temporary folder, which a reboot or another node would not have.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(compile_cache())
    limits: Any = config
    limits.recompile_limit = max(limits.recompile_limit, MOST_SHAPES)
    # Each call would move its graph to the front of a list. A lane on another thread that is searching that list
    # could then miss its own, and compile it again.
    frames: Any = torch._C._dynamo.eval_frame
    frames._set_lru_cache(False)
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # the heads are meant to be full fp32
    return torch.compile(function, fullgraph=True, dynamic=False)
