"""The files in a user's folder."""

import os
from collections.abc import Collection
from pathlib import Path


def _is_hidden(name: str) -> bool:
    """Archives made on a Mac carry a shadow of each file, with the same suffix."""
    return name.startswith(".") or name == "__MACOSX"


def files_below(root: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """All files, or those with these suffixes, sorted. Linked folders are followed, once each."""

    def is_wanted(name: str) -> bool:
        return suffixes is None or os.path.splitext(name)[1].lower() in suffixes

    if root.is_file():
        return [root] if is_wanted(root.name) else []
    found, visited = [], set()
    for folder, below, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            below.clear()
            continue
        visited.add(real)
        below[:] = sorted(name for name in below if not _is_hidden(name))
        found += [Path(folder, name) for name in sorted(names) if is_wanted(name) and not _is_hidden(name)]
    return found
