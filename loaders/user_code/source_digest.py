"""The digest by which a run notices an edit to a user's code."""

import contextlib
import dis
import functools
import hashlib
import inspect
import re
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, CodeType
from typing import Any

import numpy as np
import torch

from endoshot.loaders.user_code.source_files import (
    as_imported,
    file_of,
    is_installed,
    is_library,
    with_imports,
)

LENGTH = 24
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
PARTIAL = functools.partial | functools.partialmethod


def source_digest(code: object, name: str = "") -> str:
    """Of the content of its source files, and of what no file shows: the arguments that it was made with.

    The files are the one that defines it, that of its `module:name`, and the user's own that they import or that
    define its arguments. Code from a notebook or a prompt has no file, so what it uses by name stands in.
    """
    values = [code, *_unpacked(_arguments(code))]
    files = {file_of(name.partition(":")[0]), file_of(_module(_definition(code)))}
    definitions, texts = list(dict.fromkeys(map(_definition, values))), list(map(_text, values))
    for definition in definitions:  # which grows
        file = file_of(module := _module(definition))
        if file and not is_installed(file):
            files.add(file)
        elif not (file or is_library(module)):
            used = _unpacked(used_by(definition))
            texts += map(_text, used)
            definitions += [new for new in dict.fromkeys(map(_definition, used)) if new not in definitions]
    contents = sorted(map(as_imported, with_imports(filter(None, files))))
    return hashlib.sha256(repr([contents, texts]).encode()).hexdigest()[:LENGTH]


def is_comparable(recorded: str) -> bool:
    """The shorter digests of earlier releases cover other things, so they cannot show a change."""
    return len(recorded) == LENGTH


def same_source(recorded: str, now: str) -> bool:
    return recorded == now or not is_comparable(recorded)


def _arguments(code: Any) -> list[object]:
    """Those of a partial, of an instance, or of the factory that made a function or a class. None is followed."""
    if isinstance(code, PARTIAL):
        return [code.func, *_arguments(code.func), *code.args, *code.keywords, *code.keywords.values()]
    if inspect.ismethod(code):
        return [code.__self__, *_arguments(code.__self__)]
    if inspect.isclass(code) and "<locals>" in code.__qualname__:
        members = _members(code)
        return [*members, *(one for own in filter(inspect.isfunction, members) for one in _arguments(own))]
    if inspect.isclass(code):
        return []
    if inspect.isfunction(code := inspect.unwrap(code)):
        empty = CellType()  # of a variable that the factory did not set
        cells = [cell.cell_contents for cell in code.__closure__ or () if cell != empty]
        return [*cells, *(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()]
    return list(_attributes(code).values())


def _unpacked(values: Iterable[object]) -> list[object]:
    """Also the code within containers and torch modules, of which their text shows too little."""
    found = list(values)
    waiting, visited = deque[Any](found), dict[int, object]()
    while waiting:
        if id(value := waiting.popleft()) not in visited:
            visited[id(value)] = value
            held = _attributes(value) if isinstance(value, torch.nn.Module) else value
            if isinstance(held, dict | list | tuple):
                waiting += (inner := held.values() if isinstance(held, dict) else held)
                found += filter(callable, inner)
    return found


def _attributes(instance: object) -> dict[str, object]:
    own = getattr(instance, "__dict__", {})
    if isinstance(instance, torch.nn.Module):
        # The attributes that every module has vary with torch's version.
        usual = vars(torch.nn.Module())
        return {key: own[key] for key in own if key not in usual} | instance._modules | instance.state_dict()
    return own


def _text(value: Any) -> str:
    """The same in any process."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return repr(value.tolist())
    if hasattr(type(value), "to_csv"):  # pandas
        return value.to_csv()
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    if inspect.isfunction(value := inspect.unwrap(value)) and not is_library(_module(value)):
        with contextlib.suppress(OSError):
            if value.__name__ != "<lambda>":  # a lambda's source is its whole line
                return inspect.getsource(value)
        compiled = [(one.co_code, one.co_names, one.co_consts) for one in _codes(value.__code__)]
        return repr([(*rest, [_text(one) for one in constants]) for *rest, constants in compiled])
    if isinstance(value, CodeType):
        return value.co_name
    if isinstance(value, PARTIAL):
        return repr([_text(one) for one in _arguments(value)])
    is_named = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    if is_named and hasattr(value, "__name__"):  # any descriptor passes for a routine
        return str(value.__name__)
    if own := _attributes(value):
        return ADDRESS.sub("", repr([type(value).__name__, own]))
    return ADDRESS.sub("", repr(value))


def _definition(value: Any) -> Any:
    """The function, class or module behind a value."""
    value = inspect.unwrap(value.func if isinstance(value, PARTIAL) else value)
    is_definition = inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value)
    return value if is_definition else type(value)


def _module(definition: Any) -> str:
    return str(definition.__name__ if inspect.ismodule(definition) else definition.__module__ or "")


def used_by(definition: Any) -> Iterator[object]:
    """A class's bases and members, or a function's defaults and the globals that it names."""
    if inspect.isclass(definition):
        yield from (*definition.__bases__, *_members(definition))
    elif inspect.isfunction(definition):
        yield from (definition.__defaults__, definition.__kwdefaults__)
        steps = (step for code in _codes(definition.__code__) for step in dis.get_instructions(code))
        names = (step.argval for step in steps if step.opname == "LOAD_GLOBAL")
        yield from (definition.__globals__[name] for name in names if name in definition.__globals__)


def _members(owner: type) -> list[object]:
    members = (one for key, one in vars(owner).items() if key[:2] != "__" or inspect.isfunction(one))
    members = (one.func if isinstance(one, functools.cached_property) else one for one in members)
    return [one.fget if isinstance(one, property) else getattr(one, "__func__", one) for one in members]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)
