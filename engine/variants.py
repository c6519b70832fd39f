"""The variants of a study: the paper's six, or those of a TOML file."""

import itertools
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from endoshot.engine.settings import (
    LOSS_SIDES,
    LOSSES,
    VARIANT_AXES,
    Options,
    Settings,
    flag,
    head_choice,
    suggestion,
)
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.pretrained import JOINER, model_names

NAME = re.compile(r"\w[\w .+=-]{0,63}(?<![ .])")
MOST_COMBINATIONS = 256
RESERVED = (
    "report",
    "report.html",
    "results.csv",
    "run.json",
    "repeat.toml",
    "tensorboard",
    "test-frames.csv",
    "validation.csv",
)


def paper_variants(base: Settings | None = None) -> dict[str, Settings]:
    """The paper's six variants, with all other settings from `base`. Some heads have no split ones."""
    base = base or Settings()
    return {name: replace(base, **axes) for name, axes in _paper_axes(base.head).items()}


def _paper_axes(head: object) -> dict[str, dict[str, Any]]:
    axes: list[dict[str, Any]] = [
        {"embedding": embedding, "normalize": normalize, "optimizer": optimizer}
        for normalize, optimizer in (("raw", "shared"), ("zscore", "shared"), ("zscore", "split"))
        for embedding in ("labels", "phrases")
        if optimizer == "shared" or head_choice(str(head).lower()).takes_split
    ]
    return {Settings(**own).name: own for own in axes}


def idle_settings(variants: Mapping[str, Settings]) -> Iterator[str]:
    """Warnings of what was set but changes no variant, and of weights that no loss trains."""
    for key, default in vars(Settings()).items():
        values = [(getattr(one, key), one.why_idle(key)) for one in variants.values()]
        in_use = [default, *(value for value, cause in values if not cause)]
        for cause in dict.fromkeys(cause for value, cause in values if value not in in_use):
            yield f"{flag(key)} changes nothing with {cause}"
    for name, one in variants.items():
        sides = {LOSS_SIDES[term] for term, weight in zip(LOSSES, one.loss_weights, strict=True) if weight}
        if one.trained_epochs and "visual" not in sides:
            yield f"In {name}, the losses on the frames have weight 0, so nothing is learned from them"
        elif one.head == "mlp" and one.optimizer == "split" and "semantic" not in sides:
            yield f"In {name}, no loss trains the semantic head, so weight decay alone acts on it and erases it"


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


def read_variants(path: Path | str, base: Settings | None = None, **given: Any) -> dict[str, Settings]:
    """The `[variants.NAME]` tables of a TOML file, or the paper's six if it has none.

    A setting comes from the variant's table, or else from the top of the file, or else from `given` or `base`.
    Only the result needs to be valid. A list of values makes a sweep: a variant for each combination, named like
    `NAME+lr=0.001`.
    """
    path = Path(path)
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not a UTF-8 TOML file: {error}") from None
    if not content:
        raise InputError(f"{path}: defines no variant and no setting")
    tables = content.pop("variants", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f"{path}: give each variant a table of its own, as in [variants.wide-margin]")
    if not tables and (axis := next((key for key in map(_key, content) if key in VARIANT_AXES), None)):
        raise InputError(f"{path}: the paper's six variants set {axis} themselves; add a [variants.NAME]")
    lists = {key: content.pop(key) for key in list(content) if isinstance(content[key], list)}
    shared = _merged(vars(base or Settings()) | given, content, path, "top level")
    tables = tables or _paper_axes(shared["head"])
    variants: dict[str, Settings] = {}
    for name, table in tables.items():
        inherited = {key: values for key, values in lists.items() if _key(key) not in map(_key, table)}
        for own, chosen, sweep in _combinations(name, inherited | table, path):
            if own in variants:
                raise InputError(f"{path}: two variants would be called {own!r}; is a value listed twice?")
            values = _merged(shared, chosen, path, f"variant {own!r}")
            values["sweep"] = values["sweep"] or sweep
            try:
                variants[own] = Settings(**values)
            except InputError as error:
                raise InputError(f"{path}, variant {own!r}: {error}") from None
    return variants


def _key(written: str) -> str:
    return written.lower().replace("-", "_")


def _combinations(
    name: str, table: dict[str, Any], path: Path
) -> list[tuple[str, dict[str, Any], str | None]]:
    """Each with its name, and the sweep that it is in unless it names another."""
    lists = {key: values for key, values in table.items() if isinstance(values, list)}
    if not lists:
        return [(name, table, None)]
    if not 0 < (count := math.prod(map(len, lists.values()))) <= MOST_COMBINATIONS:
        raise InputError(
            f"{path}, variant {name!r}: its lists make {count:,} variants; 1 to {MOST_COMBINATIONS} may be swept"
        )
    if shots := next((key for key in lists if _key(key) == "shots"), None):  # a curve, which has no winner
        each = (_combinations(f"{name}+shots={k}", table | {shots: k}, path) for k in lists[shots])
        return list(itertools.chain.from_iterable(each))
    tables = [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    names = [name + "".join(f"+{_key(key)}={value}" for key, value in one.items()) for one in tables]
    if not all(map(NAME.fullmatch, names)):  # a path, or too long
        names = [f"{name}+{number}" for number in range(1, count + 1)]
    return [(own, table | one, name) for own, one in zip(names, tables, strict=True)]


def _beside(path: Path, name: str) -> str:
    """The file or folder of that name beside `path`, if there is one; for `A+B`, of each name.

    A run or its variant may be called after its model.
    """
    beside = path.parent / os.path.expanduser(name)
    is_of_run = beside.is_dir() and any((one / "run.json").exists() for one in (beside, beside.parent))
    if beside.exists() and (not is_of_run or any(beside.glob("*config*.json"))):
        return str(beside)
    names = model_names(name)
    if len(names) > 1 and all(names) and (found := [_beside(path, one) for one in names]) != names:
        return JOINER.join(found)
    return name


def _merged(base: dict[str, Any], table: dict[str, Any], path: Path, place: str) -> dict[str, Any]:
    declared = {setting.name: setting for setting in fields(Settings)}
    changes = {}
    for written, value in table.items():
        key = _key(written)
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
            value = _beside(path, value)
        elif isinstance(value, dict) and isinstance(base[key], dict):
            value = base[key] | value
        changes[key] = value
    return base | changes
