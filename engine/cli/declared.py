"""Command-line options derived from the declared settings, and what the commands that use a model share."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from endoshot.engine.settings import AUTO, Options, Settings, flag
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.outputs import check_writable, is_stream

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


def add_model_choice(parser: ArgumentParser, replicate_help: str) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    parser.add_argument("--variant", metavar="NAME", help="default: the only one, or else phrases-zscore")
    parser.add_argument("--replicate", type=int, metavar="I", help=replicate_help)


def check_output(out: Path, run_folder: Path, *in_use: Path) -> None:
    """Refuse, before any work is done, an output that would destroy an input or a part of the run."""
    from endoshot.engine.run.folder import open_run

    run = open_run(run_folder)
    settings = [record.settings for record in run.record.variants.values()]
    named = {Path(name).expanduser() for s in settings for name in (s.encoder, s.backbone, s.init) if name}
    read = [file for path in (*named, *in_use) for file in (path.iterdir() if path.is_dir() else [path])]
    check_writable(out, read)
    if run.owns(out):
        raise InputError(f"{out} is an input or a part of the run; choose another file to write")


def say_written(message: str, *outputs: Path) -> None:
    """On standard output, unless an output may be that."""
    print(message, file=sys.stderr if any(map(is_stream, outputs)) else sys.stdout)
