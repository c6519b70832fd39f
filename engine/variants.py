"""The variants of a study: the paper's six, or those of a TOML file."""

import re
import tomllib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from endoshot.engine.settings import Options, Settings, flag, suggestion
from endoshot.loaders.errors import InputError

NAME = re.compile(r"\w[\w .+=-]{0,63}(?<![ .])")
RESERVED = (
    "report",
    "report.html",
    "results.csv",
    "run.json",
    "repeat.toml",
    "tensorboard",
    "test-frames.csv",
)


def paper_variants(base: Settings | None = None) -> dict[str, Settings]:
    """The paper's six variants, with all other settings from `base`."""
    variants = [
        replace(base or Settings(), embedding=embedding, normalize=normalize, optimizer=optimizer)
        for normalize, optimizer in (("raw", "shared"), ("zscore", "shared"), ("zscore", "split"))
        for embedding in ("labels", "phrases")
    ]
    return {settings.name: settings for settings in variants}


def check_names(names: list[str]) -> None:
    """A variant's name becomes a folder of the run, also on file systems that ignore case."""
    folded = [name.casefold() for name in names]
    for name in names:
        if not NAME.fullmatch(name) or name.casefold() in RESERVED:
            raise InputError(
                f"variant name {name!r}: use up to 64 letters, digits, spaces and _ . + = -, begin with a "
                f"letter or digit, and avoid {', '.join(RESERVED)}"
            )
        if folded.count(name.casefold()) > 1:
            raise InputError(f"variant name {name!r} differs from another only in letter case")


def read_variants(path: Path | str, base: Settings | None = None) -> dict[str, Settings]:
    """The `[variants.NAME]` tables of a TOML file, or the paper's six if it has none.

    A setting comes from the variant's table, or else from the top of the file, or else from `base`.
    """
    path = Path(path)
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not a UTF-8 TOML file: {error}") from None
    if not content:
        raise InputError(f"{path}: defines no variant and no setting")
    tables = content.pop("variants", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f"{path}: give each variant a table of its own, as in [variants.wide-margin]")
    base = _apply(base or Settings(), content, path, "top level")
    variants = {name: _apply(base, table, path, f"variant {name!r}") for name, table in tables.items()}
    return variants or paper_variants(base)


def _apply(base: Settings, table: dict[str, Any], path: Path, place: str) -> Settings:
    declared = {setting.name: setting for setting in fields(Settings)}
    changes = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key in (option.name for option in fields(Options)):
            raise InputError(f"{path}, {place}: {written!r} holds for the whole run; give it as {flag(key)}")
        if key not in declared:
            raise InputError(
                f"{path}, {place}: unknown key {written!r}; {suggestion(key, [*declared, 'variants'])}"
            )
        if key in changes:
            raise InputError(f"{path}, {place}: {written!r} is set twice")
        rules = declared[key].metadata
        if isinstance(value, str) and ("choices" in rules or value.lower() in rules.get("names", ())):
            value = value.lower()
        elif isinstance(value, str) and value and "file" in rules:
            beside = path.parent / Path(value).expanduser()
            value = str(beside) if beside.exists() and not (beside / "run.json").exists() else value
        elif isinstance(value, dict) and isinstance(getattr(base, key), dict):
            value = getattr(base, key) | value
        changes[key] = value
    try:
        return replace(base, **changes)
    except InputError as error:
        raise InputError(f"{path}, {place}: {error}") from None
