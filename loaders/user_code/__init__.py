"""A user's own backbone, head or loss: finding it by its name, and noticing an edit."""

import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from endoshot.loaders.common.errors import InputError

CODE_NAME = re.compile(r"[^\s:]+:[\w.<>]+")


@contextmanager
def current_directory_on_path() -> Iterator[None]:
    """Last, so that a user's file hides no library."""
    importlib.invalidate_caches()
    sys.path.append(directory := os.getcwd())
    try:
        yield
    finally:
        del sys.path[-1 - sys.path[::-1].index(directory)]


@current_directory_on_path()
def find_code(name: str, option: str) -> Callable[..., Any]:
    """What `module:name` stands for, from Python's path or the current directory."""
    from endoshot.loaders.user_code.seeding import seeded  # needs torch

    module, _, attribute = name.partition(":")
    try:
        with nullcontext() if module in sys.modules else seeded(0):  # for the constants that it draws
            found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:  # the user's module may raise anything
        raise InputError(
            f"{option} {name}: cannot be imported from {os.getcwd()} or Python's path "
            f"({type(error).__name__}: {error})"
        ) from None
    if not callable(found):
        raise InputError(f"{option} {name}: this is not a function or a class")
    return found
