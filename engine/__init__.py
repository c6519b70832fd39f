"""Settings, model, training, run folder, report and command line. docs/code.md has the map."""

import sys
from importlib import import_module
from types import ModuleType

from endoshot.engine.moves import MODULES, MovedModules

sys.meta_path.insert(0, MovedModules())


def __getattr__(name: str) -> ModuleType:
    """A released module that a program reaches as an attribute, having imported only another."""
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
