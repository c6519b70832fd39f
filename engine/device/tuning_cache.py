"""What has been measured on this model of GPU or processor and is kept for later runs."""

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import endoshot
from endoshot import _native
from endoshot.engine.device.driver import find_driver
from endoshot.engine.device.machine import hardware, versions
from endoshot.loaders.common.checksum import read_cached, write_cached
from endoshot.loaders.common.files import cache_dir
from endoshot.loaders.common.locks import wait_for_lock


def remembered(
    kind: str, device: torch.device, question: Any, measure: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """The cached answer for this model of GPU, driver and versions; measured anew if there is no valid one.

    An answer marked `provisional` is not kept.
    """
    path = _path(kind, device, question)
    with wait_for_lock(path.with_suffix(".lock"), f"measuring the same on {device} ({path})"):
        if (answer := recalled(kind, device, question)) is None:
            answer = measure()
            if not answer.get("provisional"):
                remember(kind, device, question, answer)
        return answer


def recalled(kind: str, device: torch.device, question: Any) -> dict[str, Any] | None:
    stored = read_cached(_path(kind, device, question))
    return None if stored is None else dict(json.loads(stored))


def remember(kind: str, device: torch.device, question: Any, answer: dict[str, Any]) -> None:
    write_cached(_path(kind, device, question), json.dumps(answer).encode())


def _path(kind: str, device: torch.device, question: Any) -> Path:
    asked = json.dumps([_setup(device), question], sort_keys=True)
    return cache_dir(kind) / f"{hashlib.sha256(asked.encode()).hexdigest()[:24]}.answer"


@functools.cache
def _setup(device: torch.device) -> list[Any]:
    """All that an answer depends on besides its question. A checkout's code changes without a new version."""
    card = {key: value for key, value in hardware(device).items() if key.startswith("gpu")}
    driver = find_driver().version if device.type == "cuda" else None
    package, code = Path(endoshot.__file__).parent, hashlib.sha256()
    for source in sorted(file for part in ("engine", "kernels") for file in (package / part).rglob("*.py")):
        code.update(source.read_bytes())
    code.update(Path(_native.__file__).read_bytes())
    return [card, driver, versions(), torch.version.cuda, code.hexdigest()]
