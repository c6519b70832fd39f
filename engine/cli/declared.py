"""Command-line options derived from the declared settings, and their way into Python calls."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection
from dataclasses import fields
from inspect import signature
from typing import Any, TypeVar

from endoshot.engine.settings import AUTO, Options, Settings, flag

Declared = TypeVar("Declared", Settings, Options)
Result = TypeVar("Result")


def auto_or_number(text: str) -> int | str:
    return AUTO if text.lower() == AUTO else int(text)


def add_declared(
    parser: ArgumentParser, defaults: Settings | Options, names: Collection[str] | None = None
) -> None:
    """An option for each declared setting, or for those in `names`."""
    for setting in fields(defaults):
        rules, default = setting.metadata, getattr(defaults, setting.name)
        if not rules or "in_files_only" in rules or (names is not None and setting.name not in names):
            continue
        name, text = flag(setting.name), rules["help"].replace("%", "%%")
        if isinstance(default, bool):
            parser.add_argument(name, action="store_true", help=text)
            continue
        if default is not None:
            text += " (default: %(default)s)"
        how: dict[str, Any] = {"metavar": rules.get("metavar", "X" if isinstance(default, float) else "N")}
        if "choices" in rules:
            how = {"type": str.lower, "choices": rules["choices"]}
        elif setting.default == AUTO:
            how["type"] = auto_or_number
        elif "within" in rules:
            how["type"] = float if isinstance(default, float) else int
        parser.add_argument(name, default=default, help=text, **how)


def declared_values(arguments: Namespace, kind: type[Declared]) -> dict[str, Any]:
    """Not yet checked."""
    return {one.name: getattr(arguments, one.name) for one in fields(kind) if one.name in arguments}


def read_declared(arguments: Namespace, kind: type[Declared]) -> Declared:
    return kind(**declared_values(arguments, kind))


def call_with(function: Callable[..., Result], options: dict[str, Any]) -> Result:
    """For a command whose options are named as the parameters of its Python call."""
    return function(**{name: options[name] for name in signature(function).parameters})
