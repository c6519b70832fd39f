"""The command line that repeats a Python call of `train` or `study`."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from endoshot.engine.run.folder import FOREIGN, RECORD
from endoshot.engine.settings import DefaultEncoder, DefaultSize, Options, Settings, flag
from endoshot.loaders.common.errors import InputError

STUDY_FILE = "repeat.toml"
HEADING = "# endoshot writes this file anew for each Python call.\n"


def _changed(settings: Settings | Options) -> dict[str, Any]:
    defaults = type(settings)()
    values = {setting.name: getattr(settings, setting.name) for setting in fields(settings)}
    # Behind a pretrained backbone, a size or an encoder that is left out means the model's own.
    pretrained = isinstance(settings, Settings) and settings.is_pretrained
    return {
        name: value
        for name, value in values.items()
        if value != (usual := getattr(defaults, name))
        or (pretrained and isinstance(usual, DefaultSize | DefaultEncoder) and type(value) is not type(usual))
    }


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(text)}" for key, text in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def study_file(variants: Mapping[str, Settings]) -> str:
    """The text of a `--config` file that defines these variants."""
    return HEADING + "\n".join(
        f"[variants.{_toml(name)}]\n"
        + "".join(f"{key} = {_toml(value)}\n" for key, value in _changed(settings).items())
        for name, settings in variants.items()
    )


def refuse_foreign_study_file(out: Path) -> None:
    """Ours outlasts a run that was cleared as untrained, as the recorded command reads it."""
    path = out / STUDY_FILE
    if path.exists() and not (out / RECORD).exists() and not path.read_bytes().startswith(HEADING.encode()):
        raise InputError(f"{path} {FOREIGN}")


def study_command(frames: Path, classes: Path, out: Path, options: Options) -> str:
    words = ["endoshot", "study", frames, "--classes", classes, "--out", out, "--config", out / STUDY_FILE]
    for name, value in _changed(options).items():
        words += [flag(name)] if value is True else [flag(name), value]
    return shlex.join(map(str, words))
