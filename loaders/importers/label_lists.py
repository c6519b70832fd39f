"""Lists of class names: as programs print them into a cell, and in the JSON of labelling tools."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.tables.csv_io import name_key

PRINTED_LIST = re.compile(r'\{"choices":\s*\[(.*)\]\}|[\[({](.*)[\])}]|set\(\)', re.DOTALL)
QUOTED = r"""(?<!\w)(?:np\.str_\()?(['"])(.*?)\1\)?"""


def region_labels(region: Mapping[str, Any]) -> list[str]:
    """Of a result in Label Studio. Raises TypeError for one that holds for a part of a video."""
    if region.keys() & {"sequence", "ranges", "start"}:
        raise TypeError("it labels a part of a video")
    names = [name for key, own in region.items() if key.endswith(("labels", "choices")) for name in own]
    return [name.strip() for name in (*names, *(path[-1] for path in region.get("taxonomy", ())))]


class Attributes:
    """Labellers may answer several questions, such as tool, phase and quality. Only the `chosen` ones name classes."""

    def __init__(self, chosen: Sequence[str]) -> None:
        self._chosen, self._found = set(map(name_key, chosen)), dict[str, str]()

    def labels(self, attribute: str, names: list[str]) -> list[str]:
        if names:
            self._found.setdefault(name_key(attribute), f"{attribute} (such as {names[0][:40]!r})")
        return names if not self._chosen or name_key(attribute) in self._chosen else []

    def finish(self, source: object) -> None:
        if self._chosen - self._found.keys() or (not self._chosen and len(self._found) > 1):
            raise InputError(
                f"{source}: say with --attributes which of its attributes hold the classes; it has "
                f"{listed(self._found.values()) or 'none'}"
            )


def names_in(cell: str, separator: str | None, attributes: Attributes) -> list[str] | None:
    """Also as Python, NumPy or a labelling tool print a list, with `nan` for an empty place. None for other data."""
    marks = re.escape(separator) if separator else "[|,;]"
    if printed := PRINTED_LIST.fullmatch(cell):
        if re.search(r"[\"']\s*:", inner := printed[1] or printed[2] or ""):
            return _names_in_json(cell, attributes)
        pieces = re.split(QUOTED, inner)  # bare text, then a quote's mark and its content, and so on
        items = [*pieces[2::3], *(item for bare in pieces[::3] for item in re.split(marks, bare))]
    elif '{"' in cell:  # damaged JSON
        return None
    else:
        items = re.split(marks, cell)
    empty = ("", "nan", "none", "null") if printed else ("", "nan")
    return [item.strip() for item in items if item.strip().lower() not in empty]


def _names_in_json(cell: str, attributes: Attributes) -> list[str] | None:
    """Label Studio's list of regions, or VIA's attributes of one."""
    try:
        if isinstance(content := json.loads(cell), list):
            lists = list(map(region_labels, content))
            return [name for own in lists for name in own] if all(lists) else None
        return [name for key, own in content.items() for name in attributes.labels(key, _ticked(own))]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None


def _ticked(value: Any) -> list[str]:
    """Of an attribute in VIA, which holds a name or checkboxes."""
    names = [value] if isinstance(value, str) else [name for name, is_set in value.items() if is_set]
    return [name.strip() for name in names if name.strip()]
