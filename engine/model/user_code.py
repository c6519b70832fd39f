"""A user's own head or loss: finding it by name, and noticing when its source changes."""

import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch

from endoshot.engine.settings import Code
from endoshot.loaders.errors import InputError

PLAIN = (bool, int, float, str, bytes, type(None))


def find_code(name: str, option: str) -> Callable[..., Any]:
    """What `module:name` stands for, from Python's path or the current directory."""
    if isinstance(name, Code):
        return name.function
    module, _, attribute = name.partition(":")
    importlib.invalidate_caches()
    sys.path.append(directory := os.getcwd())
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:  # the user's module may raise anything
        raise InputError(
            f"{option} {name}: cannot be imported from {directory} or Python's path ({type(error).__name__}: {error})"
        ) from None
    finally:
        del sys.path[-1 - sys.path[::-1].index(directory)]
    if not callable(found):
        raise InputError(f"{option} {name}: this is not a function or a class")
    return found


@contextlib.contextmanager
def trying(name: str, option: str) -> Iterator[None]:
    """For a first call of the user's code: its errors become InputError, and it must draw nothing at random."""
    try:
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            yield
            drew = not torch.equal(before, torch.get_rng_state())
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{option} {name}: fails on a trial batch ({type(error).__name__}: {error})"
        ) from error
    if drew:
        raise InputError(
            f"{option} {name}: draws random numbers in a step, as dropout does. Replicates that run side by side "
            "would share one generator, and no longer depend on their seeds alone."
        )


def source_digest(code: object) -> str:
    """Of its source, and of the user's own functions, classes and constants that it names, at any depth.

    Not of its whole file: a script that defines a head may change its other lines and still resume.
    """
    return hashlib.sha256(repr(list(_facts(code, {}))).encode()).hexdigest()[:16]


def _facts(thing: Any, met: dict[int, object]) -> Iterator[object]:
    if isinstance(thing, PLAIN):
        yield thing
    elif isinstance(thing, torch.Tensor | np.ndarray | np.generic):
        yield thing.tolist()
    elif id(thing) not in met:
        met[id(thing)] = thing  # kept alive, so that its id is not used again
        for part in _parts(thing):
            yield from _facts(part, met)


def _parts(thing: Any) -> Iterator[object]:
    if isinstance(thing, list | tuple):
        yield from thing
    elif isinstance(thing, dict):
        yield from thing.items()
    elif isinstance(thing, set | frozenset):
        yield from sorted(repr(one) for one in thing if isinstance(one, PLAIN))
    elif isinstance(thing, functools.partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif inspect.ismethod(thing):
        yield from (thing.__func__, thing.__self__)
    elif not (inspect.isroutine(thing) or inspect.isclass(thing) or inspect.ismodule(thing)):
        yield type(thing)
        if isinstance(
            thing, torch.nn.Module
        ):  # its other private attributes are torch's, and vary by version
            yield [dict(thing.named_children()), thing.state_dict()]
            yield {key: value for key, value in vars(thing).items() if key[0] != "_"}
        elif _is_users(type(thing)):
            yield getattr(thing, "__dict__", None)
    elif hasattr(thing, "__wrapped__"):
        yield thing.__wrapped__
    elif not _is_users(thing):
        yield getattr(thing, "__name__", "")
    elif inspect.isfunction(thing):
        yield from (_source(thing), thing.__defaults__, thing.__kwdefaults__)
        yield [cell.cell_contents for cell in thing.__closure__ or ()]
        yield [thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__]
    elif inspect.isclass(thing):
        yield thing.__bases__
        dunder = ("__init__", "__call__")
        yield {key: value for key, value in vars(thing).items() if key[:2] != "__" or key in dunder}
    else:
        with contextlib.suppress(OSError, TypeError):
            yield inspect.getsource(thing)


def _is_users(thing: Any) -> bool:
    """Whether it is defined outside torch, NumPy and Python's own library."""
    module = thing if inspect.ismodule(thing) else sys.modules.get(getattr(thing, "__module__", None) or "")
    package = getattr(module, "__name__", "").partition(".")[0]
    if package in ("torch", "numpy", "endoshot", "builtins", *sys.builtin_module_names):
        return False
    file = Path(getattr(module, "__file__", None) or "")
    return not (package in sys.stdlib_module_names and file.is_relative_to(sysconfig.get_path("stdlib")))


def _source(function: Any) -> object:
    """Its text; or its compiled form if it has none of its own, as a lambda or at a prompt."""
    with contextlib.suppress(OSError):
        if function.__name__ != "<lambda>":
            return inspect.getsource(function)
    return [(code.co_code, code.co_names, code.co_consts) for code in _codes(function.__code__)]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _names(code: CodeType) -> list[str]:
    return sorted({name for one in _codes(code) for name in one.co_names})
