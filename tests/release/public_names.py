"""Prints, as JSON, each module of the importable endoshot with the public names that it defines."""

import ast
import importlib
import inspect
import json
import sys
from pathlib import Path


def parameters(thing):
    """Name, kind and whether it is required, for each parameter; None for what is not a Python callable."""
    thing = inspect.unwrap(thing) if inspect.isfunction(thing) else thing
    if not (inspect.isroutine(thing) or inspect.isclass(thing)):
        return None
    try:
        found = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception class
        return None
    return [[p.name, p.kind.name, p.default is p.empty and "VAR_" not in p.kind.name] for p in found]


def defined(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
            if isinstance(node, ast.ClassDef):
                yield from (f"{node.name}.{f.name}" for f in node.body if isinstance(f, ast.FunctionDef))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from (name.id for name in ast.walk(target) if isinstance(name, ast.Name))


def find(module, name):
    for part in name.split("."):
        module = getattr(module, part)
    return module


if __name__ == "__main__":
    root, found = Path(importlib.import_module("endoshot").__file__).parent, {}
    for file in sorted(root.rglob("*.py")):
        path = ".".join(("endoshot", *file.relative_to(root).with_suffix("").parts)).removesuffix(".__init__")
        module = importlib.import_module(path)
        names = [name for name in defined(ast.parse(file.read_bytes()).body) if "._" not in f".{name}"]
        found[path] = {name: parameters(find(module, name)) for name in names}
    json.dump(found, sys.stdout)
