"""Noticing that a user's code keeps state. A count of steps may have no effect until long after a dry run."""

import gc
import inspect
import itertools
import numbers
import random
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Generator, Tensor

from endoshot.loaders.user_code.source_digest import used_by
from endoshot.loaders.user_code.source_files import file_of, is_installed, is_library

CONTAINER_MODULES = ("builtins", "collections", "types", "argparse")


def keeps_state(code: object, step: Callable[[], object]) -> bool:
    """Whether a second, equal step changes a number that the code can reach. The first may fill a cache."""
    step()
    before = _numbers(code)
    step()
    return _numbers(code) != before


def _numbers(code: object) -> Counter[str]:
    found, waiting, visited = Counter[str](), [code], dict[int, object]()
    while waiting:
        if (content := _content(value := waiting.pop())) is not None:
            found[repr(content)] += 1
        elif id(value) not in visited:
            visited[id(value)] = value
            waiting += _held(value)
    return found


def _content(value: object) -> object:
    """What stands for a number, an array or a generator's position. None for anything else."""
    match value:
        case numbers.Number() | itertools.count():
            return value
        case Tensor():
            return value.detach().sum().item()
        case np.ndarray():
            return hash(value.tobytes())
        case Generator():
            return value.get_state().tolist()
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            return value.get_state(legacy=False)
        case random.Random():
            return random.Random.getstate(value)
    return None


def _held(value: Any) -> list[object]:
    """A library's own state, such as a logger's, is passed over."""
    if inspect.isfunction(value):
        named = used_by(value) if _is_users(value.__globals__.get("__name__")) else ()
        return [value.__closure__, vars(value), *named]
    if inspect.ismodule(value):
        is_followed = _is_users(value.__name__)
    elif inspect.isclass(value):
        is_followed = _is_users(value.__module__)
    else:
        module = type(value).__module__
        is_followed = callable(value) or module in CONTAINER_MODULES or _is_users(module)
    return gc.get_referents(value) if is_followed else []


def _is_users(module: str | None) -> bool:
    file = file_of(module or "")
    return not is_installed(file) if file else not is_library(module or "")
