"""Command-line options derived from the declared settings."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import fields
from typing import Any, TypeVar

from endoshot.engine.settings import AUTO, Options, Settings, flag

Declared = TypeVar("Declared", Settings, Options)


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
        how: dict[str, Any] = {"action": "store_true", "help": rules["help"]}
        if not isinstance(default, bool):
            how = {
                "default": default,
                "help": rules["help"].replace("%", "%%")
                + ("" if default is None else " (default: %(default)s)"),
            }
            if "choices" in rules:
                how |= {"type": str.lower, "choices": rules["choices"]}
            else:
                number = float if isinstance(default, float) else int if isinstance(default, int) else None
                kind = auto_or_number if setting.default == AUTO else number
                how |= {"type": kind, "metavar": rules.get("metavar", "X" if kind is float else "N")}
        parser.add_argument(flag(setting.name), **how)


def read_declared(arguments: Namespace, kind: type[Declared]) -> Declared:
    names = [setting.name for setting in fields(kind) if setting.name in arguments]
    return kind(**{name: getattr(arguments, name) for name in names})
